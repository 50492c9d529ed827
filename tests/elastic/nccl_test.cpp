// NCCL on the simulated runtime, with the weights and the moments in device memory.

#include "elastic/checks.hpp"
#include "support/gpu.hpp"

namespace elastic_test {
namespace {

class GpuTrainer {
 public:
  GpuTrainer(int rank, Script script) : script_(std::move(script)), life_{rank} {
    upload(first_state(rank, script_.is_newcomer));
  }

  History run(ElasticGroup group) {
    group.rank = life_.rank;
    gpu::finish(queue_);
    try {
      Elastic job = make(std::move(group));
      while (step(job)) {
      }
    } catch (...) {
      life_.error = std::current_exception();
    }
    life_.last_state = download(state_.view);
    return life_;
  }

 private:
  Elastic make(ElasticGroup group) {
    std::vector<Parameter> parameters;
    parameters.reserve(tensors);
    for (ParamId id = 0; id < tensors; ++id) {
      parameters.push_back({cat("w", id),
                            {side, side},
                            DType::f32,
                            Memory::cuda,
                            state_.view.slice(id * elements, elements).data});
    }
    return script_.build(
        std::move(parameters), std::move(group),
        {.state = {{"moments", state_.view.slice(moments_at, (trained * elements) + 1)}},
         .on_change = [this](const MembershipChange& one) { life_.changes.push_back(one); },
         .device_backend = [](backend::Any host) { return backend::Nccl(std::move(host)); }},
        Ending::options(script_.deadline));
  }

  bool step(Elastic& job) {
    const std::uint64_t number = job.begin_step(queue_);
    ReducerBase& reducer = job.reducer();
    if (script_.before_step) script_.before_step(job, number);
    Ending::vote(job, number, life_, script_.settled);
    reducer.skip(trained);
    contribute(reducer, number, 1);
    if (script_.mid_step) script_.mid_step(job, number);
    contribute(reducer, number, 0);

    const bool counted = job.finish(queue_);
    std::vector<float> state = download(state_.view);
    if (counted) {
      for (ParamId id = 0; id < trained; ++id)
        apply_gradient(state, id, download(reducer.gradient(id)));
      ++state[updates_at];
      upload(state);  // it is only queued when the next step admits a rank
    }
    life_.steps.push_back({number, counted, job.ranks(), state});
    reducer.clear(queue_);
    return !counted || !Ending::has_come(job);
  }

  void contribute(ReducerBase& reducer, std::uint64_t step, ParamId id) {
    gpu::Values values(elements);
    for (std::size_t i = 0; i < elements; ++i) values[i] = local_gradient(life_.rank, step, id, i);
    gpu::Temporary gradient(elements, DType::f32, 0, queue_);
    gpu::upload(gradient.view, gpu::encode(values, DType::f32), queue_);
    reducer.add(id, gradient.view, queue_, std::move(gradient.owner));
  }

  void upload(const std::vector<float>& state) const {
    gpu::upload(state_.view, gpu::encode({state.begin(), state.end()}, DType::f32), queue_);
  }

  [[nodiscard]] std::vector<float> download(ConstView view) const {
    const gpu::Values values = gpu::values_of(view, queue_);
    return {values.begin(), values.end()};
  }

  Script script_;
  History life_;
  gpu::Queue queue_;
  gpu::Tensor state_{updates_at + 1, DType::f32};
};

std::future<History> start_on_gpu(const ElasticGroup& group, int rank, const Script& script) {
  return std::async(std::launch::async, [=] {
    gpu::ok(cudaSetDevice(rank));
    return GpuTrainer(rank, script).run(group);
  });
}

TEST_SUITE("simulated") {
  TEST_CASE("on simulated GPUs a rank dies and comes back, and gets state in device memory") {
    for (const int victim : {0, 2}) {
      gpu::on_each_schedule([&] {
        const ElasticGroup group = elastic_threads(3);
        Script script{.settled = reaches({0, 1, 2}, 3)};
        std::vector<std::future<History>> running;
        for (int rank = 0; rank < 3; ++rank) {
          script.mid_step = rank == victim ? dies_at(2) : Hook();
          running.push_back(start_on_gpu(group, rank, script));
        }
        running[std::size_t(victim)].wait();
        script.mid_step = {};
        script.is_newcomer = true;
        running.push_back(start_on_gpu(group, victim, script));
        std::vector<History> lives;
        lives.reserve(running.size());
        for (auto& one : running) lives.push_back(one.get());
        check_return(lives, victim);
        for (int device = 0; device < 3; ++device) CHECK(sim::counts(device).communicators == 0);
      });
    }
  }

  TEST_CASE("a simulated collective that fails on the device costs one step and no rank") {
    for (const bool hangs : {false, true}) {
      gpu::on_each_schedule([&] {
        const ElasticGroup group = elastic_threads(2);
        Script script{.settled = reaches({0, 1}, 2)};
        auto first = start_on_gpu(group, 0, script);
        script.before_step = [&](Elastic& /*job*/, std::uint64_t step) {
          if (step == 2) sim::break_link(1, hangs);
        };
        auto second = start_on_gpu(group, 1, script);
        const std::vector<History> lives{first.get(), second.get()};
        CHECK(fault_in(lives) == "");
        for (const History& life : lives) check_survived(life, 1);
      });
    }
  }
}

}  // namespace
}  // namespace elastic_test
