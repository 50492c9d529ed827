// What a step costs and which waits it needs, from the simulator's records.

#include <cstdlib>
#include <map>
#include <new>

#include "gradsync/adamw.cuh"
#include "gradsync/buffers.hpp"
#include "gradsync/step_graph.cuh"
#include "support/gpu_model.hpp"

namespace {
thread_local std::size_t heap_allocations = 0;
}

[[gnu::noinline]] void* operator new(std::size_t bytes) {
  heap_allocations += sim::Inside::depth == 0 ? 1 : 0;
  if (void* data = std::malloc(bytes)) return data;
  throw std::bad_alloc();
}
[[gnu::noinline]] void* operator new(std::size_t bytes, const std::nothrow_t& /*tag*/) noexcept {
  return std::malloc(bytes);
}
[[gnu::noinline]] void operator delete(void* data) noexcept { std::free(data); }
[[gnu::noinline]] void operator delete(void* data, std::size_t /*bytes*/) noexcept {
  std::free(data);
}

namespace gpu {
namespace {

struct Cost {
  sim::Counts device;
  std::size_t heap = 0;
};

// The cost of `steps` steps of owned hand-overs, after three to warm up.
Cost cost_of(ReducerBase& reducer, int steps, const std::function<void(Stream)>& after_each = {}) {
  const Queue queue;
  const Tensor source(Values(width, reducer.rank()), DType::f32);
  Cost before;
  for (int step = -3; step < steps; ++step) {
    if (step == 0) before = {sim::counts(reducer.rank()), heap_allocations};
    reducer.clear(queue);
    for (ParamId id = layers; id-- > 0;) reducer.add(id, source.view, queue, source.memory);
    reducer.finish(queue);
    if (after_each) after_each(queue);
  }
  const std::size_t heap = heap_allocations - before.heap;
  const sim::Counts after = sim::counts(reducer.rank());
  reducer.synchronize();
  return {{after.kernels - before.device.kernels, after.syncs - before.device.syncs,
           after.allocations - before.device.allocations,
           after.collectives - before.device.collectives},
          heap};
}

TEST_CASE("a steady step with AdamW never waits or allocates") {
  on_each_schedule([] {
    on_ranks(3, [](const Rank& me) {
      const Tensor values(Values(layers * width, 1), DType::bf16);
      std::vector<Parameter> model;
      model.reserve(layers);
      for (ParamId id = 0; id < layers; ++id) {
        model.push_back({"w" + std::to_string(id),
                         {width},
                         DType::bf16,
                         Memory::cuda,
                         values.view.slice(id * width, width).data});
      }
      AnyReducer reducer(model, me.backend(), {},
                         bucketing::Sharded{bucketing::BySize{512, 512}, bucketing::even_shards},
                         precision::MainGrad{});
      ShardedOptimizer optimizer(reducer, cuda_adamw(reducer));
      const Cost cost = cost_of(reducer, 5, [&](Stream on) { optimizer.step({0x1p-5, 1, 8}, on); });
      CHECK(cost.device.syncs == 0);
      CHECK(cost.device.allocations == 0);
      CHECK(cost.heap == 0);
      check_all(values.view, 0.75, {});
    });
  });
}

TEST_CASE(
    "a steady step never waits or allocates, and takes one launch a bucket, or three if narrow") {
  on_each_schedule([] {
    on_ranks(3, [](const Rank& me) {
      for (const bool narrow : {false, true}) {
        AnyReducer reducer =
            narrow ? reducer_on(me.backend(), {.precision = precision::Native{wire::Bf16{}}})
                   : reducer_on(me.backend());
        const std::size_t buckets = 10 * reducer.plan().size();
        const Cost cost = cost_of(reducer, 10);
        CHECK(cost.device.syncs == 0);
        CHECK(cost.device.allocations == 0);
        CHECK(cost.heap == 0);
        CHECK(cost.device.kernels == (narrow ? 3 : 1) * buckets);
        CHECK(cost.device.collectives == (narrow ? 2 : 1) * buckets);
      }
    });
  });
}

TEST_CASE("two ranks sum bf16 in one collective, to the bits that adding in fp32 gives") {
  on_each_schedule([] {
    on_ranks(2, [](const Rank& me) {
      const auto values_on = [](int rank) { return random_values(width, DType::f32, rank + 1); };
      AnyReducer reducer = reducer_on(me.backend(), {.precision = precision::Native{wire::Bf16{}}});
      const Tensor source(values_on(me.rank), DType::f32);
      reducer.add(0, source.view);
      reducer.finish();
      Values mean = rounded(values_on(0), DType::bf16);
      const Values other = rounded(values_on(1), DType::bf16);
      for (std::size_t i = 0; i < width; ++i) mean[i] = (mean[i] + other[i]) / 2;
      CHECK((values_of(reducer.gradient(0)) == rounded(mean, DType::bf16)));

      const Cost cost = cost_of(reducer, 1);
      CHECK(cost.device.kernels == 2 * reducer.plan().size());
      CHECK(cost.device.collectives == reducer.plan().size());
    });
  });
}

TEST_CASE("neither a late gradient nor freeing its side buffer waits for the device") {
  on_each_schedule([] {
    on_ranks(2, [](const Rank& me) {
      AnyReducer reducer = reducer_on(me.backend());
      const Queue queue;
      const Tensor source(Values(width, me.rank), DType::f32);
      const Tensor result(width, DType::f32);
      std::size_t syncs = 0;
      for (int step = 0; step < 24; ++step) {
        if (step == 2) syncs = sim::counts(me.rank).syncs;
        reducer.clear(queue);
        for (ParamId id = layers; id-- > 0;) reducer.add(id, source.view, queue, source.memory);
        if (step == 2) reducer.add(5, source.view, queue, source.memory);
        CHECK(reducer.finish(queue).late.size() == (step == 2 ? 1 : 0));
        if (step == 2) copy(result.view, reducer.gradient(5), queue);
      }
      CHECK(sim::counts(me.rank).syncs == syncs);
      check_all(result.view, 1, queue);
    });
  });
}

TEST_CASE("memory that the pool lacks for a late gradient is an error that changes nothing") {
  once([] {
    CudaDevice device;
    check_throws<ResourceError>("out of memory",
                                [&] { (void)device.allocate_async(std::size_t{1} << 31U, {}); });
    CHECK(cudaPeekAtLastError() == cudaSuccess);
    CHECK(device.allocate_async(64, {}) != nullptr);
    ok(cudaDeviceSynchronize());
  });
}

TEST_CASE("buffers that follow a reducer's step need no exchange between the hosts") {
  struct Counting : backend::Threads {
    void combine_bits(std::span<std::uint64_t> words, Watch& watch) {
      ++*exchanges;
      Threads::combine_bits(words, watch);
    }
    int* exchanges;
  };
  once([] {
    run_threads(3, [](backend::Threads end) {
      ok(cudaSetDevice(end.rank()));
      int exchanges = 0;
      const Tensor values(Values(width, end.rank()), DType::f32);
      BufferSync buffers({{"mean", values.view}},
                         backend::Nccl(Counting{std::move(end), &exchanges}));
      exchanges = 0;
      StepReport step;
      step.joined = {0};
      buffers.apply(step);
      CHECK(exchanges == 0);
      check_all(values.view, 1, {});
      buffers.apply();
      CHECK(exchanges == 1);
    });
  });
}

TEST_CASE("the norm and clipping stay on the device until the host asks") {
  once([] {
    on_ranks(2, [](const Rank& me) {
      AnyReducer reducer = reducer_on(me.backend());
      reducer.set_loss_scale(8);
      const Cost silent = cost_of(reducer, 4, [&](Stream stream) {
        (void)reducer.squared_norm(stream);
        reducer.clip(0.1, stream);
      });
      CHECK(silent.device.syncs + silent.device.allocations + silent.heap == 0);
    });
  });
}

TEST_CASE("no kernel of the norm is first loaded behind a collective") {
  once([] {
    CudaDevice device;
    const Tensor data(std::size_t{40} * 2048, DType::f64);
    const Tensor norm(1, DType::f64);
    const std::size_t syncs = sim::counts(0).syncs;
    for (const View view : {data.view, data.view.slice(0, 1)}) {
      device.measure({&view, 1}, 1, static_cast<double*>(norm.view.data), {});
    }
    CHECK(sim::counts(0).syncs == syncs);
  });
}

TEST_CASE("a replay keeps the high priority of gradsync's stream") {
  once([] {
    const Queue queue;
    const Tensor source(Values(width, 1), DType::f32);
    AnyReducer reducer = reducer_on(backend::Nccl(backend::Threads{}));
    const auto step = [&] {
      reducer.add(0, source.view, queue);
      reducer.finish(queue);
    };
    step();
    StepGraph graph(reducer, queue, step);
    const std::size_t before = sim::counts(0).urgent;
    graph.replay(queue);
    CHECK(sim::counts(0).urgent - before >= reducer.plan().size());
  });
}

TEST_CASE("with no host channel, the host waits for the device once a step") {
  once([] {
    run_threads(2, [](backend::Threads end) {
      ok(cudaSetDevice(end.rank()));
      const auto share = [&](ncclUniqueId& id, Watch& watch) {
        end.broadcast(View(&id, sizeof(id), DType::u8), 0, watch);
      };
      AnyReducer reducer = reducer_on(backend::Nccl(NcclBootstrap{end.rank(), 2, share}));
      const Cost cost = cost_of(reducer, 4);
      CHECK(cost.device.syncs == 4);
      CHECK(cost.device.allocations + cost.heap == 0);
    });
  });
}

TEST_CASE("many steps can be queued while the device runs nothing") {
  once([] {
    on_ranks(2, [](const Rank& me) {
      const Queue queue;
      AnyReducer reducer = reducer_on(me.backend());
      const Tensor first(width, DType::f32);
      sim::pause(me.rank, true);
      for (int step = 0; step < 50; ++step) {  // more than the rings of events hold
        run_step(reducer, step, queue);
        if (step == 0) copy(first.view, reducer.gradient(4), queue);
      }
      sim::pause(me.rank, false);
      check_means(reducer, 49, queue);
      check_all(first.view, mean_value(2, 4, 0), queue);
    });
  });
}

TEST_CASE("a step's parts are NVTX ranges") {
  once([] {
    const Queue queue;
    AnyReducer reducer = reducer_on(backend::Nccl(backend::Threads{}));
    run_step(reducer, 0, queue);
    CHECK((sim::ranges() ==
           std::vector<std::string>{"bucket", "bucket", "bucket", "the step record", "finalise"}));
  });
}

// Each role has a stream of its own, so that a pair of roles names a kind of wait.
using Kind = std::pair<std::string, std::string>;

std::vector<std::string> faults_without(const std::function<bool(const Kind&)>& dropped,
                                        sim::Config config) {
  std::map<cudaStream_t, std::string> roles;
  config.drop_wait = [&](cudaStream_t first, cudaStream_t then) {
    return roles.contains(first) && roles.contains(then) && dropped({roles[first], roles[then]});
  };
  return sim::run(config, [&] {
    std::map<std::string, Queue> on;
    for (const char* role :
         {"comm", "owned", "unowned", "again", "slot", "late", "reader", "clearer"}) {
      roles[on[role].handle.get()] = role;
    }
    const Tensor source(Values(width, 1), DType::f32);
    const Tensor sink(width, DType::f32);
    AnyReducer reducer = reducer_on(backend::Nccl(backend::Threads{}, {.stream = on["comm"]}),
                                    {.options = {.launch = Launch::manual}, .per_bucket = layers});
    const View place = reducer.place(3, on["clearer"]);
    for (int step = 0; step < 2; ++step) {
      reducer.add(1, source.view, on["unowned"]);
      reducer.add(4, source.view, on["unowned"]);
      reducer.add(1, source.view, on["again"]);
      reducer.add(4, source.view, on["unowned"]);
      reducer.add(5, source.view, on["unowned"]);
      Slot slot = reducer.slot(2, on["slot"]);
      fill(slot.view(), 1, on["slot"]);
      slot.commit();
      hand_over(reducer, 0, step, on["owned"]);
      fill(place, 1, on["clearer"]);
      reducer.declare_final(3, on["clearer"]);
      reducer.launch(1);
      reducer.add(5, source.view, on["late"]);
      reducer.finish(on["reader"]);
      for (ParamId id = 0; id < layers; ++id) copy(sink.view, reducer.gradient(id), on["reader"]);
      reducer.clear(on["clearer"]);
    }
  });
}

TEST_CASE("dropping any kind of event wait is caught, on every schedule") {
  const std::vector<Kind> kinds{
      {"clearer", "unowned"}, {"clearer", "slot"},  // a step's writes follow the last one's reads
      {"unowned", "again"},                         // two contributions to one parameter
      {"owned", "comm"},      {"unowned", "comm"},  // a bucket follows each way in
      {"again", "comm"},      {"slot", "comm"},
      {"clearer", "comm"},    {"late", "comm"},  // the repair follows a late part
      {"comm", "reader"},                        // the optimizer follows the step
      {"reader", "clearer"}};                    // zeroing follows the optimizer
  const auto keep = [](const Kind& /*kind*/) { return false; };
  for (const auto schedule : {sim::Schedule::lazy, sim::Schedule::eager, sim::Schedule::random}) {
    CHECK(faults_without(keep, {schedule}).empty());
    for (const Kind& kind : kinds) {
      const auto faults =
          faults_without([&](const Kind& other) { return other == kind; }, {schedule});
      CHECK_MESSAGE((!faults.empty() && faults[0].starts_with("race")), kind.first, " -> ",
                    kind.second);
    }
    // An owner is released by polling an event, not by waiting for it.
    CHECK_FALSE(faults_without(keep, {.schedule = schedule, .drop_queries = true}).empty());
  }
}

TEST_CASE("automatic launches among other collectives are the hazard that manual launch removes") {
  const auto faults = sim::run({}, [] {
    on_ranks(2, [](const Rank& me) {
      const Queue queue;
      AnyReducer reducer = reducer_on(me.backend(), {.per_bucket = layers});
      backend::Nccl own = me.backend();
      Watch watch;
      own.open(watch);
      const Tensor statistic(Values{1}, DType::f32);
      for (ParamId id = 0; me.rank == 0 && id < layers; ++id) reducer.expect(id, 1);
      backward(reducer, 0, queue);
      own.all_reduce({&statistic.view, 1}, 1, watch);
      reducer.finish(queue);
    });
  });
  REQUIRE_FALSE(faults.empty());
  CHECK(faults[0] == "ranks launch on two communicators in different orders");
}

}  // namespace
}  // namespace gpu
