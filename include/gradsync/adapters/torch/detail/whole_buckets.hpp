#pragma once

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <typeinfo>
#include <utility>
#include <vector>

#include "gradsync/adapter_access.hpp"

namespace gradsync::detail::autograd {

/// For a communication hook that must see each gradient once, with all its contributions. A late
/// part cannot be repaired there, so a bucket waits whenever one could still come. If it has to
/// leave all the same, the ranks agree to keep it from the hook until the step has ended.
///
/// A pass's graph shows which parameters it will reach, except those in a reentrant checkpoint.
/// They are called hidden here, and are known only from earlier passes.
class WholeBuckets {
 public:
  void attach(ReducerBase& reducer) {
    channel_ = &AdapterAccess(reducer).channel();
    parameters_.resize(reducer.parameters().size());
  }

  void begin_step(bool has_pass) {
    for (Arrivals& parameter : parameters_) parameter.in_graph = parameter.arrived = false;
    // Without a pass this rank may have no weight, or drop the step. Only its end shows that.
    incomplete_ = !has_pass;
    in_backward_ = has_pass;
    if (!has_pass) return;
    const std::size_t functions = count_custom_functions();
    graph_changed_ = std::exchange(functions_, functions) != functions && functions > 0;
  }

  void note_coming(ParamId id) noexcept { parameters_[id].in_graph = true; }

  void note_arrival(ParamId id) noexcept {
    Arrivals& parameter = parameters_[id];
    parameter.ever_hidden = parameter.ever_hidden || !parameter.in_graph;
    parameter.ever_repeated = parameter.ever_repeated || parameter.arrived;
    parameter.arrived = true;
  }

  /// Whether nothing more is expected for the bucket in this pass.
  [[nodiscard]] bool complete(const Bucket& bucket) const noexcept {
    if (!in_backward_) return true;
    return !graph_changed_ && std::ranges::all_of(bucket, [&](const Piece& piece) {
      const Arrivals& parameter = parameters_[piece.id];
      if (parameter.ever_repeated) return false;
      return parameter.arrived || !(parameter.in_graph || parameter.ever_hidden);
    });
  }

  /// Call it before the bucket is launched.
  void note_launch(const Bucket& bucket) noexcept {
    if (!complete(bucket)) incomplete_ = true;
  }

  void end_pass() noexcept {
    in_backward_ = false;
    const auto cut_off = [](const Arrivals& one) { return one.in_graph && !one.arrived; };
    if (std::ranges::any_of(parameters_, cut_off)) incomplete_ = true;  // the pass threw
  }

  /// Collective, from the wire: whether every rank is `willing`, and has launched only complete
  /// buckets in this step.
  [[nodiscard]] bool agree(bool willing) {
    std::uint64_t objection = incomplete_ || !willing ? 1 : 0;
    channel_->combine_bits({&objection, 1});
    return objection == 0;
  }

 private:
  struct Arrivals {
    bool in_graph = false;
    bool arrived = false;
    bool ever_hidden = false;
    bool ever_repeated = false;
  };

  /// Each reentrant checkpoint is one of these. If their number changes, so may what they hide.
  static std::size_t count_custom_functions() {
    const auto* const graph = torch::autograd::get_current_graph_task_nodes_in_graph();
    if (graph == nullptr) return 0;
    return static_cast<std::size_t>(std::ranges::count_if(*graph, [](const auto* node) {
      // By name, since one class needs Python's headers and the other is a template.
      const std::string_view type = typeid(*node).name();
      return type.ends_with("PyNodeE") || type.find("CppNode") != std::string_view::npos;
    }));
  }

  Channel* channel_ = nullptr;
  std::vector<Arrivals> parameters_;
  std::size_t functions_ = 0;
  bool graph_changed_ = false;
  bool in_backward_ = false;
  std::atomic<bool> incomplete_ = false;  ///< The communication thread reads it.
};

}  // namespace gradsync::detail::autograd
