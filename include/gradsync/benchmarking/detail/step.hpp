#pragma once

#include <cstddef>
#include <thread>

#include "gradsync/benchmarking/detail/choices.hpp"
#include "gradsync/benchmarking/detail/values.hpp"
#include "gradsync/reducer.hpp"

namespace gradsync::detail::bench {

/// This rank's seconds in one step.
struct StepTimes {
  double in_calls = 0;
  double in_finish = 0;
};

/// One step, with the gradients in the reverse of the model's order. `backward` is slept away
/// between them, in proportion to their sizes. Writing a stable place is backward's work too, so it
/// is done before the clock starts.
inline StepTimes timed_step(ReducerBase& reducer, Group& group, Platform& platform,
                            const Tensors& gradients, Way way, Seconds backward) {
  Device& device = platform.device();
  const bool host = device.memory() == Memory::host;
  const bool stable = way == Way::place || way == Way::own;
  const Owner owner = host ? nullptr : gradients.memory();  // with one, a GPU batches its copies
  if (stable) reducer.assume_cleared();
  double elements = 0;
  for (ParamId id = gradients.size(); id-- > 0;) {
    if (stable) device.transfer({reducer.place(id), gradients[id]}, {});
    elements += static_cast<double>(gradients[id].count);
  }
  platform.synchronize();
  group.line_up();

  const auto start = Clock::now();
  Seconds due{0};
  Seconds asleep{0};
  if (!stable) reducer.clear();
  for (ParamId id = gradients.size(); id-- > 0;) {
    due += backward * (static_cast<double>(gradients[id].count) / elements);
    if (due > asleep) {
      const auto before = Clock::now();
      std::this_thread::sleep_for(due - asleep);
      asleep += Clock::now() - before;
    }
    if (stable) {
      reducer.declare_final(id);
    } else if (way == Way::add) {
      reducer.add(id, gradients[id], {}, owner);
    } else {
      Slot slot = reducer.slot(id);
      device.transfer({.to = slot.view(), .from = gradients[id], .add = !slot.overwrite()}, {});
      slot.commit();
    }
  }
  const auto finishing = Clock::now();
  reducer.finish();
  if (!host) reducer.synchronize();
  platform.synchronize();
  const auto end = Clock::now();
  return {Seconds(end - start - asleep).count(), Seconds(end - finishing).count()};
}

}  // namespace gradsync::detail::bench
