#pragma once

// The C functions of a job that may lose ranks. optional_backends-inl.hpp has its Gloo group.

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "gradsync/c_api/elastic_group_handle.hpp"
#include "gradsync/c_api/elastic_handle.hpp"
#include "gradsync/c_api/setup-inl.hpp"
#include "gradsync/elastic/threads.hpp"

namespace gradsync::detail::c {
extern "C" {

gradsync_status gradsync_elastic_threads(int size, gradsync_elastic_group** group) {
  return create(group, "group",
                [&] { return std::make_unique<gradsync_elastic_group>(elastic_threads(size)); });
}

void gradsync_elastic_group_destroy(gradsync_elastic_group* group) {
  if (is_handle(group)) delete group;
}

gradsync_status gradsync_model_add_state(gradsync_model* model, const char* name,
                                         const gradsync_view* values) {
  return status_of([&] {
    const gradsync_view given = read_struct(values);
    const auto dtype = choice<DType>(given.dtype, GRADSYNC_I64, "dtype");
    const std::string text = &required(name, "name");
    if (given.count > limits::total_bytes / size_of(dtype)) {
      throw UsageError(cat("the state ", quote(text), " has a count of ", given.count,
                           ", which no array has. Was it negative?"));
    }
    const Memory memory = given.on_gpu != 0 ? Memory::cuda : Memory::host;
    required(model, "model").state.push_back({text, {given.data, given.count, dtype, memory}});
  });
}

gradsync_status gradsync_elastic_create(const gradsync_elastic_group* group,
                                        const gradsync_model* model,
                                        const gradsync_options* options,
                                        const gradsync_elastic_options* elastic_options,
                                        gradsync_elastic** elastic) {
  return create(elastic, "elastic", [&] {
    const gradsync_options given = read_options(options);
    auto built =
        std::make_unique<gradsync_elastic>(required(group, "group").group, required(model, "model"),
                                           given, read_struct(elastic_options));
    require_gradients_apart(built->reducer().reducer.parameters(), precision_of(given));
    return built;
  });
}

void gradsync_elastic_destroy(gradsync_elastic* elastic) {
  if (is_handle(elastic)) delete elastic;
}

gradsync_reducer* gradsync_elastic_reducer(gradsync_elastic* elastic) {
  return is_handle(elastic) ? &elastic->reducer() : nullptr;
}

gradsync_status gradsync_elastic_membership(const gradsync_elastic* elastic,
                                            gradsync_membership* membership) {
  return status_of(
      [&] { fill_struct(membership, [&] { return required(elastic, "elastic").membership(); }); });
}

gradsync_status gradsync_elastic_begin_step(gradsync_elastic* elastic, void* stream,
                                            uint64_t* step) {
  return status_of([&] {
    required(step, "step");
    *step = required(elastic, "elastic").begin_step(Stream(stream));
  });
}

gradsync_status gradsync_elastic_finish(gradsync_elastic* elastic, void* stream,
                                        int* has_gradients) {
  return status_of([&] {
    required(has_gradients, "has_gradients") = 0;
    *has_gradients = required(elastic, "elastic").finish(Stream(stream)) ? 1 : 0;
  });
}

gradsync_status gradsync_elastic_abandon(gradsync_elastic* elastic, void* stream) {
  return status_of([&] { required(elastic, "elastic").abandon(Stream(stream)); });
}

}  // extern "C"
}  // namespace gradsync::detail::c
