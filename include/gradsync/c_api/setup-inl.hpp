#pragma once

// The C functions that describe a model and build its reducer.

#include <memory>
#include <utility>

#include "gradsync/c_api/backend_handle.hpp"
#include "gradsync/c_api/reducer_handle.hpp"

namespace gradsync::detail::c {
extern "C" {

gradsync_status gradsync_model_create(gradsync_model** model) {
  return create(model, "model", [] { return std::make_unique<gradsync_model>(); });
}

void gradsync_model_destroy(gradsync_model* model) { delete model; }

gradsync_status gradsync_model_add(gradsync_model* model, const gradsync_parameter* parameter,
                                   size_t* id) {
  return status_of([&] {
    const std::size_t added = required(model, "model").add(read_struct(parameter), std::nullopt);
    if (id != nullptr) *id = added;
  });
}

gradsync_status gradsync_model_add_layer(gradsync_model* model, const gradsync_parameter* stacked,
                                         size_t layer, size_t* id) {
  return status_of([&] {
    const std::size_t added = required(model, "model").add(read_struct(stacked), layer);
    if (id != nullptr) *id = added;
  });
}

gradsync_status gradsync_model_add_group(gradsync_model* model, const size_t* ids, size_t count) {
  return status_of([&] {
    const auto group = array_of(ids, count, "ids");
    required(model, "model").groups.emplace_back(group.begin(), group.end());
  });
}

gradsync_status gradsync_model_add_metric(gradsync_model* model, const char* name, int combine,
                                          size_t* index) {
  return status_of([&] {
    auto& metrics = required(model, "model").metrics;
    metrics.push_back({&required(name, "name"), choice<Combine>(combine, GRADSYNC_MAX, "combine")});
    if (index != nullptr) *index = metrics.size() - 1;
  });
}

gradsync_status gradsync_reducer_create(gradsync_backend* backend, const gradsync_model* model,
                                        const gradsync_options* options,
                                        gradsync_reducer** reducer) {
  return create(reducer, "reducer", [&] {
    const gradsync_model empty;
    const gradsync_model& described = model == nullptr ? empty : *model;
    const gradsync_options given = read_options(options);
    const Options chosen = options_of(given, described);
    bucketing::Any bucketing = bucketing_of(given, described);
    precision::Any precision = precision_of(given);
    unused::Any unused = unused_of(given);

    // Only now, so that a call that was refused above can be made again.
    backend::Any ranks = required(backend, "backend").source->next();
    std::vector<Parameter> parameters = described.parameters(ranks.device().memory(), precision);
    return std::make_unique<gradsync_reducer>(
        gradsync_reducer::Inner(std::move(parameters), std::move(ranks), chosen,
                                std::move(bucketing), std::move(precision), std::move(unused)),
        chosen.trace);
  });
}

void gradsync_reducer_destroy(gradsync_reducer* reducer) { delete reducer; }

int gradsync_rank(const gradsync_reducer* reducer) {
  return reducer == nullptr ? -1 : reducer->reducer.rank();
}

int gradsync_size(const gradsync_reducer* reducer) {
  return reducer == nullptr ? -1 : reducer->reducer.size();
}

const char* gradsync_parameter_name(const gradsync_reducer* reducer, size_t id) {
  if (reducer == nullptr || id >= reducer->reducer.parameters().size()) return nullptr;
  return reducer->reducer.parameters()[id].name.c_str();
}

}  // extern "C"
}  // namespace gradsync::detail::c
