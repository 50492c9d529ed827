#pragma once

// The c10d backend's step record and byte count. It needs few of PyTorch's headers, so it can be
// compiled alone in less time than torch_test.cpp, which includes it.

#include <torch/csrc/distributed/c10d/HashStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include <atomic>
#include <barrier>
#include <bit>
#include <cstdlib>
#include <latch>
#include <optional>
#include <string>
#include <vector>

#include "gradsync/backend/c10d.hpp"
#include "gradsync/backend/detail/c10d/watched.hpp"
#include "gradsync/backend/threads.hpp"

#define DOCTEST_CONFIG_NO_SHORT_MACRO_NAMES  // c10 has a CHECK of its own
#include <doctest/doctest.h>

namespace c10d_test {

using gradsync::Seconds;
using gradsync::Watch;
using gradsync::backend::C10d;
using gradsync::backend::Threads;
using Work = c10::intrusive_ptr<c10d::Work>;

struct Calls {
  std::atomic<int> sends = 0;
  std::atomic<int> all_reduces = 0;
};

struct CountingGloo : c10d::ProcessGroupGloo {
  using ProcessGroupGloo::ProcessGroupGloo;

  Work send(std::vector<at::Tensor>& tensors, int peer, int tag) override {
    ++calls->sends;
    return ProcessGroupGloo::send(tensors, peer, tag);
  }
  Work allreduce(std::vector<at::Tensor>& tensors, const c10d::AllreduceOptions& options) override {
    ++calls->all_reduces;
    return ProcessGroupGloo::allreduce(tensors, options);
  }

  Calls* calls = nullptr;
};

/// Calls `body(backend, calls)` on a thread for each rank, with the backend open.
template <class Body>
void on_gloo(int size, Body body) {
  const auto store = c10::make_intrusive<c10d::HashStore>();
  gradsync::run_threads(size, [&](const Threads& end) {
    Calls calls;
    const auto connect = [&](const C10d::Store& keys, int rank, int ranks, auto timeout) {
      auto options = CountingGloo::Options::create(timeout);
      options->devices = {CountingGloo::createDeviceForInterface("lo")};
      auto group = c10::make_intrusive<CountingGloo>(keys, rank, ranks, options);
      group->calls = &calls;
      return group;
    };
    std::optional<C10d> backend(std::in_place, store, end.rank(), size, connect);
    Watch watch;
    backend->open(watch);
    body(backend, calls);
  });
}

DOCTEST_TEST_CASE("one thread makes a store's calls, and is left behind only while one blocks") {
  const auto calls_here = [] {
    thread_local int calls = 0;
    return ++calls;
  };
  const auto release = std::make_shared<std::latch>(1);
  std::future<void> blocked;
  {
    gradsync::detail::StoreThread thread;
    for (int call = 1; call <= 3; ++call) DOCTEST_CHECK(thread.ask(calls_here).get() == call);
    blocked = thread.ask([release] { release->wait(); });
  }
  release->count_down();
  blocked.get();
}

DOCTEST_TEST_CASE("the step record takes ceil(log2 N) messages from each rank") {
  for (const auto& [size, rounds] : {std::pair{1, 0}, {2, 1}, {3, 2}, {5, 3}, {8, 3}}) {
    std::barrier done(size);
    on_gloo(size, [&](std::optional<C10d>& gloo, const Calls& calls) {
      Watch watch;
      const auto combines_right = [&](std::size_t count) {
        std::vector<std::uint64_t> words(count);
        std::vector<std::uint64_t> expected(count);
        for (std::size_t i = 0; i < count; ++i) {
          words[i] = std::uint64_t{1} << (gloo->rank() + (i % 50));
          expected[i] = ((std::uint64_t{1} << gloo->size()) - 1) << (i % 50);
        }
        gloo->combine_bits(words, watch);
        return words == expected;
      };
      for (const std::size_t count : {3, 400, 1, 1}) DOCTEST_CHECK(combines_right(count));
      DOCTEST_CHECK(calls.sends == 4 * rounds);
      DOCTEST_CHECK(calls.all_reduces == 0);
      DOCTEST_CHECK(combines_right(40'000));  // as the rows of a large sparse table
      DOCTEST_CHECK(calls.all_reduces == 1);
      done.arrive_and_wait();
    });
  }
}

DOCTEST_TEST_CASE("a rank that destroys its backend is named by all that wait for the record") {
  std::barrier ready(8);
  std::latch told(7);
  on_gloo(8, [&](std::optional<C10d>& gloo, const Calls& /*calls*/) {
    ready.arrive_and_wait();
    if (gloo->rank() == 2) return gloo.reset();
    Watch watch({.deadline = Seconds(60)});
    std::uint64_t word = 1;
    DOCTEST_CHECK_THROWS_WITH_AS(gloo->combine_bits({&word, 1}, watch),
                                 doctest::Contains("rank 2 left: its reducer was destroyed"),
                                 gradsync::PeerError);
    told.arrive_and_wait();
  });
}

DOCTEST_TEST_CASE("the wait for the record ends at a notice, and at the deadline") {
  for (const bool leaves : {true, false}) {
    std::latch over(3);
    on_gloo(3, [&](std::optional<C10d>& gloo, const Calls& /*calls*/) {
      Watch watch({.deadline = Seconds(leaves ? 60 : 0.3), .log = [](std::string_view) {}});
      std::uint64_t word = 1;
      if (gloo->rank() == 1) {
        if (leaves) gloo->abort("a test");
      } else if (leaves) {
        DOCTEST_CHECK_THROWS_WITH_AS(gloo->combine_bits({&word, 1}, watch), "rank 1 left: a test",
                                     gradsync::PeerError);
      } else {
        DOCTEST_CHECK_THROWS_AS(gloo->combine_bits({&word, 1}, watch), gradsync::TimeoutError);
      }
      over.arrive_and_wait();
    });
  }
}

DOCTEST_TEST_CASE("a rank that leaves after its part of a collective fails only the next one") {
  on_gloo(3, [&](std::optional<C10d>& gloo, const Calls& /*calls*/) {
    Watch watch({.deadline = Seconds(60)});
    std::vector<float> values(1, float(gloo->rank()));
    if (gloo->rank() == 2) std::this_thread::sleep_for(std::chrono::milliseconds(300));
    gloo->broadcast(values, 0, watch);
    DOCTEST_CHECK(values[0] == 0);
    if (gloo->rank() == 1) return gloo.reset();
    std::uint64_t word = 1;
    DOCTEST_CHECK_THROWS_WITH_AS(gloo->combine_bits({&word, 1}, watch),
                                 doctest::Contains("rank 1 left"), gradsync::PeerError);
  });
}

DOCTEST_TEST_CASE("the caller's group tells of a rank that is gone before the set-up") {
  using Gloo = c10d::ProcessGroupGloo;
  const auto store = c10::make_intrusive<c10d::HashStore>();
  gradsync::run_threads(3, [&](const Threads& end) {
    auto options = Gloo::Options::create();
    options->devices = {Gloo::createDeviceForInterface("lo")};
    const auto group = c10::make_intrusive<Gloo>(store, end.rank(), 3, options);
    Watch watch({.deadline = Seconds(30)});
    // A rank that is only late is waited for, and the group stays usable.
    if (end.rank() == 1) std::this_thread::sleep_for(std::chrono::milliseconds(1200));
    gradsync::detail::WatchedC10d(C10d(group, store), group).open(watch);
    group->barrier()->wait();
    if (end.rank() == 1) return;
    gradsync::detail::WatchedC10d second(C10d(group, store), group);
    DOCTEST_CHECK_THROWS_WITH_AS(second.open(watch), doctest::Contains("rank 1 left"),
                                 gradsync::PeerError);
    store->add("done", 1);
    while (store->add("done", 0) < 2) std::this_thread::sleep_for(std::chrono::milliseconds(10));
  });
}

/// The size of the roll calls. 256 needs `ulimit -n 80000`.
inline int many_ranks() {
  const char* text = std::getenv("GRADSYNC_TEST_RANKS");
  return text == nullptr ? 16 : std::stoi(text);
}

DOCTEST_TEST_CASE("every rank's roll call names the one that is missing from a collective") {
  const int size = many_ranks();
  std::barrier together(size);
  on_gloo(size, [&](std::optional<C10d>& gloo, const Calls& /*calls*/) {
    together.arrive_and_wait();
    if (gloo->rank() != size / 2) {
      Watch watch({.deadline = Seconds(0.1), .log = [](std::string_view) {}});
      std::uint64_t word = 1;
      DOCTEST_CHECK_THROWS_AS(gloo->combine_bits({&word, 1}, watch), gradsync::TimeoutError);
      DOCTEST_CHECK(gloo->roll_call() == std::vector{size / 2});
    }
    together.arrive_and_wait();
  });
}

DOCTEST_TEST_CASE("every rank's roll call names the one that is missing from the set-up") {
  const int size = many_ranks();
  struct CountingStore : c10d::HashStore {
    bool check(const std::vector<std::string>& keys) override {
      if (keys.front().find("/roll/") != std::string::npos) ++checks;
      return HashStore::check(keys);
    }
    std::atomic<int> checks = 0;
  };
  const auto store = c10::make_intrusive<CountingStore>();
  std::barrier together(size - 1);
  gradsync::run_threads(size, [&](const Threads& end) {
    if (end.rank() == size / 2) return;
    C10d gloo(store, end.rank(), size, [](auto&&...) { return nullptr; });
    together.arrive_and_wait();
    Watch watch({.deadline = Seconds(1 + (0.02 * size)), .log = [](std::string_view) {}});
    DOCTEST_CHECK_THROWS_AS(gloo.open(watch), gradsync::TimeoutError);
    DOCTEST_CHECK(gloo.roll_call() == std::vector{size / 2});
  });
  DOCTEST_CHECK(store->checks <= size * (1 + (2 * std::bit_width(static_cast<unsigned>(size)))));
}

DOCTEST_TEST_CASE("the c10d backend counts its padded slices and the tree of its broadcast") {
  std::barrier done(5);
  on_gloo(5, [&](std::optional<C10d>& gloo, const Calls& /*calls*/) {
    Watch watch;
    std::vector<float> values(11, 1);
    const gradsync::View view = values;
    gloo->all_reduce({&view, 1}, 1, watch);
    const std::size_t slices = sizeof(float) * 3 * 4 * 2;  // of three floats, to four peers, twice
    DOCTEST_CHECK(gloo->total_bytes_sent() == slices);
    gloo->broadcast(view, 4, watch);
    const std::size_t children = gloo->rank() == 4 ? 3 : gloo->rank() == 0 ? 1 : 0;
    DOCTEST_CHECK(gloo->total_bytes_sent() == slices + (children * view.bytes()));
    done.arrive_and_wait();
  });
}

}  // namespace c10d_test
