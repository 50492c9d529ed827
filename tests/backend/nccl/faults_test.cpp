// Failures that the simulator injects. A hang would end the program, so returning is the test of
// that; a deadline is short only where it is meant to pass.

#include <sys/wait.h>
#include <unistd.h>

#include <barrier>
#include <csignal>
#include <latch>

#include "gradsync/step_graph.cuh"
#include "support/gpu_model.hpp"

namespace gpu {
namespace {

// Long enough for set-up on a loaded machine.
Setup impatient(std::function<void(std::string_view)> log = [](std::string_view) {}) {
  return {
      .options = {
          .wait = {.deadline = Seconds(5), .stall_warning = Seconds(1), .log = std::move(log)}}};
}

// Cases that wait for a deadline share one, each on two GPUs of its own.
void side_by_side(const std::vector<std::function<void(const Rank&)>>& cases) {
  std::vector<std::jthread> threads;
  threads.reserve(cases.size());
  for (std::size_t i = 0; i < cases.size(); ++i) {
    threads.emplace_back([&, i] {
      CHECK_NOTHROW(run_threads(2, [&](backend::Threads end) {
        ok(cudaSetDevice((2 * static_cast<int>(i)) + end.rank()));
        cases[i](
            {end.rank(), 2, [&](const NcclOptions&) { return backend::Nccl(end.duplicate()); }});
      }));
    });
  }
}

TEST_CASE("a CUDA error in a manual launch fails the reducer, as it does in any other") {
  once([] {
    for (const bool by_count : {false, true}) {
      const Queue queue;
      AnyReducer reducer =
          reducer_on(backend::Nccl(backend::Threads{}), {.options = {.launch = Launch::manual}});
      run_step(reducer, 0, queue);
      reducer.clear(queue);
      backward(reducer, 1, queue);
      sim::fail_next_event(0);
      check_throws<BackendError>("cudaEventRecord",
                                 [&] { by_count ? reducer.launch(1) : reducer.launch_ready(); });
      check_throws<BackendError>("cudaEventRecord", [&] { reducer.set_tag(1); });
      finish(queue);
    }
  });
}

TEST_CASE("a rank that never arrives is a timeout, wherever the others are waiting") {
  std::array<std::latch, 3> over{std::latch(1), std::latch(1), std::latch(1)};

  const auto in_finish = [&](const Rank& me) {
    const Queue queue;
    AnyReducer reducer = reducer_on(me.backend(), impatient());
    run_step(reducer, 0, queue);
    if (me.rank == 1) return over[0].wait();
    const auto error = thrown_by<TimeoutError>([&] { run_step(reducer, 1, queue); });
    CHECK((error && error->ranks() == std::vector{1} && error->step() == 1));
    finish(queue);
    check_throws<TimeoutError>("rank 1 (of 2)", [&] { reducer.clear(queue); });
    over[0].count_down();
  };

  const auto in_own_wait = [&](const Rank& me) {
    const Queue queue;
    std::string warning;
    AnyReducer reducer =
        reducer_on(me.backend(), impatient([&](std::string_view text) { warning = text; }));
    run_step(reducer, 0, queue);
    if (me.rank == 1) return over[1].wait();
    reducer.clear(queue);
    backward(reducer, 1, queue);
    ok(cudaDeviceSynchronize());
    const auto error = thrown_by<TimeoutError>([&] { reducer.finish(queue); });
    CHECK((error && error->ranks() == std::vector{1} && error->step() == 1));
    CHECK((error && error->parameters() == std::vector<std::string>{"w5", "w4"}));
    CHECK_MESSAGE(warning.starts_with("step 1, bucket 0: the GPU is still waiting"), warning);
    over[1].count_down();
  };

  // Here the peer's host keeps up and its GPU does not, so only the monitor can tell.
  const auto in_replay = [&](const Rank& me) {
    const Queue queue;
    const Tensor source(Values(width, 1), DType::f32);
    AnyReducer reducer = reducer_on(me.backend(), impatient());
    const auto step = [&] {
      reducer.add(0, source.view, queue);
      reducer.finish(queue);
    };
    step();
    StepGraph graph(reducer, queue, step);
    if (me.rank == 1) sim::pause(5, true);
    graph.replay(queue);
    if (me.rank == 1) {
      over[2].wait();
      return sim::pause(5, false);
    }
    finish(queue);
    check_throws<TimeoutError>("step 2, a replay", [&] { graph.replay(queue); });
    over[2].count_down();
  };

  // NCCL frees a communicator only once the host's other ranks do, whether it has failed or not.
  const auto at_teardown = [] {
    std::vector<std::optional<backend::Nccl>> ends(2);
    for (auto& end : ends) {
      Watch watch(impatient().options.wait);
      end.emplace(backend::Threads{}).open(watch);
    }
    sim::pause(7, true);
    ends[0]->abort("a test");
    std::jthread failed([&] { ends[0].reset(); });
    ends[1].reset();
    failed.join();
    CHECK(sim::counts(7).communicators == 2);
    sim::pause(7, false);
    while (sim::counts(7).communicators > 0) std::this_thread::yield();
  };

  const auto at_set_up = [&](const Rank& me) {
    if (me.rank == 1) return at_teardown();
    const NcclBootstrap alone{0, 2, [](ncclUniqueId& /*id*/, Watch& /*watch*/) {}};
    check_throws<TimeoutError>("set-up", [&] { reducer_on(backend::Nccl(alone), impatient()); });
  };
  once([&] { side_by_side({in_finish, in_own_wait, in_replay, at_set_up}); });
}

TEST_CASE("queued work that outlasts a rank's process fails in that rank's name") {
  once([] {
    const pid_t child = fork();
    if (child == 0) _exit(static_cast<int>(sleep(60)));
    const std::uint64_t started = detail::ProcessStatus::of(child).value().started;
    std::barrier together(2);
    run_threads(2, [&](backend::Threads host) {
      ok(cudaSetDevice(host.rank()));
      // Ranks are threads here, so rank 1 gives the child's identity as its own.
      const auto combine = [&](std::span<std::uint64_t> words, Watch& watch) {
        if (host.rank() == 1 && words.size() == 6) {
          words[4] = static_cast<std::uint64_t>(child);
          words[5] = started;
        }
        host.combine_bits(words, watch);
      };
      backend::Nccl nccl(NcclBootstrap{host.rank(), 2, {}, combine});
      Watch watch({.deadline = Seconds(30)});
      nccl.open(watch);
      const Tensor data(Values{1}, DType::f32);
      together.arrive_and_wait();
      if (host.rank() == 0) {
        nccl.all_reduce({&data.view, 1}, 1, watch);
        kill(child, SIGKILL);
        ok(cudaDeviceSynchronize());
        check_throws<PeerError>("rank 1 left: its process has ended", [&] { nccl.check(watch); });
      }
      together.arrive_and_wait();
    });
    kill(child, SIGKILL);
    waitpid(child, nullptr, 0);
  });
}

TEST_CASE("an asynchronous NCCL error reaches every rank, and a new reducer then works") {
  for (const bool hangs : {true, false}) {
    on_each_schedule([&] {
      std::barrier ready(3);
      on_ranks(3, [&](const Rank& me) {
        const Queue queue;
        {
          AnyReducer reducer = reducer_on(me.backend());
          run_step(reducer, 0, queue);
          reducer.synchronize();
          ready.arrive_and_wait();
          if (me.rank == 1) sim::break_link(1, hangs);
          const auto train = [&] {
            for (int step = 1;; ++step) {
              run_step(reducer, step, queue);
              if (me.rank == 1) {
                reducer.synchronize();
                FAIL_CHECK("a broken step was reported as good");
              }
            }
          };
          if (me.rank == 1) {
            check_throws<BackendError>("remote error", train);
            check_throws<BackendError>("step 1", [&] { (void)reducer.gradient(0); });
          } else {
            check_throws<PeerError>("remote error", train);
          }
          finish(queue);
        }
        AnyReducer reducer = reducer_on(me.backend());
        run_step(reducer, 5, queue);
        check_means(reducer, 5, queue);
      });
    });
  }
}

TEST_CASE("a collective that ends in an error is not taken for one that succeeded") {
  on_each_schedule([] {
    backend::Nccl nccl(backend::Threads{});
    Watch watch;
    nccl.open(watch);
    const Tensor data(Values{1}, DType::f32);
    sim::break_link(0, /*hangs=*/false);
    check_throws<BackendError>("remote error", [&] {
      nccl.all_reduce({&data.view, 1}, 1, watch);
      nccl.drain(watch);
    });
  });
}

TEST_CASE("destroying a reducer with buckets in flight frees nothing early, and tells the peers") {
  on_each_schedule([] {
    std::latch gone(1);
    std::barrier ready(2);
    on_ranks(2, [&](const Rank& me) {
      const Queue queue;
      std::optional reducer = reducer_on(me.backend());
      run_step(*reducer, 0, queue);
      reducer->synchronize();
      ready.arrive_and_wait();
      if (me.rank == 0) {
        reducer->clear(queue);
        for (ParamId id = layers; id-- > 1;) hand_over(*reducer, id, 1, queue);
        CHECK(reducer->launched(2));
        reducer.reset();
        return gone.count_down();
      }
      gone.wait();
      check_throws<PeerError>("destroyed in mid-step", [&] { run_step(*reducer, 1, queue); });
      finish(queue);
    });
  });
}

TEST_CASE("running out of GPU memory on one rank is a refusal on all") {
  once([] {
    on_ranks(2, [](const Rank& me) {
      const auto allocator = [&](std::size_t bytes) {
        if (me.rank == 1 && bytes == std::size_t{4} << 20U) throw std::bad_alloc();
        return Tensor(bytes, DType::u8).memory;
      };
      check_throws<ResourceError>("on rank 1: the allocator failed for 4194304 bytes", [&] {
        const AnyReducer reducer({{"w", {1 << 20}, DType::f32, Memory::cuda}},
                                 me.backend({.allocator = allocator}));
      });
      check_throws<ResourceError>("ncclMemAlloc", [&] {
        const AnyReducer reducer({{"w", {1 << 30}, DType::f32, Memory::cuda}},
                                 me.backend({.register_buffers = true}));
      });
    });
  });
}

TEST_CASE("a rank that replays while another runs an ordinary step is a mismatch") {
  once([] {
    on_ranks(2, [](const Rank& me) {
      const Queue queue;
      const Tensor source(Values(width, 1), DType::f32);
      AnyReducer reducer = reducer_on(me.backend());
      const auto step = [&] {
        reducer.add(0, source.view, queue);
        reducer.finish(queue);
      };
      step();
      StepGraph graph(reducer, queue, step);
      check_throws<MismatchError>("replay and destroy a StepGraph",
                                  [&] { me.rank == 0 ? (void)graph.replay(queue) : step(); });
    });
  });
}

}  // namespace
}  // namespace gpu
