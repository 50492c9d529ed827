#pragma once

// The C functions of a step: the three ways in, the hints, and its end.

#include <algorithm>
#include <cstdint>
#include <utility>

#include "gradsync/c_api/reducer_handle.hpp"

namespace gradsync::detail::c {

/// A C caller's gradient is in the backend's kind of memory.
inline ConstView gradient_view(const ReducerBase& reducer, const void* data, std::size_t count,
                               int dtype) {
  const auto parameters = reducer.parameters();
  const auto type = choice<DType>(dtype, GRADSYNC_I64, "dtype");
  if (reinterpret_cast<std::uintptr_t>(data) % size_of(type) != 0) {
    throw UsageError("the argument 'gradient' is not aligned to its elements.");
  }
  return {data, count, type, parameters.empty() ? Memory::host : parameters[0].memory};
}

extern "C" {

gradsync_status gradsync_add(gradsync_reducer* reducer, size_t id, const void* gradient,
                             size_t count, int dtype, void* stream) {
  return on_reducer(reducer, [&](ReducerBase& on) {
    on.add(id, gradient_view(on, gradient, count, dtype), Stream(stream));
  });
}

gradsync_status gradsync_add_owned(gradsync_reducer* reducer, size_t id, const void* gradient,
                                   size_t count, int dtype, void* stream,
                                   void (*release)(void* context), void* context) {
  return status_of([&] {
    if (release == nullptr) refuse_null("release");
    // The reducer takes a null owner for none, so this one points at something that is never null.
    Owner owner("", [release, context](const void* /*text*/) { release(context); });
    ReducerBase& on = required(reducer, "reducer").reducer;
    on.add(id, gradient_view(on, gradient, count, dtype), Stream(stream), std::move(owner));
  });
}

gradsync_status gradsync_slot_open(gradsync_reducer* reducer, size_t id, void* stream,
                                   gradsync_slot* slot) {
  return status_of([&] {
    fill_struct(slot, [&] { return required(reducer, "reducer").slots.open(id, Stream(stream)); });
  });
}

gradsync_status gradsync_slot_commit(gradsync_reducer* reducer, const gradsync_slot* slot) {
  return status_of([&] { required(reducer, "reducer").slots.take(read_struct(slot)).commit(); });
}

gradsync_status gradsync_slot_drop(gradsync_reducer* reducer, const gradsync_slot* slot) {
  return status_of([&] { required(reducer, "reducer").slots.take(read_struct(slot)); });
}

gradsync_status gradsync_block(const gradsync_reducer* reducer, gradsync_view* block) {
  return view_from(reducer, block, [](const ReducerBase& on) {
    if (std::ranges::none_of(on.parameters(),
                             [](const Parameter& one) { return one.block_offset.has_value(); })) {
      throw UsageError("this reducer has no block. Set in_block in its parameters.");
    }
    return on.block();
  });
}

gradsync_status gradsync_place(gradsync_reducer* reducer, size_t id, void* stream,
                               gradsync_view* place) {
  return view_from(reducer, place, [&](ReducerBase& on) { return on.place(id, Stream(stream)); });
}

gradsync_status gradsync_launched(const gradsync_reducer* reducer, size_t id, int* launched) {
  return on_reducer(reducer, [&](const ReducerBase& on) {
    required(launched, "launched") = on.launched(id) ? 1 : 0;
  });
}

gradsync_status gradsync_declare_final(gradsync_reducer* reducer, size_t id, void* stream) {
  return on_reducer(reducer, [&](ReducerBase& on) { on.declare_final(id, Stream(stream)); });
}

gradsync_status gradsync_expect(gradsync_reducer* reducer, size_t id, uint32_t arrivals) {
  return on_reducer(reducer, [&](ReducerBase& on) { on.expect(id, arrivals); });
}

gradsync_status gradsync_skip(gradsync_reducer* reducer, size_t id) {
  return on_reducer(reducer, [&](ReducerBase& on) { on.skip(id); });
}

gradsync_status gradsync_set_accumulating(gradsync_reducer* reducer, int on) {
  return on_reducer(reducer, [&](ReducerBase& inner) { inner.set_accumulating(on != 0); });
}

gradsync_status gradsync_launch(gradsync_reducer* reducer, size_t buckets) {
  return on_reducer(reducer, [&](ReducerBase& on) { on.launch(buckets); });
}

gradsync_status gradsync_launch_ready(gradsync_reducer* reducer) {
  return on_reducer(reducer, [&](ReducerBase& on) { on.launch_ready(); });
}

gradsync_status gradsync_set_weight(gradsync_reducer* reducer, double weight) {
  return on_reducer(reducer, [&](ReducerBase& on) { on.set_weight(weight); });
}

gradsync_status gradsync_set_loss_scale(gradsync_reducer* reducer, double scale) {
  return on_reducer(reducer, [&](ReducerBase& on) { on.set_loss_scale(scale); });
}

gradsync_status gradsync_set_tag(gradsync_reducer* reducer, uint64_t tag) {
  return on_reducer(reducer, [&](ReducerBase& on) { on.set_tag(tag); });
}

gradsync_status gradsync_set_metric(gradsync_reducer* reducer, size_t index, double value) {
  return on_reducer(reducer, [&](ReducerBase& on) { on.set_metric(index, value); });
}

gradsync_status gradsync_set_frozen(gradsync_reducer* reducer, size_t id, int frozen) {
  return on_reducer(reducer, [&](ReducerBase& on) { on.set_frozen(id, frozen != 0); });
}

gradsync_status gradsync_finish(gradsync_reducer* reducer, void* stream) {
  return end_step(reducer, [&](ReducerBase& on) {
    on.start_finish(Stream(stream));
    reducer->wait(Stream(stream));
  });
}

gradsync_status gradsync_abandon(gradsync_reducer* reducer, void* stream) {
  return end_step(reducer, [&](ReducerBase& on) {
    on.start_abandon(Stream(stream));
    reducer->wait(Stream(stream));
  });
}

gradsync_status gradsync_start_finish(gradsync_reducer* reducer, void* stream) {
  return end_step(reducer, [&](ReducerBase& on) { on.start_finish(Stream(stream)); });
}

gradsync_status gradsync_start_abandon(gradsync_reducer* reducer, void* stream) {
  return end_step(reducer, [&](ReducerBase& on) { on.start_abandon(Stream(stream)); });
}

gradsync_status gradsync_start_joined(gradsync_reducer* reducer, int as_zeros, void* stream) {
  return end_step(reducer, [&](ReducerBase& on) {
    on.start_joined(as_zeros != 0 ? Joined::zeros : Joined::excluded, Stream(stream));
  });
}

gradsync_status gradsync_wait(gradsync_reducer* reducer, void* stream) {
  return status_of([&] { required(reducer, "reducer").wait(Stream(stream)); });
}

}  // extern "C"
}  // namespace gradsync::detail::c
