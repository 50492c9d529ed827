#include <cmath>
#include <limits>

#include "support/schedule.hpp"
#include "support/small_model.hpp"

using namespace support;

namespace {

double relative_error(View got, const std::vector<double>& want) {
  Numbers numbers(got.count, got.dtype);
  host_device().read(numbers.bytes.data(), got, {});
  double error = 0;
  double size = 0;
  for (std::size_t i = 0; i < want.size(); ++i) {
    error += (numbers[i] - want[i]) * (numbers[i] - want[i]);
    size += want[i] * want[i];
  }
  return std::sqrt(error / size);
}

/// The error of the mean of `batches` random gradients on each rank.
double error_of_mean(int ranks, int batches, DType dtype,
                     const std::function<precision::Any()>& policy) {
  constexpr std::size_t count = 2048;
  const auto gradient = [&](int rank, int batch) {
    return random_numbers(count, dtype, (rank * 1000U) + batch);
  };
  std::vector<double> want(count);
  for (int n = 0; n < ranks * batches; ++n) {
    const Numbers part = gradient(n / batches, n % batches);
    for (std::size_t i = 0; i < count; ++i) want[i] += part[i] / ranks;
  }
  double error = 0;
  run_threads(ranks, [&](Threads end) {
    Reducer reducer(letters(1, count, dtype), std::move(end), {}, bucketing::BySize{}, policy());
    for (int batch = 0; batch < batches; ++batch)
      reducer.add(0, gradient(reducer.rank(), batch).view());
    reducer.finish();
    if (reducer.rank() == 0) error = relative_error(reducer.gradient(0), want);
  });
  return error;
}

template <class W>
auto over(W wire, Threads end, std::vector<Parameter> model, Options options = {}) {
  return Reducer(std::move(model), std::move(end), std::move(options), bucketing::BySize{},
                 precision::Any(precision::Native{std::move(wire)}));
}

std::vector<float> copy_of(View view) { return {view.as<float>().begin(), view.as<float>().end()}; }

bucketing::Any whole_or_sharded(bool sharded) {
  if (sharded) return bucketing::Sharded{bucketing::BySize{}, bucketing::even_shards};
  return bucketing::BySize{};
}

/// Each is `size` times a sum of three uniform numbers.
std::vector<float> bell_shaped(std::size_t count, double size, int seed) {
  const Numbers uniform = random_numbers(3 * count, DType::f32, static_cast<std::uint64_t>(seed));
  std::vector<float> values(count);
  for (std::size_t i = 0; i < 3 * count; ++i)
    values[i / 3] += static_cast<float>(size * uniform[i]);
  return values;
}

/// Of this rank's part of a gradient, against the float64 mean of `of_rank(r)`.
double error_against_mean(const ReducerBase& reducer, ParamId id,
                          const std::function<std::vector<float>(int)>& of_rank) {
  const Shard shard = reducer.shard(id);
  std::vector<double> want(shard.count);
  for (int rank = 0; rank < reducer.size(); ++rank) {
    const std::vector<float> part = of_rank(rank);
    for (std::size_t i = 0; i < shard.count; ++i) {
      want[i] += static_cast<double>(part[shard.offset + i]) / reducer.size();
    }
  }
  return relative_error(reducer.gradient(id), want);
}

/// Doubles what passes through it, which shows what does.
struct Doubling {
  bool repairs;
  std::vector<bool>* runs;

  [[nodiscard]] WireTraits traits() const { return {.name = "doubling", .repairs = repairs}; }
  static std::size_t scratch_bytes(const BucketShape& shape) { return shape.count * sizeof(float); }
  void reduce(Exchange& exchange) const {
    runs->push_back(exchange.is_repair());
    const View flat = exchange.scratch(exchange.shape().count, DType::f32);
    exchange.gather(flat, 2 * exchange.local_scale());
    exchange.all_reduce({&flat, 1}, exchange.common_scale());
    exchange.scatter(flat);
  }
};

/// Wraps the fp16 wire, but has the default alignment.
struct WrappedFp16 : wire::Fp16 {
  static constexpr WireTraits traits() {
    return {.name = "wrapped", .shardable = true, .needs_slices = true};
  }
};

/// Notes what it is shown, and counts the steps that were accepted.
struct Observing {
  Names* seen;
  float* accepted;

  static constexpr WireTraits traits() { return {.name = "observing", .error_feedback = true}; }
  static std::size_t scratch_bytes(const BucketShape& /*shape*/) { return 0; }
  void reduce(Exchange& exchange) const {
    const std::string& name = exchange.parameters()[exchange.pieces()[0].id].name;
    seen->push_back(name + std::to_string(exchange.step()) + (exchange.is_last() ? " last" : ""));
    exchange.all_reduce(exchange.in_place(1), 1);
  }
  void accept(Device& device, Stream stream, Gate gate) const {
    const float one = 1;
    const Transfer count{View(accepted, 1), ConstView(&one, 1), 1, true};
    device.transfer({&count, 1}, stream, gate);
  }
};

}  // namespace

TEST_CASE("a wire sees its parameters, the step, the last bucket, and which steps were accepted") {
  Names seen;
  float accepted = 0;
  Reducer reducer(letters(2), Threads(), {}, one_each,
                  precision::Native{Observing{&seen, &accepted}});
  plain_step(reducer);
  CHECK(seen == Names{"b0", "a0 last"});
  give_all(reducer, std::numeric_limits<double>::infinity());
  reducer.finish();
  reducer.abandon();
  plain_step(reducer);
  CHECK(accepted == 1);

  for (int step = 4; step < 14; ++step) {  // long enough for the plan's last bucket to be left out
    give(reducer, 1, 1);
    reducer.finish();
    reducer.clear();
  }
  CHECK(seen.back() == "b13 last");
  CHECK(accepted == 11);
}

TEST_CASE("late contributions pass through a wire only if it says that it repairs") {
  for (const bool repairs : {false, true}) {
    run_threads(2, [&](Threads end) {
      std::vector<bool> runs;
      Reducer reducer(letters(3), std::move(end), {}, bucketing::BySize{128, 128},
                      precision::Native{Doubling{repairs, &runs}});
      plain_step(reducer);
      runs.clear();
      give_all(reducer, 1);
      if (reducer.rank() == 1) give(reducer, 2, 6);
      CHECK(reducer.finish().late == Ids{2});
      CHECK(value_of(reducer, 2) == (repairs ? 8 : 5));
      CHECK(value_of(reducer, 1) == 2);
      CHECK(value_of(reducer, 0) == 2);
      CHECK(std::ranges::count(runs, true) == (repairs ? 1 : 0));
    });
  }
}

TEST_CASE("main grad keeps 256 bf16 micro-batches within 1e-5 of float64") {
  const double main = error_of_mean(2, 256, DType::bf16, [] { return precision::MainGrad{}; });
  const double native = error_of_mean(2, 256, DType::bf16, [] { return precision::Native{}; });
  MESSAGE("relative error: main grad ", main, ", native ", native);
  CHECK(main < 1e-5);
  CHECK(native > 1e-3);
}

TEST_CASE("the error of a 16-bit wire does not grow from 2 ranks to 64") {
  const auto check = [](auto wire, double one_rounding) {
    const auto policy = [&] { return precision::Native{wire}; };
    const double few = error_of_mean(2, 1, DType::f32, policy);
    const double many = error_of_mean(64, 1, DType::f32, policy);
    MESSAGE(wire.traits().name, " wire: ", few, " at 2 ranks, ", many, " at 64");
    CHECK(many <= 1.5 * few);
    CHECK(few < one_rounding);
  };
  check(wire::Bf16{}, 0x1p-8);
  check(wire::Fp16{}, 0x1p-11);
}

TEST_CASE(
    "fp16 gradients near 60,000 neither overflow nor lose small ones, with large weights too") {
  run_threads(64, [](Threads end) {
    const std::vector<Half> gradient{Half(60'000.0F), Half(0x1p-23F)};
    const auto check = [&](ReducerBase&& reducer, double weight) {
      reducer.set_weight(weight);
      reducer.add(0, gradient);
      reducer.finish();
      CHECK(reducer.gradient(0).as<Half>()[0].bits == gradient[0].bits);
      CHECK(reducer.gradient(0).as<Half>()[1].bits == gradient[1].bits);
    };
    const auto model = letters(1, 2, DType::f16);
    check(over(wire::Plain{}, end.duplicate(), model), 1);
    check(over(wire::Fp16{}, end.duplicate(), model), 1);
    check(over(wire::Fp16{}, end.duplicate(), model, {.reduction = Reduction::weighted_mean}), 1e9);
  });
}

TEST_CASE("the fp16 wire keeps its 11 bits at any magnitude, with all of them in one bucket") {
  constexpr std::array sizes{1e-30, 1e-12, 1e-8, 1.0, 1e6, 1e30};
  for (const bool sharded : {false, true}) {
    run_threads(3, [&](Threads end) {
      Reducer reducer(letters(sizes.size(), 100), std::move(end), {}, whole_or_sharded(sharded),
                      precision::Any(precision::Native{wire::Fp16{}}));
      for (ParamId id = 0; id < sizes.size(); ++id) {
        reducer.add(id, bell_shaped(100, sizes[id], reducer.rank()));
      }
      reducer.finish();
      CHECK(reducer.plan().size() == 1);
      for (ParamId id = 0; id < sizes.size(); ++id) {
        const auto of_rank = [&](int rank) { return bell_shaped(100, sizes[id], rank); };
        CHECK(error_against_mean(reducer, id, of_rank) < 0x1p-11);
      }
    });
  }
}

TEST_CASE("a wire that wraps the fp16 wire needs no alignment to its blocks") {
  for (const bool sharded : {false, true}) {
    run_threads(3, [&](Threads end) {
      Reducer reducer(letters(1, 300), std::move(end), {}, whole_or_sharded(sharded),
                      precision::Any(precision::Native{WrappedFp16{}}));
      const auto of_rank = [](int rank) { return bell_shaped(300, 1e-12, rank); };
      reducer.add(0, of_rank(reducer.rank()));
      reducer.finish();
      CHECK(error_against_mean(reducer, 0, of_rank) < 0x1p-11);
    });
  }
}

TEST_CASE("on the fp16 wire a value of 2^-28 of its neighbour keeps its bits, and a NaN passes") {
  auto reducer = over(wire::Fp16{}, Threads(), letters(2, 2));
  const std::vector<float> gradient{0x1p-40F, 0x1.004p-68F};
  reducer.add(0, gradient);
  reducer.add(1, std::vector<float>{std::nanf(""), -std::numeric_limits<float>::infinity()});
  reducer.finish();
  CHECK(copy_of(reducer.gradient(0)) == gradient);
  CHECK(std::isnan(copy_of(reducer.gradient(1))[0]));
  CHECK(std::isinf(copy_of(reducer.gradient(1))[1]));
}

TEST_CASE("after a spike of any size, each step of the int8 wire is within 5% of its mean") {
  enum class Spike : std::uint8_t { everywhere, one_rank, one_element };
  double worst = 0;
  const auto run = [&](Threads end, bool sharded, Spike spike) {
    Reducer reducer(letters(1, 600), std::move(end), {}, whole_or_sharded(sharded),
                    precision::Any(precision::Native{wire::Int8{}}));
    int step = 0;
    for (const float factor : {1e4F, 4.0F, 30.0F, 1e4F, 1e12F}) {
      for (int since = 0; since < 3; ++since, ++step) {
        const auto of_rank = [&](int rank) { return bell_shaped(600, 1, (100 * step) + rank); };
        std::vector<float> mine = of_rank(reducer.rank());
        if (since == 0 && (spike != Spike::one_rank || reducer.rank() == 0)) {
          for (float& value : std::span(mine).first(spike == Spike::one_element ? 1 : 600)) {
            value *= factor;
          }
        }
        reducer.add(0, mine);
        reducer.finish();
        const double error = since == 0 ? 0 : error_against_mean(reducer, 0, of_rank);
        CHECK(error < 0.05);
        if (reducer.rank() == 0 && factor == 1e4F) worst = std::max(worst, error);
        reducer.clear();
      }
    }
  };
  for (const int ranks : {1, 3, 8}) {
    for (const Spike spike : {Spike::everywhere, Spike::one_rank, Spike::one_element}) {
      run_threads(ranks, [&](Threads end) {
        run(end.duplicate(), false, spike);
        run(std::move(end), true, spike);
      });
    }
  }
  MESSAGE("int8, the worst step after a spike of 10,000 times: ", worst);
}

TEST_CASE("after a spike, int8 stays within 5% where one value of a block is 100 times the rest") {
  auto reducer = over(wire::Int8{}, Threads(), letters(1, 4096));
  for (int step = 0; step < 4; ++step) {
    // The spike leaves all its neighbours unsent, and most are too small to be dropped.
    std::vector<float> values = bell_shaped(4096, 1, step);
    for (std::size_t i = 0; i < values.size(); i += 64) values[i] = step == 0 ? 1e6F : 100;
    reducer.add(0, values);
    reducer.finish();
    CHECK(error_against_mean(reducer, 0, [&](int) { return values; }) < 0.05);
    reducer.clear();
  }
}

TEST_CASE("the int8 wire sends gradients down to fp32's smallest normal numbers") {
  auto reducer = over(wire::Int8{}, Threads(), letters(1, 2));
  double total = 0;
  for (int step = 0; step < 20; ++step) {
    reducer.add(0, std::vector<float>{1e-37F, 0});
    reducer.finish();
    total += reducer.gradient(0).as<float>()[0];
    reducer.clear();
  }
  CHECK(total * 1e37 == doctest::Approx(20).epsilon(0.01));
}

TEST_CASE("the int8 wire sends a value far below one code in the end, from a rank that pauses") {
  run_threads(16, [](Threads end) {
    auto reducer = over(wire::Int8{}, std::move(end), letters(1, 2));
    double total = 0;
    for (int step = 0; step < 80; ++step) {
      // Rank 0 owns the block and has no gradient. Half of the others have one in each step.
      if (reducer.rank() > 0 && reducer.rank() % 2 == step % 2) {
        reducer.add(0, std::vector<float>{16, 0.002F * static_cast<float>(reducer.rank())});
      }
      reducer.finish();
      total += reducer.gradient(0).as<float>()[1];
      reducer.clear();
    }
    CHECK(total == doctest::Approx(120 * 0.002 / 16 * 40).epsilon(0.15).scale(0));
  });
}

TEST_CASE(
    "the int8 wire feeds back the rounding of a sum that is far larger than its owner's part") {
  run_threads(16, [](Threads end) {
    auto reducer = over(wire::Int8{}, std::move(end), letters(1, 2));
    double total = 0;
    for (int step = 0; step < 32; ++step) {
      // Three codes on the way out, and 3/16 of one on the way back.
      reducer.add(0, std::vector<float>{127, reducer.rank() == 1 ? 3.0F : 0.0F});
      reducer.finish();
      total += reducer.gradient(0).as<float>()[1];
      reducer.clear();
    }
    CHECK(total == doctest::Approx(32 * 3.0 / 16));
  });
}

TEST_CASE("with error feedback the sum over steps stays right, where one step alone is coarse") {
  run_threads(3, [](Threads end) {
    auto reducer = over(wire::Int8{}, std::move(end), letters(1, 500));
    std::vector<double> want(500);
    for (std::uint64_t r = 0; r < 3; ++r) {
      const Numbers part = random_numbers(500, DType::f32, r);
      for (std::size_t i = 0; i < 500; ++i) want[i] += part[i] / 3;
    }
    std::vector<double> mean(500);
    for (int step = 0; step < 100; ++step) {
      // The residual must not depend on the loss scale.
      const double scale = step % 2 == 0 ? 1 : 4096;
      Numbers mine = random_numbers(500, DType::f32, static_cast<std::uint64_t>(reducer.rank()));
      for (std::size_t i = 0; i < 500; ++i) mine.set(i, mine[i] * scale);
      reducer.set_loss_scale(scale);
      reducer.add(0, mine.view());
      reducer.finish();
      if (step == 0) CHECK(relative_error(reducer.gradient(0), want) > 3e-3);
      if (step == 0 && reducer.rank() == 0)
        MESSAGE("int8, one step: ", relative_error(reducer.gradient(0), want));
      for (std::size_t i = 0; i < 500; ++i) mean[i] += reducer.gradient(0).as<float>()[i] / 100.0;
      reducer.clear();
    }
    if (reducer.rank() == 0) MESSAGE("int8, mean of 100 steps: ", relative_error(mean, want));
    CHECK(relative_error(mean, want) < 1e-4);
  });
}

TEST_CASE("a non-finite or abandoned step, or one that skips a parameter, keeps its residual") {
  run_threads(2, [](Threads end) {
    auto restored = over(wire::Int8{}, end.duplicate(), letters(2, 100));
    auto reducer = over(wire::Int8{}, std::move(end), letters(2, 100));
    Numbers gradient = random_numbers(100, DType::f32, static_cast<std::uint64_t>(reducer.rank()));
    const auto step = [&](ReducerBase& on, ParamId id) {
      on.clear();
      on.add(id, gradient.view());
      on.finish();
    };
    step(reducer, 0);
    const std::vector<float> saved = copy_of(reducer.residual(0));
    CHECK(saved != std::vector<float>(100));

    step(reducer, 1);
    reducer.clear();
    reducer.add(0, gradient.view());
    reducer.rank() == 0 ? reducer.abandon() : reducer.finish();
    reducer.add(0, gradient.view());
    if (reducer.rank() == 1) give(reducer, 1, std::numeric_limits<double>::infinity());
    reducer.finish();
    CHECK_FALSE(reducer.norm().finite);
    CHECK(copy_of(reducer.residual(0)) == saved);

    std::copy(saved.begin(), saved.end(), restored.residual(0).as<float>().begin());
    step(reducer, 0);
    step(restored, 0);
    CHECK(copy_of(restored.gradient(0)) == copy_of(reducer.gradient(0)));
    CHECK(copy_of(reducer.residual(0)) != saved);
  });
}

TEST_CASE("a rank that contributes nothing keeps its residual, whatever its loss scale") {
  run_threads(3, [](Threads end) {
    auto reducer = over(wire::Int8{}, std::move(end), letters(1, 500));
    Numbers gradient = random_numbers(500, DType::f32, static_cast<std::uint64_t>(reducer.rank()));
    reducer.add(0, gradient.view());
    reducer.finish();
    const std::vector<float> saved = copy_of(reducer.residual(0));
    reducer.clear();
    reducer.rank() == 0 ? reducer.set_weight(0) : reducer.set_loss_scale(1024);
    reducer.add(0, gradient.view());
    reducer.finish();
    CHECK((copy_of(reducer.residual(0)) == saved) == (reducer.rank() == 0));
  });
}

TEST_CASE("weights give the mean over samples, the loss scale goes, and clipping keeps direction") {
  run_threads(2, [](Threads end) {
    Reducer reducer(letters(3, 8), std::move(end), {.reduction = Reduction::weighted_mean});
    reducer.set_weight(reducer.rank() == 0 ? 300 : 100);
    reducer.set_loss_scale(1024);
    give(reducer, 0, 1024 * (reducer.rank() == 0 ? 2 : 6));
    if (reducer.rank() == 1) give(reducer, 1, 1024 * 16);
    CHECK(reducer.finish().total_weight == 400);
    CHECK(value_of(reducer, 0) == doctest::Approx(3));
    CHECK(reducer.norm().value == doctest::Approx(5 * std::sqrt(8.0)));
    reducer.clip(std::sqrt(8.0));
    CHECK(value_of(reducer, 0) == doctest::Approx(0.6));
    CHECK(value_of(reducer, 1) == doctest::Approx(0.8));
    expect_error<UsageError>([&] { reducer.clip(std::sqrt(8.0)); }, {"twice"});

    reducer.clear();
    give(reducer, 0, 1024);
    reducer.finish();
    reducer.clip(100);
    CHECK(value_of(reducer, 0) == 1);
  });
}

TEST_CASE("dense and expert reducers share one norm and one verdict") {
  std::vector<std::vector<Threads>> pairs;
  pairs.push_back(Threads::group(2));
  pairs.push_back(Threads::group(2));
  run_threads(4, [&](Threads end) {
    const auto rank = static_cast<std::size_t>(end.rank());
    NormGroup group(end.duplicate());
    Reducer experts(letters(1, 1), std::move(pairs[rank / 2][rank % 2]));
    auto dense = over(wire::Int8{}, std::move(end), letters(1, 2));
    const auto step = [&](std::vector<float> shared, double expert) {
      dense.clear();
      experts.clear();
      dense.add(0, shared);
      give(experts, 0, expert);
      dense.start_finish();
      experts.finish();
      dense.wait();
      group.share({&dense, &experts});
    };
    step({12, 0}, rank < 2 ? 3 : 4);
    CHECK(dense.norm().value == doctest::Approx(13));
    CHECK(experts.norm().value == dense.norm().value);
    expect_error<UsageError>([&] { group.share({&dense, &experts}); }, {"already"});
    experts.clip(1.3);
    CHECK(value_of(experts, 0) == doctest::Approx(rank < 2 ? 0.3 : 0.4));

    const std::vector<float> saved = copy_of(dense.residual(0));
    step({12, 0.01F}, rank == 3 ? std::numeric_limits<double>::quiet_NaN() : 1);
    CHECK_FALSE(dense.norm().finite);
    CHECK(copy_of(dense.residual(0)) == saved);
  });
}

TEST_CASE("the plain wire gives the same bits whatever the bucket size") {
  std::vector<std::vector<float>> results;
  for (const std::size_t cap : {64, 1000, 1 << 20}) {
    run_threads(3, [&](Threads end) {
      Reducer reducer(letters(3, 777), std::move(end), {}, bucketing::BySize{cap, cap});
      for (ParamId id = 0; id < 3; ++id) {
        reducer.add(
            id, random_numbers(777, DType::f32, id + (std::size_t{10} * reducer.rank())).view());
      }
      reducer.finish();
      if (reducer.rank() == 0) results.push_back(copy_of(reducer.gradient(1)));
    });
  }
  CHECK(results[0] == results[1]);
  CHECK(results[0] == results[2]);
}
