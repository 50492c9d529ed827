#include <array>
#include <cstring>
#include <gradsync/adapter_access.hpp>
#include <latch>
#include <stdexcept>
#include <thread>

#include "support/small_model.hpp"

using namespace support;

// Enough elements that a pass over them takes milliseconds.
#if defined(__SANITIZE_THREAD__) || defined(__SANITIZE_ADDRESS__)
constexpr std::size_t slow_count = std::size_t{1} << 17U;
#else
constexpr std::size_t slow_count = std::size_t{1} << 22U;
#endif

TEST_SUITE_BEGIN("faults");

TEST_CASE("a rank that never finishes is named, with the step and the bucket, after a warning") {
  std::latch survivors(2);
  Log log;
  run_threads(3, [&](Threads end) {
    Threads fresh = end.duplicate();
    std::latch& done = survivors;
    Reducer reducer(letters(2), std::move(end),
                    {.wait = {.deadline = Seconds(2), .log = log.sink()}}, one_each);
    plain_step(reducer);
    give(reducer, 1, 1);
    if (reducer.rank() == 1) {
      done.wait();
    } else {
      const auto error = expect_error<TimeoutError>([&] { reducer.finish(); },
                                                    {"step 1", "bucket 1 ('a')", "rank 1 (of 3)"});
      CHECK(error.step() == std::uint64_t{1});
      CHECK(error.ranks() == Ranks{1});
      CHECK(error.parameters() == Names{"a"});
      // Nothing half-reduced is shown, and later calls fail without waiting.
      expect_error<TimeoutError>([&] { (void)reducer.gradient(1); }, {error.what()});
      expect_error<TimeoutError>([&] { give(reducer, 0, 1); }, {error.what()});
      done.count_down();
    }
    if (reducer.rank() == 1) expect_error<TimeoutError>([&] { reducer.finish(); });

    Reducer again(letters(1), std::move(fresh));
    give(again, 0, 3);
    again.finish();
    CHECK(value_of(again, 0) == doctest::Approx(3));
  });
  REQUIRE_FALSE(log.lines.empty());
  CHECK(mentions(log.lines.back(), "step 1, bucket 1 ('a'): still waiting"));
}

TEST_CASE("a reducer that is destroyed in mid-step does not wait, and its peers get an error") {
  for (const bool unwinding : {false, true}) {
    std::latch gone(1);
    run_threads(3, [&](Threads end) {
      const auto run = [&] {
        Reducer reducer(letters(2, 200'000), std::move(end));
        plain_step(reducer);
        if (reducer.rank() == 0) gone.wait();  // so the leaver's bucket cannot have completed
        if (reducer.rank() == 2) {
          give_all(reducer, 1);
          if (unwinding) throw std::runtime_error("bad batch");
          return;
        }
        const auto error =
            expect_error<PeerError>([&] { plain_step(reducer); }, {"step 1", "rank 2"});
        CHECK(error.ranks() == Ranks{2});
      };
      try {
        run();
      } catch (const std::runtime_error& error) {
        CHECK(std::string(error.what()) == "bad batch");
      }
      if (end.rank() == 2)
        gone.count_down();  // NOLINT(bugprone-use-after-move): rank() still works
    });
  }
}

TEST_CASE("a rank that gives up keeps its memory until a peer has finished summing from it") {
  // Rank 0 has all the work, and it takes longer than rank 1's deadline.
  constexpr std::size_t count = 8 * slow_count;
  const std::array<std::size_t, 3> bounds{0, count, count};
  std::latch ready(2);
  run_threads(2, [&](Threads end) {
    const Buffer memory = host_device().allocate(count * sizeof(Half));
    const View view(memory.get(), count, DType::f16);
    std::memset(view.data, 0x3c, view.bytes());
    ready.arrive_and_wait();
    if (end.rank() == 1) std::this_thread::sleep_for(Seconds(0.02));
    Watch watch({.deadline = Seconds(end.rank() == 1 ? 0.005 : 600), .log = [](auto) {}});
    try {
      end.reduce_scatter(view, bounds, 1, watch);
    } catch (const TimeoutError&) {
      // Whether it comes to this depends on the machine. The memory must be safe either way.
    }
    CHECK(view.as<Half>().front().bits == view.as<Half>().back().bits);
  });
}

TEST_CASE("an abandoned step is dropped on every rank, and the next one is right") {
  run_threads(3, [](Threads end) {
    Reducer reducer(letters(2), std::move(end), {}, one_each);
    plain_step(reducer);
    give(reducer, 1, 9);
    if (reducer.rank() == 1) {
      Slot open = reducer.slot(0);
      reducer.abandon();
      expect_error<UsageError>([&] { open.commit(); }, {"'a'", "abandoned"});
    } else {
      give_all(reducer, 9);
      reducer.finish();
    }
    CHECK(reducer.report().outcome == Outcome::abandoned);
    CHECK(reducer.report().abandoned_by == Ranks{1});
    CHECK_FALSE(reducer.has_gradient(1));
    CHECK_FALSE(reducer.norm().finite);

    give_all(reducer, 3);
    reducer.finish();
    CHECK(value_of(reducer, 1) == doctest::Approx(3));
  });
}

TEST_CASE("an exception in the middle of adding to a slot abandons the step") {
  Reducer reducer(letters(1), Threads());
  give(reducer, 0, 1);
  try {
    const Slot slot = reducer.slot(0);
    slot.view().as<float>()[0] += 1;
    throw std::runtime_error("out of memory");
  } catch (const std::runtime_error&) {
    CHECK(reducer.finish().outcome == Outcome::abandoned);
  }
}

TEST_CASE("ranks whose tags or loss scales differ get an error") {
  run_threads(3, [](Threads end) {
    Reducer scaled(letters(1), end.duplicate());
    Reducer tagged(letters(1), std::move(end));
    tagged.set_tag(tagged.rank() == 2 ? 8 : 7);
    const auto error = expect_error<MismatchError>([&] { tagged.finish(); },
                                                   {"tag is 7 on rank 0", "rank 2 has 8"});
    CHECK(error.ranks() == Ranks{2});
    expect_error<MismatchError>([&] { tagged.clear(); });

    scaled.set_loss_scale(scaled.rank() == 1 ? 512 : 1024);
    expect_error<MismatchError>([&] { scaled.finish(); }, {"loss scale is 1024", "512"});
  });
}

TEST_CASE("the replica check names the first parameter and the ranks that differ") {
  run_threads(4, [](Threads end) {
    std::vector<float> a(300'000, static_cast<float>(end.rank()));
    std::vector<double> b(3, end.rank());
    std::vector<Half> c(5, Half(static_cast<float>(end.rank())));
    Reducer reducer({parameter("a", a), parameter("b", b), parameter("c", c)}, std::move(end),
                    {.broadcast_parameters = true, .check_replicas_every = 2});
    CHECK(a.back() == 0);
    CHECK(static_cast<float>(c[4]) == 0);
    reducer.finish();
    reducer.finish();
    if (reducer.rank() == 0) b[2] = 1e-300;
    if (reducer.rank() == 3) c[0] = Half(1.0F);
    reducer.finish();
    const auto error =
        expect_error<DriftError>([&] { reducer.finish(); }, {"step 3", "'b'", "rank 0"});
    CHECK(error.ranks() == Ranks{0});
    reducer.broadcast_parameters(2);
    reducer.check_replicas();
    CHECK(b[2] == 0);
  });
}

TEST_CASE("ranks that broadcast from different roots get an error") {
  run_threads(2, [](Threads end) {
    std::vector<float> a(16);
    Reducer reducer({parameter("a", a)}, std::move(end));
    expect_error<MismatchError>([&] { reducer.broadcast_parameters(reducer.rank()); },
                                {"rank 1 as the root"});
  });
}

TEST_CASE("a thread that waits for another's slot hears of a failure") {
  std::latch waiting(1);
  run_threads(2, [&](Threads end) {
    Reducer reducer(letters(2), std::move(end), {.wait = {.deadline = Seconds(20)}}, one_each);
    if (reducer.rank() == 1) return waiting.wait();
    JoiningThread other;
    const Slot slot = reducer.slot(0);
    other = JoiningThread([&] { expect_error<PeerError>([&] { give(reducer, 0, 1); }); });
    reducer.launch(1);
    std::this_thread::sleep_for(Seconds(0.02));
    waiting.count_down();
    expect_error<PeerError>([&] {
      for (;;) (void)reducer.launched(0);
    });
  });
}

TEST_CASE("a launch that races with finish, while a third thread copies, cannot undo the finish") {
  run_threads(2, [](Threads end) {
    Reducer reducer(letters(1, 2 * slow_count), std::move(end), {.launch = Launch::manual});
    const std::vector<float> gradient(2 * slow_count, reducer.rank() == 0 ? 8 : 0);
    for (int step = 0; step < 12; ++step) {
      std::atomic<int> added = 0;
      const auto unless_too_late = [](auto call) {
        try {
          call();
        } catch (const UsageError&) {  // the finish came first
        }
      };
      {
        const JoiningThread copier([&] {
          unless_too_late([&] {
            reducer.add(0, gradient);
            ++added;
          });
        });
        const JoiningThread launcher([&] {
          std::this_thread::sleep_for(Seconds(step % 2 == 0 ? 3e-4 : 9e-4));
          unless_too_late([&] { reducer.launch(1); });
        });
        std::this_thread::sleep_for(Seconds(6e-4));
        reducer.start_finish();
      }
      CHECK(reducer.wait().step == static_cast<std::uint64_t>(step));
      if (reducer.rank() == 0 && added == 1) CHECK(value_of(reducer, 0) == 4);
      reducer.clear();
    }
  });
}

TEST_CASE("ranks of which only one has a captured step get an error") {
  run_threads(2, [](Threads end) {
    Reducer reducer(letters(1), std::move(end));
    plain_step(reducer);
    const Owner pin = reducer.rank() == 0 ? AdapterAccess(reducer).pin() : nullptr;
    expect_error<MismatchError>([&] { plain_step(reducer); }, {"StepGraph"});
  });
}

TEST_CASE("after a shared error was caught, an unrelated exception still reaches the peers") {
  // A destroyed end of Threads would tell the peers by itself.
  struct Lingering : Threads {
    Lingering(Threads end, std::optional<Threads>& keep) : Threads(std::move(end)), kept(&keep) {}
    Lingering(Lingering&& other) noexcept
        : Threads(static_cast<Threads&&>(other)), kept(std::exchange(other.kept, nullptr)) {}
    ~Lingering() {
      if (kept != nullptr) kept->emplace(std::move(static_cast<Threads&>(*this)));
    }
    std::optional<Threads>* kept;
  };
  std::array<std::optional<Threads>, 2> ends;
  run_threads(2, [&](Threads end) {
    const auto rank = static_cast<std::size_t>(end.rank());
    try {
      Reducer reducer(letters(1), Lingering(std::move(end), ends.at(rank)),
                      {.wait = {.deadline = Seconds(20)}}, one_each, precision::Native{},
                      unused::Forbid{});
      expect_error<UnusedParameterError>([&] { reducer.finish(); });
      if (rank == 1) throw std::logic_error("unrelated");
      expect_error<PeerError>([&] { plain_step(reducer); }, {"an exception destroyed its reducer"});
    } catch (const std::logic_error&) {
      CHECK(rank == 1);
    }
  });
}

TEST_CASE("an interrupt ends a wait, and the peers learn of it") {
  std::latch interrupted(1);
  run_threads(2, [&](Threads end) {
    bool pressed = false;
    Reducer reducer(letters(1), std::move(end),
                    {.wait = {.deadline = Seconds(30), .interrupted = [&] { return pressed; }}});
    if (reducer.rank() == 0) {
      pressed = true;
      expect_error<AbortedError>([&] { reducer.finish(); }, {"interrupted"});
      interrupted.count_down();
    } else {
      interrupted.wait();
      expect_error<PeerError>([&] { reducer.finish(); }, {"rank 0"});
    }
  });
}

namespace {

struct StingyThreads : Threads {
  Buffer allocate(std::size_t bytes, Watch& /*watch*/) {
    if (rank() == 1) throw std::bad_alloc();
    return host_device().allocate(bytes);
  }
};

struct ThrowingWire : wire::Plain {
  static void reduce(Exchange& exchange) {
    if (exchange.rank() == 0) throw std::logic_error("a bug in the wire");
    Plain::reduce(exchange);
  }
};

}  // namespace

TEST_CASE("an allocation that fails on one rank is refused on all") {
  run_threads(3, [](Threads end) {
    const auto error = expect_error<ResourceError>(
        [&] { Reducer(letters(2), StingyThreads{std::move(end)}); }, {"on rank 1", "128 bytes"});
    CHECK(error.ranks() == Ranks{1});
  });
}

TEST_CASE("an exception in a policy reaches its own rank, and its text reaches the peers") {
  run_threads(2, [](Threads end) {
    Reducer reducer(letters(1), std::move(end), {}, bucketing::BySize{},
                    precision::Native{ThrowingWire{}});
    if (reducer.rank() == 0) {
      CHECK_THROWS_AS(reducer.finish(), std::logic_error);
    } else {
      expect_error<PeerError>([&] { reducer.finish(); }, {"rank 0", "a bug in the wire"});
    }
  });
}

TEST_CASE("a rank that makes another collective call than its peers gives an error") {
  run_threads(2, [](Threads end) {
    std::vector<float> a(16);
    Reducer reducer({parameter("a", a)}, std::move(end));
    expect_error<Error>(
        [&] { reducer.rank() == 0 ? (void)reducer.finish() : reducer.broadcast_parameters(); },
        {"different collectives"});
  });
}

TEST_SUITE_END();
