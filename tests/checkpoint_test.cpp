#include <gradsync/checkpoint.hpp>
#include <limits>
#include <random>

#include "support/property.hpp"
#include "support/small_model.hpp"
#include "support/summing_wire.hpp"

namespace checkpoint {
namespace {

using namespace support;
using Bytes = std::vector<std::byte>;

AnyReducer reducer_with(wire::Any wire, Threads end, std::vector<Parameter> model = letters(3),
                        bucketing::Any buckets = one_each) {
  return {
      std::move(model), std::move(end), {}, std::move(buckets), precision::Native{std::move(wire)}};
}

/// A step whose order, repeats, absences, freezing and faults follow from `seed` and `number`.
/// Returns what it leaves.
std::vector<float> irregular_step(ReducerBase& reducer, std::uint64_t seed, std::uint64_t number) {
  std::mt19937_64 common((seed * 1000) + number);
  std::mt19937_64 own(common() + reducer.rank());
  const std::size_t count = reducer.parameters().size();
  reducer.clear();
  if (common() % 6 == 0) reducer.set_loss_scale(static_cast<double>(1 + (common() % 3)));
  if (const ParamId id = common() % 16; id < count) reducer.set_frozen(id, common() % 2 == 0);
  const std::size_t turn = number / 7 * 3;  // the order changes every 7 steps
  for (std::size_t i = 0; i < count; ++i) {
    const ParamId id = (i + turn) % count;
    if (id == 5 && number % 13 != 12) continue;  // long enough to go dormant
    if (reducer.parameters()[id].frozen) continue;
    for (std::uint64_t times = own() % 8 == 0 ? own() % 3 : 1; times > 0; --times) {
      reducer.add(id, random_numbers(100, DType::f32, own()).view());
    }
  }
  if (own() % 16 == 0) give(reducer, 0, std::numeric_limits<double>::infinity());
  const StepReport& report = own() % 16 == 0 ? reducer.abandon() : reducer.finish();
  std::vector<float> left{static_cast<float>(report.step), static_cast<float>(report.bytes_sent)};
  for (ParamId id = 0; reducer.norm().finite && id < count; ++id) {
    const auto values = reducer.gradient(id).as<float>();
    left.insert(left.end(), values.begin(), values.end());
  }
  return left;
}

TEST_CASE("a run that is saved and restored after any step has the bits of an unbroken one") {
  for (std::uint64_t seed = 0; seed < 6; ++seed) {
    run_threads(2 + static_cast<int>(seed % 2), [&](Threads end) {
      const auto make = [&] {
        const bucketing::ByArrival buckets{800, 400};
        if (seed % 3 == 0)
          return reducer_with(Summing{false}, end.duplicate(), letters(6, 100), buckets);
        return reducer_with(wire::Int8{}, end.duplicate(), letters(6, 100),
                            seed % 3 == 1 ? bucketing::Any(buckets) : bucketing::Sharded{buckets});
      };
      AnyReducer unbroken = make();
      Bytes saved = save_state(unbroken);
      for (std::uint64_t step = 0; step < 28; ++step) {
        AnyReducer resumed = make();
        // A reducer that has run forgets what it had.
        if (step % 2 == 0) (void)irregular_step(resumed, seed + 100, step);
        restore_state(resumed, saved);
        CHECK((irregular_step(resumed, seed, step) == irregular_step(unbroken, seed, step)));
        saved = save_state(resumed);
      }
    });
  }
}

TEST_CASE("other ranks, in any number, go on from the replicated part of one rank's state") {
  const bucketing::ByArrival by_arrival{64, 64};
  for (const bool replicated : {true, false}) {
    AnyReducer first = reducer_with(Summing{replicated}, Threads(), letters(3), by_arrival);
    for (int step = 0; step < 10; ++step) {
      give(first, 0, 1);
      give(first, 2, 2);
      first.finish();
      first.clear();
    }
    const Bytes saved = save_state(first);
    run_threads(3, [&](Threads end) {
      std::vector<Parameter> model = letters(3);
      std::swap(model[1], model[2]);
      AnyReducer next = reducer_with(Summing{replicated}, std::move(end), model, by_arrival);
      expect_error<UsageError>([&] { restore_state(next, saved); },
                               {"rank 0 of 1", "rank 0 of 3", "Restore::replicated"});
      restore_state(next, saved, Restore::replicated);
      CHECK(next.plan() == Plan{{{0, 0, 16}}, {{2, 0, 16}}, {{1, 0, 16}}});
      give(next, 0, 3 * next.rank());
      give(next, 1, 0);
      const StepReport& report = next.finish();
      CHECK(report.step == 10);
      CHECK(report.buckets[1].bytes_sent == 0);  // 'b' is still dormant
      CHECK(value_of(next, 0) == doctest::Approx(replicated ? 113 : 103));
      CHECK(value_of(next, 1) == doctest::Approx(replicated ? 120 : 100));
    });
  }
}

TEST_CASE("residuals start again from zero when only the replicated state is restored") {
  AnyReducer reducer = reducer_with(wire::Int8{}, Threads(), letters(1, 2));
  reducer.add(0, std::vector{127.0F, 0.25F});
  reducer.finish();
  CHECK(reducer.residual(0).as<float>()[1] == 0.25F);
  restore_state(reducer, save_state(reducer), Restore::replicated);
  CHECK(reducer.residual(0).as<float>()[1] == 0);
  CHECK_FALSE(reducer.has_gradient(0));
}

TEST_CASE("a state that does not fit is refused on every rank, and the reducer goes on") {
  run_threads(2, [](Threads end) {
    AnyReducer reducer = reducer_with(Summing{}, end.duplicate());
    const Bytes earlier = save_state(reducer);
    plain_step(reducer);
    const Bytes good = save_state(reducer);
    const auto refuses = [&](const Bytes& bad, std::initializer_list<std::string_view> words) {
      const auto error = expect_error<UsageError>(
          [&] { restore_state(reducer, reducer.rank() == 1 ? bad : good); }, words);
      CHECK(error.ranks() == Ranks{1});
    };
    const auto state_of = [&](wire::Any wire, std::vector<Parameter> model, double gradient = 1) {
      AnyReducer other = reducer_with(std::move(wire), end.duplicate(), std::move(model));
      give_all(other, gradient);
      other.finish();
      return save_state(other);
    };
    refuses({}, {"on rank 1", "did not come from save_state"});
    refuses(earlier, {"different steps"});
    refuses(state_of(Summing{}, letters(3), 2), {"should be replicated"});
    refuses(state_of(wire::Int8{}, letters(3)), {"'int8'", "'summing'"});
    refuses(state_of(Summing{false}, letters(3)), {"'a' has replicated state of 16 fp32"});
    refuses(state_of(Summing{}, letters(2)), {"'c' is not in the saved state"});
    refuses(state_of(Summing{}, letters(4)), {"'d' is in the saved state"});
    refuses(state_of(Summing{}, letters(3, 5)), {"'a' has the shape [16]", "[5]"});
    Bytes bad = good;
    bad[8] = std::byte{2};
    refuses(bad, {"version 2", "only version 1"});
    bad = good;
    bad[good.size() - 20] ^= std::byte{1};
    refuses(bad, {"damaged"});

    give_all(reducer, 2);
    expect_error<UsageError>([&] { save_state(reducer); }, {"middle of a step"});
    reducer.finish();
    CHECK(value_of(reducer, 0) == 103);
  });
}

TEST_CASE("a saved state that is cut short anywhere, or has any field wrong, does no harm") {
  AnyReducer source = reducer_with(Summing{}, Threads(), letters(2, 2));
  plain_step(source);
  const Bytes good = save_state(source);
  std::size_t refused = 0;
  for (std::size_t at = 0; at < good.size(); ++at) {
    expect_error<UsageError>([&] { restore_state(source, std::span(good).first(at)); });
    // With a checksum that fits, as another program's mistake would have.
    Bytes bad = good;
    bad[at] ^= std::byte{0x83};
    const std::uint64_t sum =
        detail::Hash().add({reinterpret_cast<char*>(bad.data()), bad.size() - 8}).value();
    std::memcpy(&bad[bad.size() - 8], &sum, 8);
    try {
      restore_state(source, bad);
    } catch (const UsageError&) {
      ++refused;
    }
    plain_step(source);
  }
  CHECK(refused > good.size() / 2);
}

TEST_CASE("version 1 of the stored form stays readable, and is what is written") {
  Bytes stored;
  const auto raw = [&](const void* data, std::size_t bytes) {
    stored.insert(stored.end(), static_cast<const std::byte*>(data),
                  static_cast<const std::byte*>(data) + bytes);
  };
  const auto words = [&](std::initializer_list<std::uint64_t> all) {
    raw(all.begin(), 8 * all.size());
  };
  raw("gradsync", 8);
  words({1, 7});
  raw("summing", 7);
  words({0, 0, 1, 41, 0x4000000000000000U});  // no settings, rank 0 of 1, step, a loss scale of 2
  words({0, 3, 0, 1, 1, 1});                  // the drift, an informed forecast, one parameter
  raw("a", 1);
  words({1, 1, 0, 0, 0, 1, 0, 1});  // its shape, its place in the plan, and its state's shape
  words({0, 1, 0, 0, 0, 0, 0, 4});  // not to be frozen, its forecast, no residual, and its state
  const float state = 7;
  raw(&state, 4);
  words({0x9a138c680e920ea3U});

  AnyReducer reducer = reducer_with(Summing{}, Threads(), letters(1, 1));
  restore_state(reducer, stored);
  CHECK((save_state(reducer) == stored));
  give(reducer, 0, 1);
  CHECK(reducer.finish().step == 41);
  CHECK(value_of(reducer, 0) == 4);
}

}  // namespace
}  // namespace checkpoint
