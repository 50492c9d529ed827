#include "gradsync/step_graph.cuh"

#include "support/gpu_model.hpp"

namespace gpu {
namespace {

// Gradients at fixed addresses, as a graph needs.
struct FixedModel {
  explicit FixedModel(backend::Any backend, Setup setup = {})
      : reducer(reducer_on(std::move(backend), std::move(setup))) {}

  void produce(int step) {
    for (ParamId id = 0; id < layers; ++id)
      fill(gradient(id), local_value(reducer.rank(), id, step), queue);
  }
  [[nodiscard]] View gradient(ParamId id) const { return sources.view.slice(id * width, width); }

  void step(ParamId first = 0) {
    reducer.clear(queue);
    for (ParamId id = layers; id-- > first;) {
      reducer.add(id, gradient(id), id == 2 ? side : queue, id % 2 == 0 ? sources.memory : nullptr);
    }
    reducer.finish(queue);
  }

  void warm_up() {
    produce(0);
    finish(queue);
    for (int i = 0; i < 2; ++i) step();
  }

  Queue queue;
  Queue side;
  Tensor sources{layers * width, DType::f32};
  AnyReducer reducer;
};

TEST_CASE("a captured step is replayed on new gradients, between ordinary steps" *
          doctest::test_suite("ranks")) {
  on_each_schedule([] {
    on_ranks(2, [](const Rank& me) {
      FixedModel model(me.backend(), {.options = {.metrics = {{"step", Combine::sum}}}});
      ReducerBase& reducer = model.reducer;
      model.warm_up();
      StepGraph graph(reducer, model.queue, [&] { model.step(); });
      CHECK_FALSE(reducer.has_gradient(0));
      CHECK(model.sources.memory.use_count() == 4);
      for (int step = 1; step < 5; ++step) {
        model.produce(step);
        reducer.set_metric(0, step);
        if (step == 3) {
          model.step();
        } else {
          CHECK(graph.replay(model.queue).step == 2U + step);
        }
        CHECK(reducer.report().metrics[0] == step * me.size);
        double squared = 0;
        for (ParamId id = 0; id < layers; ++id)
          squared += width * std::pow(mean_value(me.size, id, step), 2);
        CHECK(reducer.norm(model.queue).value == doctest::Approx(std::sqrt(squared)));
        check_means(reducer, step, model.queue);
        if (step == 1) reducer.clear(model.queue);
      }
      reducer.set_loss_scale(2);
      check_throws<UsageError>("loss scale", [&] { graph.replay(model.queue); });
    });
  });
}

TEST_CASE("a replay reports the captured step, and not an ordinary one in between") {
  once([] {
    FixedModel model(backend::Nccl(backend::Threads{}));
    model.warm_up();
    StepGraph graph(model.reducer, model.queue, [&] { model.step(); });
    const StepReport captured = model.reducer.report();
    check_throws<UsageError>("got no gradient", [&] { model.step(1); });
    CHECK(model.reducer.report().outcome == Outcome::rejected);
    const StepReport& replayed = graph.replay(model.queue);
    CHECK(replayed.outcome == Outcome::reduced);
    CHECK(replayed.step == captured.step + 2);
    CHECK(replayed.total_weight == 1);
    CHECK(replayed.buckets.back().overlapped == captured.buckets.back().overlapped);
  });
}

TEST_CASE("replays clip and feed errors back exactly as ordinary steps do" *
          doctest::test_suite("ranks")) {
  once([] {
    on_ranks(2, [](const Rank& me) {
      const auto results = [&](bool captured) {
        FixedModel model(me.backend(), {.precision = precision::Native{wire::Int8{}}});
        const auto step = [&] {
          model.step();
          model.reducer.clip(1, model.queue);
        };
        model.warm_up();
        (void)model.reducer.residual(0, model.queue);
        std::optional<StepGraph> graph;
        if (captured) graph.emplace(model.reducer, model.queue, step);
        std::vector<Bytes> all;
        for (int i = 0; i < 3; ++i) {
          const Values values = random_values(layers * width, DType::f32, (10UL * i) + me.rank);
          upload(model.sources.view, encode(values, DType::f32), model.queue);
          captured ? (void)graph->replay(model.queue) : step();
          all.push_back(bytes_of(model.reducer.gradient(3), model.queue));
        }
        all.push_back(bytes_of(model.reducer.residual(3, model.queue), model.queue));
        return all;
      };
      const auto ordinary = results(false);
      CHECK((results(true) == ordinary));
    });
  });
}

TEST_CASE("each replay can be clipped outside the graph" * doctest::test_suite("ranks")) {
  once([] {
    on_ranks(2, [](const Rank& me) {
      FixedModel model(me.backend());
      model.warm_up();
      StepGraph graph(model.reducer, model.queue, [&] { model.step(); });
      for (int i = 0; i < 2; ++i) {
        graph.replay(model.queue);
        CHECK_NOTHROW(model.reducer.clip(1, model.queue));
      }
    });
  });
}

TEST_CASE("a departure during capture is an error on every rank, and training goes on" *
          doctest::test_suite("ranks")) {
  once([] {
    on_ranks(2, [](const Rank& me) {
      FixedModel model(me.backend());
      ReducerBase& reducer = model.reducer;
      const bool last = me.rank == me.size - 1;
      const auto refused = [&](const std::string& words, const std::function<void()>& step) {
        check_throws<UsageError>(words, [&] { const StepGraph graph(reducer, model.queue, step); });
        model.warm_up();
        check_means(reducer, 0, model.queue);
      };
      refused("Run a few steps first", [&] { model.step(); });
      refused("'w0' got no gradient", [&] { model.step(1); });
      refused("'w5' got a gradient after its bucket left", [&] {
        for (ParamId id = layers; last && id-- > 0;)
          reducer.add(id, model.gradient(id), model.queue);
        if (last) reducer.add(5, model.gradient(5), model.queue);
        model.step();
      });
      refused("must finish one step", [&] { last ? void() : model.step(); });
      refused("cannot wait for the GPU", [&] {
        model.step();
        if (last) reducer.norm(model.queue);
      });
      for (const Stream stream : {Stream(), Stream(cudaStreamLegacy)}) {
        refused("cannot use the default stream",
                [&] { reducer.add(0, model.gradient(0), stream); });
        check_throws<UsageError>("default stream",
                                 [&] { const StepGraph graph(reducer, stream, [] {}); });
      }

      StepGraph graph(reducer, model.queue, [&] { model.step(); });
      model.produce(7);
      graph.replay(model.queue);
      check_means(reducer, 7, model.queue);
    });
  });
}

TEST_CASE("a step cannot be captured behind the reducer's back, or on the host") {
  once([] {
    // What meets the capture first: a bucket, the exchange of weights over NCCL, or a wait.
    for (const int first : {0, 1, 2}) {
      const Reduction reduction = first == 1 ? Reduction::weighted_mean : Reduction::mean;
      FixedModel model(backend::Nccl(NcclBootstrap{}), {.options = {.reduction = reduction}});
      model.warm_up();
      (void)model.reducer.norm(model.queue);
      ok(cudaStreamBeginCapture(model.queue.handle.get(), cudaStreamCaptureModeRelaxed));
      check_throws<UsageError>(
          "StepGraph", [&] { first == 2 ? (void)model.reducer.norm(model.queue) : model.step(); });
      cudaGraph_t graph = nullptr;
      if (cudaStreamEndCapture(model.queue.handle.get(), &graph) == cudaSuccess)
        cudaGraphDestroy(graph);
      (void)cudaGetLastError();
    }

    const Queue queue;
    AnyReducer host({{"w", {1}}}, backend::Threads{});
    check_throws<UsageError>("on a GPU", [&] { const StepGraph none(host, queue, [] {}); });
  });
}

}  // namespace
}  // namespace gpu
