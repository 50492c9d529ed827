#pragma once

#include <atomic>
#include <chrono>
#include <list>
#include <vector>

#include "backend/processes/training.hpp"

namespace processes {

/// Reducers of several kinds that are about to lose a rank in step 1.
class Doomed {
 public:
  /// Long enough for the healthy step on a loaded machine.
  static constexpr Seconds deadline{4};
  static constexpr std::size_t buckets = 4;
  static constexpr std::size_t elements = 200'000;

  explicit Doomed(const std::vector<Kind>& kinds) {
    for (const Kind kind : kinds) {
      meet();
      check_whole_step(entries_.emplace_back(kind).reducer);
    }
  }

  /// Runs the first half of backward, whose buckets leave.
  void begin_step() {
    meet();
    began_ = std::chrono::steady_clock::now();
    for (Entry& entry : entries_) {
      entry.stalls = 0;
      entry.reducer.clear();
      backward(entry.reducer, buckets / 2);
    }
  }

  /// Runs the rest of the step.
  void check_death_is_named(int dead) {
    start_finishing();
    for (Entry& entry : entries_) {
      INFO(name_of(entry.kind), " on rank ", entry.reducer.rank());
      const auto error = thrown_by<PeerError>([&] { entry.reducer.wait(); });
      CHECK(error.ranks() == std::vector{dead});
      CHECK(error.step() == 1U);
      CHECK(mentions(error.what(), "its process has ended"));
    }
  }

  /// Runs the rest of the step.
  void check_timeouts(const std::vector<int>& missing) {
    start_finishing();
    for (Entry& entry : entries_) {
      INFO(name_of(entry.kind), " on rank ", entry.reducer.rank());
      const auto error = thrown_by<TimeoutError>([&] { entry.reducer.wait(); });
      INFO(std::string(error.what()));
      CHECK(Seconds(std::chrono::steady_clock::now() - began_).count() < deadline.count() + 2);
      CHECK(error.ranks() == missing);
      CHECK(error.step() == 1U);
      CHECK(error.parameters().size() == 1);
      CHECK(mentions(error.what(), "bucket"));
      CHECK(entry.stalls > 0);
      CHECK_THROWS_AS(backward(entry.reducer, 1), TimeoutError);
      CHECK_THROWS_AS((void)entry.reducer.gradient(0), TimeoutError);
    }
  }

  /// On a rank that comes after the others have given up.
  void check_late_rank_fails() {
    for (Entry& entry : entries_) {
      INFO(name_of(entry.kind));
      CHECK_THROWS_AS(entry.reducer.finish(), TimeoutError);
    }
  }

 private:
  void start_finishing() {
    const std::vector<float> gradient(elements, 1);
    for (Entry& entry : entries_) {
      for (ParamId id = buckets / 2; id-- > 0;) entry.reducer.add(id, gradient);
      entry.reducer.start_finish();
    }
  }

  struct Entry {
    explicit Entry(Kind which)
        : kind(which),
          reducer(layers(buckets, elements), make_backend(which),
                  {.wait = {.deadline = deadline, .log = [this](std::string_view) { ++stalls; }}},
                  bucket_each(elements)) {}

    Kind kind;
    std::atomic<int> stalls = 0;
    AnyReducer reducer;
  };

  std::list<Entry> entries_;
  std::chrono::steady_clock::time_point began_;
};

}  // namespace processes
