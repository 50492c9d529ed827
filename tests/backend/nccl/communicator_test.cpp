// How the backend holds its communicator: threads, blocking calls, splits and the config.

#include <latch>

#include "sim/nccl_faults.hpp"
#include "support/gpu_model.hpp"

namespace gpu {
namespace {

const WaitOptions short_wait{.deadline = Seconds(0.3), .log = [](std::string_view) {}};
const std::array<sim::NcclLibrary, 4> nccl_libraries{
    {{}, {.comm_blocking = 1}, {.comm_blocking = 0}, {.version = NCCL_VERSION(2, 21, 5)}}};

// A communicator that the application owns.
class CallersCommunicator {
 public:
  CallersCommunicator(backend::Threads& end, int blocking, int split_share) {
    ok(cudaSetDevice(end.rank()));
    Watch watch;
    ncclUniqueId id{};
    ncclGetUniqueId(&id);
    end.broadcast(View(&id, sizeof(id), DType::u8), 0, watch);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = blocking;
    config.splitShare = split_share;
    settle(ncclCommInitRankConfig(&handle, end.size(), id, end.rank(), &config));
  }
  CallersCommunicator(const CallersCommunicator&) = delete;
  ~CallersCommunicator() { ncclCommDestroy(handle); }

  void queue_sum(const Tensor& data) const {
    settle(ncclAllReduce(data.view.data, data.view.data, 1, ncclFloat32, ncclSum, handle, nullptr));
  }

  [[nodiscard]] double sum_of_ones() const {
    const Tensor one(Values{1}, DType::f32);
    queue_sum(one);
    return values_of(one.view)[0];
  }

  void settle(ncclResult_t state) const {
    while (state == ncclInProgress) ncclCommGetAsyncError(handle, &state);
    CHECK(state == ncclSuccess);
  }

  ncclComm_t handle = nullptr;
};

TEST_CASE("NCCL starts no thread in a step, unless it is too old or is told not to block") {
  for (const sim::NcclLibrary& library : nccl_libraries) {
    simulate({sim::Schedule::random, 3, /*in_progress=*/true}, [&] {
      sim::load_nccl(library);
      on_ranks(2, [&](const Rank& me) {
        const Queue queue;
        AnyReducer reducer = reducer_on(me.backend({.register_buffers = true}));
        for (int step = 0; step < 3; ++step) run_step(reducer, step, queue);
        check_means(reducer, 2, queue);
        const sim::Counts counts = sim::counts(me.rank);
        const bool blocks = library.comm_blocking != 0 && library.version == NCCL_VERSION_CODE;
        CHECK(counts.collectives >= 9);
        CHECK(counts.threads == (blocks ? 0 : counts.collectives));
      });
    });
  }
}

TEST_CASE("a group that another library has open does not hold back our collectives") {
  once([] {
    run_threads(2, [](backend::Threads end) {
      const CallersCommunicator theirs(end, 1, 0);
      backend::Nccl nccl(end.duplicate());
      Watch watch;
      nccl.open(watch);
      const Tensor ours(Values{2}, DType::f32);
      const Tensor other(Values{1}, DType::f32);
      ncclGroupStart();
      theirs.queue_sum(other);
      nccl.all_reduce({&ours.view, 1}, 1, watch);
      CHECK(values_of(ours.view, nccl.stream())[0] == 4);
      CHECK(values_of(other.view)[0] == 1);
      ncclGroupEnd();
      CHECK(values_of(other.view)[0] == 2);
    });
  });
}

TEST_CASE("launches on two communicators keep the order of the calls") {
  once([] {
    run_threads(2, [](backend::Threads end) {
      const CallersCommunicator theirs(end, 1, 0);
      backend::Nccl nccl(end.duplicate());
      Watch watch;
      nccl.open(watch);
      const Tensor ours(Values{1}, DType::f32);
      const Tensor other(Values{3}, DType::f32);
      for (int round = 0; round < 20; ++round) {
        const std::size_t before = sim::counts(end.rank()).collectives;
        nccl.all_reduce({&ours.view, 1}, 1, watch);
        CHECK(sim::counts(end.rank()).collectives == before + 1);
        theirs.queue_sum(other);
      }
      CHECK(values_of(ours.view, nccl.stream())[0] == 0x1p20);
      CHECK(values_of(other.view)[0] == 0x3p20);
    });
  });
}

TEST_CASE(
    "a call that waits in NCCL ends at the deadline, and is out before its communicator goes") {
  for (const sim::NcclLibrary& library : nccl_libraries) {
    once([&] {
      sim::load_nccl(library);
      backend::Nccl nccl(backend::Threads{});
      Watch patient;
      nccl.open(patient);
      const Tensor data(Values{1}, DType::f32);
      sim::block_next_group(0);
      Watch watch(short_wait);
      check_throws<TimeoutError>("deadline", [&] { nccl.broadcast(data.view, 0, watch); });
      check_throws<AbortedError>("not open", [&] { nccl.broadcast(data.view, 0, patient); });

      backend::Nccl alone(NcclBootstrap{0, 2, [](ncclUniqueId& /*id*/, Watch& /*watch*/) {}});
      watch.restart();
      check_throws<TimeoutError>("deadline", [&] { alone.open(watch); });
    });
  }
}

TEST_CASE("the monitor sees a failed collective while a later call blocks, and ends that call") {
  once([] {
    backend::Nccl nccl(backend::Threads{});
    Watch watch({.deadline = Seconds(60)});
    nccl.open(watch);
    const Tensor data(Values{1}, DType::f32);
    sim::pause(0, true);
    sim::break_link(0, /*hangs=*/true);
    nccl.broadcast(data.view, 0, watch);
    const std::size_t groups = sim::counts(0).collectives;
    sim::block_next_group(0);
    const std::jthread device([&] {
      while (sim::counts(0).collectives == groups) std::this_thread::yield();
      sim::pause(0, false);
      finish(nccl.stream());
    });
    check_throws<BackendError>("remote error", [&] { nccl.broadcast(data.view, 0, watch); });
  });
}

TEST_CASE("our abort leaves the caller's communicator usable, also with splitShare") {
  for (const int blocking : {1, 0}) {
    once([&] {
      run_threads(2, [&](backend::Threads end) {
        const CallersCommunicator theirs(end, blocking, 1);
        {
          backend::Nccl nccl(theirs.handle);
          Watch watch;
          nccl.open(watch);
          CHECK(sim::counts(end.rank()).communicators == 2);
          nccl.abort("a test");
        }
        CHECK(theirs.sum_of_ones() == 2);
      });
    });
  }
}

TEST_CASE("the split of a blocking communicator has a deadline, and a late one aborts nothing") {
  once([] {
    std::latch gave_up(1);
    run_threads(2, [&](backend::Threads end) {
      const CallersCommunicator theirs(end, 1, 1);
      if (end.rank() == 0) {
        Watch watch(short_wait);
        check_throws<TimeoutError>("deadline", [&] { backend::Nccl(theirs.handle).open(watch); });
        gave_up.count_down();
        while (sim::counts(0).communicators > 1) std::this_thread::yield();
      } else {
        gave_up.wait();
        ncclComm_t late = nullptr;
        theirs.settle(ncclCommSplit(theirs.handle, 0, 1, &late, nullptr));
        ncclCommDestroy(late);
      }
      CHECK(theirs.sum_of_ones() == 2);
    });
  });
}

TEST_CASE("a failure while the split carries the id warns of splitShare") {
  once([] {
    backend::Threads end;
    const CallersCommunicator theirs(end, 1, 0);
    std::string warning;
    Watch watch({.log = [&](std::string_view text) { warning = text; }});
    sim::break_link(0, /*hangs=*/true);
    check_throws<BackendError>("remote error", [&] { backend::Nccl(theirs.handle).open(watch); });
    CHECK(warning.find("splitShare") != std::string::npos);
    CHECK(theirs.sum_of_ones() == 1);
  });
}

TEST_CASE("the simulated NCCL shares an abort with a split, and reports a free under a call") {
  const auto faults = sim::run({}, [] {
    backend::Threads end;
    const CallersCommunicator sharing(end, 1, 1);
    ncclComm_t child = nullptr;
    ncclCommSplit(sharing.handle, 0, 0, &child, nullptr);
    const Tensor data(Values{1}, DType::f32);
    sim::block_next_group(0);
    std::thread blocked(
        [&] { ncclBroadcast(data.view.data, data.view.data, 1, ncclFloat32, 0, child, nullptr); });
    while (sim::counts(0).collectives == 0) std::this_thread::yield();
    ncclCommAbort(child);
    blocked.join();
    CHECK(std::isnan(sharing.sum_of_ones()));
  });
  CHECK((faults == std::vector<std::string>{"a communicator is freed while a call blocks in it"}));
}

TEST_CASE("the bytes that NCCL is said to send are those of the simulated rings") {
  once([] {
    on_ranks(3, [](const Rank& me) {
      backend::Any nccl = me.backend();
      Watch watch;
      nccl.open(watch);
      const Tensor data(Values(12, 1), DType::f32);
      const Tensor rows(36, DType::f32);
      const std::size_t at_set_up = sim::counts(me.rank).bytes_sent;
      const auto check_count = [&] {
        CHECK(nccl.total_bytes_sent() == sim::counts(me.rank).bytes_sent - at_set_up);
      };
      nccl.broadcast(data.view, 1, watch);
      CHECK(nccl.total_bytes_sent() == (me.rank == 0 ? 0 : 48));
      nccl.all_reduce({&data.view, 1}, 1, watch);
      check_count();
      using Edges = std::array<std::size_t, 4>;
      for (const Edges& bounds : {Edges{0, 4, 8, 12}, Edges{0, 1, 1, 12}}) {
        nccl.all_to_all(data.view, bounds, rows.view, watch);
        check_count();
        nccl.reduce_scatter(data.view, bounds, 1, watch);
        check_count();
        nccl.all_gather(data.view, bounds, watch);
        check_count();
      }
      nccl.drain(watch);
    });
  });
}

TEST_CASE("the config reaches our communicator, with strings of its own") {
  once([] {
    backend::Threads end;
    const CallersCommunicator theirs(end, 1, 0);
    std::string network = "Socket";
    std::string name = "gradients";
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    config.minCTAs = 2;
    config.maxCTAs = 6;
    config.cgaClusterSize = 4;
    config.trafficClass = 3;
    config.CTAPolicy = NCCL_CTA_POLICY_EFFICIENCY;
    config.netName = network.c_str();
    config.commName = name.c_str();
    std::array backends{backend::Nccl(backend::Threads{}, {.config = config}),
                        backend::Nccl(theirs.handle, {.config = config})};
    network[0] = name[0] = '?';
    for (backend::Nccl& nccl : backends) {
      Watch watch;
      nccl.open(watch);
      const ncclConfig_t got = sim::nccl_configs(0).back();
      CHECK(
          (std::array{got.blocking, got.minCTAs, got.maxCTAs, got.cgaClusterSize, got.trafficClass,
                      got.CTAPolicy} == std::array{1, 2, 6, 4, 3, NCCL_CTA_POLICY_EFFICIENCY}));
      CHECK(std::string(got.netName) == "Socket");
      CHECK(std::string(got.commName) == "gradients");
    }
    check_throws<UsageError>("NCCL_CONFIG_INITIALIZER", [] {
      backend::Nccl nccl(backend::Threads{}, {.config = ncclConfig_t{}});
    });
  });
}

}  // namespace
}  // namespace gpu
