#pragma once

// The C functions between steps: the gradients, checkpoints, and the other collectives.

#include "gradsync/c_api/reducer_handle.hpp"
#include "gradsync/checkpoint.hpp"

namespace gradsync::detail::c {
extern "C" {

gradsync_status gradsync_gradient(const gradsync_reducer* reducer, size_t id,
                                  gradsync_view* gradient) {
  return view_from(reducer, gradient, [&](const ReducerBase& on) { return on.gradient(id); });
}

gradsync_status gradsync_shard(const gradsync_reducer* reducer, size_t id, size_t* offset,
                               size_t* count) {
  return on_reducer(reducer, [&](const ReducerBase& on) {
    const Shard shard = on.shard(id);
    required(count, "count");
    required(offset, "offset") = shard.offset;
    *count = shard.count;
  });
}

gradsync_status gradsync_norm(gradsync_reducer* reducer, void* stream, double* norm) {
  return on_reducer(reducer, [&](ReducerBase& on) {
    required(norm, "norm");
    *norm = on.norm(Stream(stream)).value;
  });
}

gradsync_status gradsync_squared_norm(gradsync_reducer* reducer, void* stream,
                                      gradsync_view* squared) {
  return view_from(reducer, squared,
                   [&](ReducerBase& on) { return on.squared_norm(Stream(stream)); });
}

gradsync_status gradsync_clip(gradsync_reducer* reducer, double max_norm, void* stream) {
  return on_reducer(reducer, [&](ReducerBase& on) { on.clip(max_norm, Stream(stream)); });
}

gradsync_status gradsync_clear(gradsync_reducer* reducer, void* stream) {
  return on_reducer(reducer, [&](ReducerBase& on) { on.clear(Stream(stream)); });
}

gradsync_status gradsync_clear_one(gradsync_reducer* reducer, size_t id, void* stream) {
  return on_reducer(reducer, [&](ReducerBase& on) { on.clear(id, Stream(stream)); });
}

gradsync_status gradsync_assume_cleared(gradsync_reducer* reducer, void* stream) {
  return on_reducer(reducer, [&](ReducerBase& on) { on.assume_cleared(Stream(stream)); });
}

gradsync_status gradsync_synchronize(gradsync_reducer* reducer) {
  return on_reducer(reducer, [&](ReducerBase& on) { on.synchronize(); });
}

gradsync_status gradsync_save_state(gradsync_reducer* reducer, void* stream, const void** saved,
                                    size_t* bytes) {
  return on_reducer(reducer, [&](ReducerBase& on) {
    required(saved, "saved");
    required(bytes, "bytes");
    reducer->saved = save_state(on, Stream(stream));
    *saved = reducer->saved.data();
    *bytes = reducer->saved.size();
  });
}

gradsync_status gradsync_restore_state(gradsync_reducer* reducer, const void* saved, size_t bytes,
                                       int replicated_only, void* stream) {
  return on_reducer(reducer, [&](ReducerBase& on) {
    restore_state(on, array_of(static_cast<const std::byte*>(saved), bytes, "saved"),
                  replicated_only != 0 ? Restore::replicated : Restore::all, Stream(stream));
  });
}

gradsync_status gradsync_broadcast_parameters(gradsync_reducer* reducer, int root, void* stream) {
  return on_reducer(reducer,
                    [&](ReducerBase& on) { on.broadcast_parameters(root, Stream(stream)); });
}

gradsync_status gradsync_all_gather_parameters(gradsync_reducer* reducer, void* stream) {
  return on_reducer(reducer, [&](ReducerBase& on) { on.all_gather_parameters(Stream(stream)); });
}

gradsync_status gradsync_check_replicas(gradsync_reducer* reducer, void* stream) {
  return on_reducer(reducer, [&](ReducerBase& on) { on.check_replicas(Stream(stream)); });
}

gradsync_status gradsync_all_reduce(gradsync_reducer* reducer, double* values, size_t count,
                                    int combine) {
  return status_of([&] {
    required(reducer, "reducer")
        .collectives.all_reduce(array_of(values, count, "values"),
                                choice<Combine>(combine, GRADSYNC_MAX, "combine"));
  });
}

gradsync_status gradsync_broadcast(gradsync_reducer* reducer, void* data, size_t bytes, int root) {
  return status_of([&] {
    required(reducer, "reducer")
        .collectives.broadcast(array_of(static_cast<std::uint8_t*>(data), bytes, "data"), root);
  });
}

gradsync_status gradsync_barrier(gradsync_reducer* reducer) {
  return status_of([&] { required(reducer, "reducer").collectives.barrier(); });
}

}  // extern "C"
}  // namespace gradsync::detail::c
