#pragma once

// The C functions of the sharded optimizer.

#include <memory>

#include "gradsync/c_api/optimizer_handle.hpp"
#include "gradsync/c_api/reducer_handle.hpp"

namespace gradsync::detail::c {
extern "C" {

gradsync_status gradsync_optimizer_adamw(gradsync_reducer* reducer,
                                         const gradsync_adamw_options* options, void* stream,
                                         gradsync_optimizer** optimizer) {
  return create(optimizer, "optimizer", [&] {
    ReducerBase& on = required(reducer, "reducer").reducer;
    return std::make_unique<gradsync_optimizer>(on, adamw_from(on, read_options(options)), stream);
  });
}

gradsync_status gradsync_optimizer_create(gradsync_reducer* reducer, const gradsync_rule* rule,
                                          void* stream, gradsync_optimizer** optimizer) {
  return create(optimizer, "optimizer", [&] {
    ReducerBase& on = required(reducer, "reducer").reducer;
    return std::make_unique<gradsync_optimizer>(on, rule_from(on, read_struct(rule)), stream);
  });
}

void gradsync_optimizer_destroy(gradsync_optimizer* optimizer) {
  if (is_handle(optimizer)) delete optimizer;
}

gradsync_status gradsync_optimizer_step(gradsync_optimizer* optimizer,
                                        const gradsync_update_options* options, void* stream) {
  return status_of([&] {
    const gradsync_update_options given = read_struct(options);
    required(optimizer, "optimizer")
        .optimizer.step(
            {given.learning_rate, given.max_norm, given.loss_scale == 0 ? 1 : given.loss_scale},
            Stream(stream));
  });
}

gradsync_status gradsync_optimizer_step_count(gradsync_optimizer* optimizer, size_t id,
                                              void* stream, uint64_t* count) {
  return status_of([&] {
    required(count, "count");
    *count = required(optimizer, "optimizer").optimizer.step_count(id, Stream(stream));
  });
}

gradsync_status gradsync_optimizer_state(gradsync_optimizer* optimizer, size_t id, const char* name,
                                         void* stream, gradsync_view* state) {
  return status_of([&] {
    fill_struct(state, [&] {
      return shown_view(required(optimizer, "optimizer")
                            .optimizer.state(id, &required(name, "name"), Stream(stream)));
    });
  });
}

gradsync_status gradsync_optimizer_save(gradsync_optimizer* optimizer, void* stream,
                                        const void** saved, size_t* bytes) {
  return status_of([&] {
    gradsync_optimizer& on = required(optimizer, "optimizer");
    required(saved, "saved");
    required(bytes, "bytes");
    on.saved = on.optimizer.save(Stream(stream));
    *saved = on.saved.data();
    *bytes = on.saved.size();
  });
}

gradsync_status gradsync_optimizer_load(gradsync_optimizer* optimizer, const void* const* parts,
                                        const size_t* bytes, size_t count, void* stream) {
  return status_of([&] {
    const auto firsts = array_of(parts, count, "parts");
    const auto sizes = array_of(bytes, count, "bytes");
    std::vector<std::span<const std::byte>> all(count);
    for (std::size_t i = 0; i < count; ++i) {
      all[i] = array_of(static_cast<const std::byte*>(firsts[i]), sizes[i], "parts");
    }
    required(optimizer, "optimizer").optimizer.load(all, Stream(stream));
  });
}

}  // extern "C"
}  // namespace gradsync::detail::c
