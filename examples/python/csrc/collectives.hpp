#pragma once

// Tells the launch order of each `torch.distributed` collective that is about to run in backward.
// They are all operators of PyTorch's dispatcher, so a kernel in front of theirs sees them whether
// they come from Python or from C++.

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/utils/pybind.h>
#include <torch/library.h>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include <algorithm>
#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "gradsync/adapters/torch/detail/hooks.hpp"
#include "gradsync/adapters/torch/detail/launch_order.hpp"

namespace gradsync::python {

class CollectiveWatcher {
 public:
  /// From now on, for the life of the process.
  static void start() {
    static const torch::Library* const library = make_library();
    (void)library;
  }

 private:
  using Group = c10::intrusive_ptr<c10d::ProcessGroup>;
  using Ranks = std::shared_ptr<const std::vector<int>>;
  static constexpr auto key = c10::DispatchKey::BackendSelect;  // which every call passes

  static torch::Library* make_library() {
    auto* library = new torch::Library(torch::Library::IMPL, "c10d", key, __FILE__, __LINE__);
    c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
    for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
      if (!name.name.starts_with("c10d::")) continue;
      const auto op = dispatcher.findSchema(name);
      if (!op || !op->schema().argumentIndexWithName("process_group")) continue;
      library->impl(c10::toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<&run>());
    }
    return library;
  }

  static void run(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) {
    using namespace detail::autograd;
    if (in_backward() && !LaunchOrder::OwnCollectives::active()) {
      const c10::FunctionSchema& schema = op.schema();
      const auto index =
          static_cast<std::size_t>(schema.argumentIndexWithName("process_group").value_or(0));
      const bool pairwise =
          schema.name() == "c10d::send" || schema.name().starts_with("c10d::recv");
      const c10::IValue& group = torch::jit::peek(*stack, index, schema.arguments().size());
      const Ranks ranks = pairwise ? std::make_shared<std::vector<int>>()
                                   : ranks_of(group.toCustomClass<c10d::ProcessGroup>());
      std::optional<py::gil_scoped_release> released;
      if (PyGILState_Check() != 0) released.emplace();
      // A pass is counted from its start, on every rank, wherever it first reaches the module.
      Listener::tell_those_ahead();
      LaunchOrder::before_collective(*ranks);
    }
    op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, key), stack);
  }

  /// Only Python knows them, so each group is asked for once.
  static Ranks ranks_of(const Group& group) {
    using Entry = std::pair<c10::weak_intrusive_ptr<c10d::ProcessGroup>, Ranks>;
    thread_local std::vector<Entry> known;
    std::erase_if(known, [](const Entry& entry) { return entry.first.expired(); });
    for (const auto& [other, ranks] : known) {
      if (other._unsafe_get_target() == group.get()) return ranks;
    }
    const py::gil_scoped_acquire gil;
    const py::object ranks =
        py::module_::import("gradsync.torch._process").attr("ranks_of")(group->getGroupName());
    return known
        .emplace_back(group, std::make_shared<std::vector<int>>(ranks.cast<std::vector<int>>()))
        .second;
  }
};

}  // namespace gradsync::python
