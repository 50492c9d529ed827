#include "trainer.hpp"

#include <cstddef>
#include <cstdint>
#include <exception>
#include <optional>
#include <random>
#include <span>
#include <utility>
#include <vector>

#include "adam.hpp"
#include "device_array.hpp"
#include "gradsync/gradsync.hpp"
#include "model.hpp"
#include "progress.hpp"

namespace train {
namespace {

namespace gs = gradsync;

// The flags choose the policies, so they are the type-erased ones.
using Reducer =
    gs::Reducer<gs::bucketing::Any, gs::precision::Any, gs::unused::KeepAbsent, gs::backend::Any>;

gs::bucketing::Any bucketing_for(const Settings& settings) {
  // The whole model is smaller than one bucket of the default size.
  const gs::bucketing::BySize small{.cap_bytes = 48 << 10, .first_bytes = 32 << 10};
  if (settings.sharded) return gs::bucketing::Sharded{small};
  return small;
}

// For fp32 parameters, `MainGrad` and `Native` are the same.
gs::precision::Any precision_for(const Settings& settings) {
  switch (settings.wire) {
    case Wire::bf16: return gs::precision::MainGrad<gs::wire::Bf16>{};
    case Wire::int8: return gs::precision::MainGrad<gs::wire::Int8>{};
    case Wire::fp32: break;
  }
  return gs::precision::MainGrad<>{};
}

std::vector<DeviceArray> arrays_like(Model& model, gs::Device& device, const Settings& settings) {
  std::vector<DeviceArray> arrays;
  for (Matrix& matrix : model.parameters()) {
    arrays.emplace_back(device, matrix.values.size(),
                        settings.main_grad ? gs::DType::bf16 : gs::DType::f32);
    arrays.back().write(matrix.values);
  }
  return arrays;
}

/// One rank's model, optimizer and reducer.
class Replica {
 public:
  Replica(const Settings& settings, gs::backend::Any backend, std::shared_ptr<gs::Trace> trace,
          const MakeAdamW& adamw)
      : trace_(std::move(trace)),
        device_(backend.device()),
        weights_(arrays_like(model_, device_, settings)),
        gradients_(arrays_like(model_, device_, settings)),
        reducer_(describe_parameters(), std::move(backend),
                 {.reduction = gs::Reduction::weighted_mean, .trace = trace_},
                 bucketing_for(settings), precision_for(settings)) {
    if (settings.sharded) {
      sharded_.emplace(reducer_, adamw(reducer_, {Adam::beta1, Adam::beta2, Adam::epsilon}, {}));
    } else {
      for (const Matrix& matrix : model_.parameters()) optimizers_.emplace_back(matrix.values);
    }
    read_weights();
  }

  Model& model() { return model_; }
  gs::ReducerBase& reducer() { return reducer_; }

  const gs::StepReport& step(std::span<const Example> batch, float rate) {
    // The ranks' batches may differ in length, so each counts by its number of examples.
    reducer_.set_weight(static_cast<double>(batch.size()));
    traced("forward", [&] { model_.forward(batch); });
    traced("backward", [&] {
      model_.backward([&](gs::ParamId id, std::span<const float> gradient) {
        gradients_[id].write(gradient);
        reducer_.add(id, gradients_[id].view());
      });
    });
    const gs::StepReport& report = reducer_.finish();
    traced("optimizer", [&] {
      sharded_ ? sharded_->step({.learning_rate = rate}) : update_all(rate);
      read_weights();
    });
    reducer_.clear();
    ++steps_done_;
    return report;
  }

 private:
  std::vector<gs::Parameter> describe_parameters() {
    std::vector<gs::Parameter> parameters;
    for (const Matrix& matrix : model_.parameters()) {
      parameters.push_back(gs::parameter(
          matrix.name, weights_[parameters.size()].view(),
          {static_cast<std::int64_t>(matrix.rows), static_cast<std::int64_t>(matrix.columns)}));
    }
    return parameters;
  }

  void update_all(float rate) {
    for (gs::ParamId id = 0; id < weights_.size(); ++id) {
      // No gradient is not a zero gradient: momentum must not move an expert that nobody used.
      if (!reducer_.has_gradient(id)) continue;
      mean_.resize(weights_[id].view().count);
      device_.read(mean_.data(), reducer_.gradient(id), {});
      optimizers_[id].step(mean_, rate);
      weights_[id].write(optimizers_[id].weights());
    }
  }

  void read_weights() {
    for (gs::ParamId id = 0; id < weights_.size(); ++id) {
      weights_[id].read(model_.parameters()[id].values);
    }
  }

  template <class Work>
  void traced(const char* name, Work work) {
    const gs::Trace::Time begin = gs::Trace::now();
    work();
    if (trace_) trace_->span(name, reducer_.rank(), steps_done_, begin);
  }

  std::shared_ptr<gs::Trace> trace_;
  gs::Device& device_;
  Model model_;
  std::vector<DeviceArray> weights_;
  std::vector<DeviceArray> gradients_;
  Reducer reducer_;
  std::optional<gs::ShardedOptimizer> sharded_;
  std::vector<Adam> optimizers_;
  std::vector<float> mean_;
  std::uint64_t steps_done_ = 0;
};

// Every rank draws the whole global batch and keeps its share, so that the number of ranks does not
// change what is learnt.
std::vector<Example> draw_batch(std::string_view text, int global_batch, std::mt19937_64& random,
                                const gs::ReducerBase& reducer) {
  std::vector<Example> batch;
  for (int i = 0; i < global_batch; ++i) {
    const std::size_t position = random() % text.size();
    if (i % reducer.size() == reducer.rank()) batch.push_back(example_at(text, position));
  }
  return batch;
}

}  // namespace

void train_rank(const Settings& settings, std::string_view text, gs::backend::Any backend,
                const std::shared_ptr<gs::Trace>& trace, const MakeAdamW& adamw) {
  Replica replica(settings, std::move(backend), trace, adamw);
  gs::ReducerBase& reducer = replica.reducer();
  std::optional<Progress> progress;
  if (reducer.rank() == 0) progress.emplace(settings, text, replica.model(), reducer.size());

  std::mt19937_64 random(3);
  for (int step = 0; step < settings.steps; ++step) {
    const std::vector<Example> batch = draw_batch(text, settings.batch, random, reducer);
    const gs::StepReport& report = replica.step(batch, learning_rate(step, settings.steps));
    if (progress) progress->after_step(report);
  }

  std::exception_ptr drift;
  try {
    reducer.check_replicas();
  } catch (const gs::DriftError&) {
    drift = std::current_exception();
  }
  if (progress) progress->conclude(reducer.explain(), !drift);
  if (drift) std::rethrow_exception(drift);
}

}  // namespace train
