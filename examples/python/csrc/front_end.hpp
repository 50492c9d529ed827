#pragma once

// The callbacks by which the reducer reaches gradsync/torch/_engine.py. The caller holds the GIL.

#include <cstddef>
#include <memory>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "gradsync/adapters/torch/detail/front_end.hpp"
#include "gradsync/adapters/torch/detail/launch_order.hpp"
#include "interpreter.hpp"

namespace gradsync::python {

using namespace detail::autograd;

/// A name may hold anything that a Python string can, even half of a surrogate pair.
inline std::string text_of(const py::handle& name) {
  const auto bytes = py::reinterpret_steal<py::bytes>(
      PyUnicode_AsEncodedString(name.ptr(), "utf-8", "backslashreplace"));
  if (!bytes) throw py::error_already_set();
  return bytes;
}

inline std::vector<NamedTensor> named_tensors(const py::object& triples) {
  constexpr int by_default = 4;  // DEFAULT in _buffers.py
  std::vector<NamedTensor> tensors;
  for (auto& [name, tensor, rule] :
       triples.cast<std::vector<std::tuple<py::object, at::Tensor, int>>>()) {
    tensors.push_back({text_of(name), std::move(tensor),
                       rule == by_default ? BufferRule::broadcast : static_cast<BufferRule>(rule),
                       rule == by_default});
  }
  return tensors;
}

inline FrontEnd front_end_of(const py::object& setup, const std::shared_ptr<Interpreter>& python) {
  const py::object group = setup.attr("group");
  python->set_up(
      setup.attr("device").cast<at::Device>(), share(setup.attr("while_waiting")),
      group.is_none() ? std::vector<int>() : group.attr("global_ranks").cast<std::vector<int>>());
  FrontEnd front;
  front.rethrow = [python] { python->raise(); };
  front.is_local_pass = [python, call = share(setup.attr("is_local_pass"))](bool had_forward) {
    return python->call_in_step([&] { return (*call)(had_forward).cast<bool>(); });
  };
  front.begin_step = [python, call = share(setup.attr("begin_step"))] {
    const LaunchOrder::OwnCollectives own;  // PyTorch's `Join` has one here
    python->call_in_step([&] { (*call)(); });
  };
  if (!setup.attr("shard_bounds").cast<py::list>().empty()) {
    front.before_pass = [python, call = share(setup.attr("before_pass"))] {
      python->call_in_step([&] { (*call)(); });
    };
    front.after_local_pass = [python, call = share(setup.attr("after_local_pass"))] {
      python->call_in_step([&] { (*call)(); });
    };
  }
  front.check_pass = [python, call = share(setup.attr("check_pass"))] {
    python->call_in_step([&] { (*call)(); });
  };
  front.list_buffers = [python, call = share(setup.attr("list_buffers"))](Listing listing,
                                                                          bool graph_lives) {
    return python->call_in_step(
        [&] { return named_tensors((*call)(static_cast<int>(listing), graph_lives)); });
  };
  front.take_added_mark = [python, call = share(setup.attr("take_added_mark"))](std::size_t i) {
    return python->call([&] { return (*call)(i).cast<bool>(); });
  };
  front.after_step = [python, count = share(setup.attr("count_step")),
                      call = share(setup.attr("after_step"))](bool reduced) {
    // The second may step an optimizer, which needs the reducer's lock that this thread holds.
    if (python->call_in_step([&] { return (*count)().cast<bool>(); }))
      python->call([&] { (*call)(reduced); });
  };
  return front;
}

}  // namespace gradsync::python
