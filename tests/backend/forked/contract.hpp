#pragma once

// What every backend between processes promises, for ranks that run_processes starts.

#include <csignal>
#include <gradsync/testing/conformance.hpp>
#include <optional>
#include <random>

#include "backend/forked/ranks.hpp"

namespace forked {

/// Makes a rank's end of a new channel of the backend under test.
using MakeBackend = std::function<backend::Any(const Processes&)>;

inline void check_conformance(const MakeBackend& make) {
  CHECK_NOTHROW(run_processes(3, [&](const Processes& rank) {
    const testing::Report report = testing::check_backend([&] { return make(rank); });
    expect(report.rules.size() > 5 && report.passed(), report.text());
  }));
}

/// Random schedules against the float64 reference, under every `stride`-th mix of policies.
inline void check_property(const MakeBackend& make, int ranks, std::size_t stride) {
  const std::vector<support::PropertyCase> cases = support::every_combination();
  const SharedNumber first_digest;
  const SharedNumber repairs;
  CHECK_NOTHROW(run_processes(ranks, [&](const Processes& rank) {
    detail::Hash digest;
    for (auto n = static_cast<std::size_t>(ranks); n < 96; n += stride) {
      support::PropertyCase test = cases[n];
      test.steps = 8;
      const support::PropertyResult result = support::run_property(make(rank), test);
      expect(result.failure.empty() && result.reduced > 0, result.failure);
      digest.add(result.digest);
      *repairs += result.repairs;
    }
    std::uint64_t seen = 0;
    expect((*first_digest).compare_exchange_strong(seen, digest.value()) || seen == digest.value());
  }));
  CHECK(*repairs > 0U);
}

/// Every collective on the caller's own memory, over several chunks, with values that round
/// differently in any other order.
inline std::uint64_t digest_of_collectives(backend::Any end) {
  constexpr std::size_t count = 1'200'001;
  Watch watch;
  end.open(watch);
  std::minstd_rand random(static_cast<unsigned>(end.rank()) + 1);
  std::vector<float> values(count);
  for (float& value : values) value = float(random()) / 1e9F;
  const std::vector<std::size_t> bounds{0, 700'000, 700'000, count};
  const View all = values;
  const View own = slice_of(all, bounds, end.rank());
  detail::Hash digest;
  const auto add = [&](View view) { digest.add({static_cast<char*>(view.data), view.bytes()}); };

  std::vector<float> received(3 * own.count);
  end.all_to_all(all, bounds, received, watch);
  add(received);
  const std::vector<View> views{all.slice(0, 5), all.slice(9, 0), all.slice(20, count - 30)};
  end.all_reduce(views, 1.0 / 3, watch);
  add(all);
  for (float& value : values) value += float(random()) / 1e9F;
  end.reduce_scatter(all, bounds, 0.7, watch);
  end.all_gather(all, bounds, watch);
  add(all);
  values.assign(count, float(end.rank()));
  end.broadcast(all, 1, watch);
  add(all);
  std::vector<std::uint64_t> words(40'000, 1U << unsigned(end.rank()));
  end.combine_bits(words, watch);
  add(View(words.data(), words.size(), DType::i64));
  return digest.value();
}

inline void check_same_bits_as_threads(const MakeBackend& make) {
  std::array<std::uint64_t, 3> expected{};
  run_threads(3, [&](backend::Threads end) {
    std::uint64_t& own = expected.at(std::size_t(end.rank()));
    own = digest_of_collectives(std::move(end));
  });
  CHECK_NOTHROW(run_processes(3, [&](const Processes& rank) {
    expect(digest_of_collectives(make(rank)) == expected.at(std::size_t(rank.rank())));
  }));
}

/// Rank 2 of 4 calls `fault` after a good step. The others' next step must throw this error.
template <class ErrorType>
void survive(const MakeBackend& make, const std::string& words, Seconds deadline,
             const std::function<void(std::optional<AnyReducer>&)>& fault) {
  const SharedNumber stepped;
  const SharedNumber told;
  const auto rank_main = [&](const Processes& rank) {
    std::optional<AnyReducer> reducer(small_reducer(make(rank), deadline));
    step(*reducer);
    ++*stepped;
    stepped.await(4);
    if (rank.rank() == 2) {
      fault(reducer);
      return told.await(3);
    }
    try {
      const auto error = thrown<ErrorType>(words, [&] { step(*reducer); });
      expect(error.ranks() == std::vector{2} && error.step() == 1U, error.what());
    } catch (const std::exception& error) {
      MESSAGE(std::string(error.what()));
      *told += 100;
    }
    ++*told;
  };
  try {
    run_processes(4, rank_main);
  } catch (const PeerError& error) {
    CHECK(std::string(error.what()) == "the process of rank 2 was ended by signal 9 (Killed).");
  }
  CHECK(*told == 3U);
}

inline void check_faults(const MakeBackend& make) {
  // With a deadline of 3 s, a death that took longer to notice would be a TimeoutError.
  survive<PeerError>(make, "rank 2 left", Seconds(3), [](auto&) { (void)std::raise(SIGKILL); });
  survive<PeerError>(make, "its reducer was destroyed", Seconds(60),
                     [](auto& reducer) { reducer.reset(); });
  survive<TimeoutError>(make, "rank 2 (of 4) did not come", Seconds(1.5), [](auto&) {});
}

inline void check_absent_rank_is_named(const MakeBackend& make) {
  const SharedNumber told;
  CHECK_NOTHROW(run_processes(3, [&](const Processes& rank) {
    if (rank.rank() == 1) return told.await(2);
    const auto error =
        thrown<TimeoutError>("set-up", [&] { small_reducer(make(rank), Seconds(1)); });
    expect(error.ranks() == std::vector{1}, error.what());
    ++*told;
  }));
}

}  // namespace forked
