#pragma once

#include <torch/nn/module.h>
#include <torch/nn/modules/embedding.h>

#include <algorithm>
#include <cstddef>
#include <map>
#include <memory>
#include <string>
#include <unordered_set>
#include <utility>
#include <vector>

#include "gradsync/adapters/torch/detail/autograd_reducer.hpp"

namespace gradsync {

/// The settings of a `TorchReducer`. They must be the same on every rank.
struct TorchOptions {
  /// With `Launch::manual`, buckets wait for the end of backward: choose it on a GPU if
  /// collectives other than a `TorchReducer`'s run in backward. `broadcast_parameters` also copies
  /// the buffers that are not local.
  Options reducer{.broadcast_parameters = true};
  /// Sum in fp32 outside `.grad`, which stays empty. See `TorchReducer::main_grad`.
  bool main_grad = false;
  /// By the buffer's full name. Any other buffer is broadcast.
  std::map<std::string, BufferRule> buffer_rules{};
};

/// Synchronises a module's gradients through autograd hooks: when `backward` returns, each `.grad`
/// is reduced, or is undefined if no rank has used the parameter. Buffers follow their rules at the
/// same point, except one that a live graph or anything else has come to hold, which catches up in
/// a later step.
///
/// Each rank must run the same number of backward passes, accumulating ones aside. A pass that
/// throws after it has reached a parameter abandons its step. Errors leave `backward` as gradsync's
/// own types. The hooks do nothing once the reducer is destroyed.
class TorchReducer {
 public:
  /// Collective. The module must outlive the reducer, and must not be converted or moved.
  TorchReducer(torch::nn::Module& module, backend::Any backend, const TorchOptions& options = {},
               bucketing::Any bucketing = bucketing::ByArrival{}, wire::Any wire = {})
      : members_(members_of(module)) {
    using namespace detail::autograd;
    const auto buffers = std::make_shared<Buffers>(module, options);
    Settings settings{.options = options.reducer,
                      .mode = options.main_grad ? GradientMode::main_grad : GradientMode::view,
                      .bucketing = std::move(bucketing),
                      .wire = std::move(wire)};
    if (!buffers->all.empty()) {
      settings.front_end.list_buffers = [buffers](Listing /*after_step*/, bool graph_lives) {
        return buffers->writable(graph_lives);
      };
    }
    reducer_ = AutogradReducer::create(members_, std::move(backend), std::move(settings));
    buffers_ = buffers;
    reducer_->track(buffers->all);
    if (options.reducer.broadcast_parameters) broadcast(0);
  }

  /// While on, backward passes only accumulate.
  void set_accumulating(bool on) noexcept { reducer_->set_reducing(!on); }

  /// This rank's weight in the next step. See `ReducerBase::set_weight`.
  void set_weight(double weight) { reducer_->set_weight(weight); }

  /// In place of a backward pass: takes part in a step with what the gradients hold, if anything.
  const StepReport& take_part() { return reducer_->step_without_pass(Stage::finish); }

  /// In place of a backward pass: makes every rank drop the step.
  const StepReport& abandon() { return reducer_->step_without_pass(Stage::abandon); }

  /// For a rank that is out of data: takes part in steps until every rank has joined. Then all get
  /// the parameters and buffers of a rank that had data last.
  void join(Joined as = Joined::excluded) {
    while (reducer_->step_without_pass(Stage::join, as).outcome != Outcome::all_joined) {
    }
    broadcast(reducer_->last_rank_with_data());
  }

  /// With `TorchOptions::main_grad`: the parameter's sum, or an undefined tensor if it has none.
  [[nodiscard]] at::Tensor main_grad(const at::Tensor& parameter) {
    const auto found = std::ranges::find_if(
        members_, [&](const auto& member) { return member.tensor.is_same(parameter); });
    if (found == members_.end()) throw UsageError("main_grad needs a parameter of the module.");
    return reducer_->main_grad(static_cast<std::size_t>(found - members_.begin()), false);
  }

  /// Drops all gradients. It is the only way to clear main grads.
  void clear() { reducer_->clear(); }

  /// The last step's report, and the same in words.
  [[nodiscard]] const StepReport& report() { return reducer_->report(); }
  [[nodiscard]] std::string explain() {
    (void)report();
    return reducer_->reducer().explain();
  }

 private:
  using NamedParameter = detail::autograd::NamedParameter;
  using Stage = detail::autograd::StepFinisher::Stage;
  using Listing = detail::autograd::Listing;
  using NamedTensor = detail::autograd::NamedTensor;

  /// A C++ module cannot replace a buffer, so these stay the module's own.
  struct Buffers {
    Buffers(const torch::nn::Module& module, const TorchOptions& options) {
      const auto named = module.named_buffers();
      for (const auto& [name, rule] : options.buffer_rules) {
        if (!named.contains(name)) {
          throw UsageError(detail::cat(detail::quote(name), " has a rule, but is not a buffer."));
        }
      }
      std::unordered_set<const void*> seen;
      for (const auto& item : named) {
        const auto given = options.buffer_rules.find(item.key());
        const auto rule =
            given == options.buffer_rules.end() ? BufferRule::broadcast : given->second;
        if (rule == BufferRule::local) continue;
        if (!seen.insert(item.value().unsafeGetTensorImpl()).second) continue;
        all.push_back({item.key(), item.value(), rule});
      }
      // `named` has a reference under each name, which will be gone.
      for (const NamedTensor& buffer : all) {
        const auto names = std::ranges::count_if(
            named, [&](const auto& item) { return item.value().is_same(buffer.tensor); });
        notes.push_back({holders_of(buffer.tensor) - static_cast<std::size_t>(names)});
      }
    }

    /// One with more holders than it began with may be saved in a graph. With `spare_held` a copy
    /// stands in for it, so it keeps its value until a later step.
    [[nodiscard]] std::vector<NamedTensor> writable(bool spare_held) {
      std::vector<NamedTensor> result;
      for (std::size_t i = 0; i < all.size(); ++i) {
        Note& note = notes[i];
        const bool spared = spare_held && holders_of(all[i].tensor) > note.holders;
        const at::Tensor own = all[i].tensor.variable_data();
        const at::Tensor target = spared ? own.clone() : own;
        if (note.sum.defined()) {
          const auto wide = c10::promoteTypes(own.scalar_type(), at::kLong);
          target.copy_(note.sum.to(wide).add(own.to(wide).sub(note.counted.to(wide))));
        }
        const bool owed = spared && all[i].rule == BufferRule::sum_of_changes;
        note.sum = owed ? target : at::Tensor();
        note.counted = owed ? own.clone() : at::Tensor();
        result.push_back({all[i].name, target, all[i].rule});
      }
      return result;
    }

    /// Of the tensor and of its memory, which a detached alias holds alone.
    static std::size_t holders_of(const at::Tensor& tensor) {
      return tensor.use_count() + (tensor.has_storage() ? tensor.storage().use_count() : 0);
    }

    struct Note {
      std::size_t holders = 0;
      at::Tensor sum{};      ///< A sum of changes that the buffer has yet to get.
      at::Tensor counted{};  ///< The buffer's value when that was taken.
    };

    std::vector<NamedTensor> all;
    std::vector<Note> notes;
  };

  static std::vector<NamedParameter> members_of(const torch::nn::Module& module) {
    std::unordered_set<const void*> sparse;
    const auto note = [&](const torch::nn::Module& layer) {
      const auto* const table = layer.as<torch::nn::Embedding>();
      const auto* const bag = layer.as<torch::nn::EmbeddingBag>();
      if (table && table->options.sparse()) sparse.insert(table->weight.unsafeGetTensorImpl());
      if (bag && bag->options.sparse()) sparse.insert(bag->weight.unsafeGetTensorImpl());
    };
    note(module);
    for (const auto& layer : module.modules(/*include_self=*/false)) note(*layer);

    std::vector<NamedParameter> members;
    std::unordered_set<const void*> seen;
    for (const auto& item : module.named_parameters()) {
      const void* const identity = item.value().unsafeGetTensorImpl();
      if (seen.insert(identity).second) {
        members.push_back({item.key(), item.value(), sparse.contains(identity)});
      }
    }
    return members;
  }

  void broadcast(int root) {
    std::vector<NamedTensor> state = buffers_->writable(false);
    for (const NamedParameter& member : members_) state.push_back({member.name, member.tensor});
    reducer_->broadcast(state, root);
  }

  std::vector<NamedParameter> members_;
  std::shared_ptr<Buffers> buffers_;
  std::shared_ptr<detail::autograd::AutogradReducer> reducer_;
};

}  // namespace gradsync
