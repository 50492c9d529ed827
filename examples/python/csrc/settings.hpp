#pragma once

// Reads the `Setup` of gradsync/torch/_engine.py. The caller holds the GIL.

#include <pybind11/chrono.h>

#include <chrono>
#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "collectives.hpp"
#include "front_end.hpp"
#include "gpu.hpp"
#include "gradsync/adapters/torch/detail/autograd_reducer.hpp"
#include "gradsync/backend/c10d.hpp"
#include "gradsync/backend/shared_memory.hpp"
#include "gradsync/precision/int8_wire.hpp"
#include "gradsync/precision/narrow_wire.hpp"
#include "hook_wire.hpp"
#include "policies.hpp"

namespace gradsync::python {

using namespace detail::autograd;

inline backend::Any host_backend(const py::object& group,
                                 const std::shared_ptr<Interpreter>& python) {
  if (group.is_none()) return backend::Threads();
  backend::C10d gloo(retained<c10d::Store>(group.attr("store")), group.attr("rank").cast<int>(),
                     group.attr("size").cast<int>(),
                     [python, connect = share(group.attr("connect"))](
                         const backend::C10d::Store& store, int rank, int size,
                         std::chrono::milliseconds timeout) {
                       return python->call([&] {
                         return retained<c10d::Backend>((*connect)(store, rank, size, timeout));
                       });
                     });
  if (!group.attr("shared_memory").cast<bool>()) return gloo;
  return backend::SharedMemory(std::move(gloo), {group.attr("host").cast<std::string>()});
}

inline void use_hook(Settings& settings, const py::object& setup, const Gpu& gpu,
                     const std::shared_ptr<Interpreter>& python) {
  const py::object runner = setup.attr("hook");
  WholeTensors tensors{runner.attr("caps").cast<std::vector<std::size_t>>()};
  for (const at::Tensor& parameter : runner.attr("parameters").cast<std::vector<at::Tensor>>()) {
    tensors.is_complex.push_back(parameter.is_complex());
  }
  if (runner.attr("is_linear").cast<bool>()) {
    settings.bucketing = tensors;
  } else {
    settings.bucketing = FixedBuckets{tensors};
    settings.whole_buckets = std::make_shared<WholeBuckets>();
  }
  settings.shares_its_channel = true;
  settings.hook_takes_tables = runner.attr("takes_sparse").cast<bool>();
  const auto calls = std::make_shared<HookCalls>(
      python, runner, setup.attr("device").cast<at::Device>(), gpu.stream(), settings);
  settings.wire = HookWire{calls};
  settings.finish_hook = std::bind_front(&HookCalls::finish, calls);
}

inline void choose_policies(Settings& settings, const py::object& setup, const Gpu& gpu,
                            const std::shared_ptr<Interpreter>& python) {
  const auto caps = setup.attr("caps").cast<std::vector<std::size_t>>();
  const auto wire = setup.attr("wire").cast<std::string>();
  if (!setup.attr("hook").is_none()) return use_hook(settings, setup, gpu, python);
  if (setup.attr("caps_are_listed").cast<bool>()) {
    settings.bucketing = WholeTensors{caps};
  } else {
    settings.bucketing = bucketing::ByArrival{caps.back(), caps.front()};
  }
  if (wire == "bf16") settings.wire = wire::Bf16{};
  if (wire == "fp16") settings.wire = wire::Fp16{};
  if (wire == "int8") settings.wire = wire::Int8{};
}

inline Settings settings_of(const py::object& setup, const Gpu& gpu,
                            const std::shared_ptr<Interpreter>& python) {
  Settings settings;
  if (setup.attr("weighted").cast<bool>()) settings.options.reduction = Reduction::weighted_mean;
  settings.options.wait.deadline = Seconds(setup.attr("deadline").cast<double>());
  settings.options.wait.interrupted = [python] { return python->interrupted(); };
  if (!setup.attr("overlap").cast<bool>()) settings.options.launch = Launch::manual;
  settings.warns_of_manual_launch = true;
  const auto mode = setup.attr("mode").cast<std::string>();
  if (mode == "copy") settings.mode = GradientMode::copy;
  if (mode == "main_grad") settings.mode = GradientMode::main_grad;

  settings.shard_bounds = setup.attr("shard_bounds").cast<std::vector<std::vector<std::size_t>>>();
  settings.front_end = front_end_of(setup, python);
  choose_policies(settings, setup, gpu, python);
  settings.profiler = std::make_shared<StepProfiler>();
  settings.wire = ProfiledWire{std::move(settings.wire), settings.profiler};
  if (const py::object group = setup.attr("group"); !group.is_none()) {
    settings.ranks = group.attr("ranks").cast<std::vector<int>>();
    if (gpu.stream() || settings.shares_its_channel) CollectiveWatcher::start();
  }
  return settings;
}

}  // namespace gradsync::python
