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

inline std::vector<NamedTensor> named_tensors(const py::object& triples) {
  std::vector<NamedTensor> tensors;
  for (auto& [name, tensor, rule] :
       triples.cast<std::vector<std::tuple<std::string, at::Tensor, int>>>()) {
    tensors.push_back({std::move(name), std::move(tensor), static_cast<BufferRule>(rule)});
  }
  return tensors;
}

inline FrontEnd front_end_of(const py::object& setup, const std::shared_ptr<Interpreter>& python) {
  FrontEnd front;
  front.rethrow = [python] { python->raise(); };
  front.begin_step = [python, call = share(setup.attr("begin_step"))] {
    const LaunchOrder::OwnCollectives own;  // PyTorch's `Join` has one here
    python->call([&] { (*call)(); });
  };
  front.list_buffers = [python, call = share(setup.attr("list_buffers"))] {
    return python->call([&] { return named_tensors((*call)()); });
  };
  front.take_added_mark = [python, call = share(setup.attr("take_added_mark"))](std::size_t i) {
    return python->call([&] { return (*call)(i).cast<bool>(); });
  };
  front.end_step = [python, call = share(setup.attr("end_step"))](bool is_root, bool in_place) {
    return python->call([&] { return named_tensors((*call)(is_root, in_place)); });
  };
  front.after_step = [python, call = share(setup.attr("after_step"))](bool reduced) {
    python->call([&] { (*call)(reduced); });
  };
  return front;
}

}  // namespace gradsync::python
