#pragma once

// The C functions that describe a model and build its reducer.

#include <algorithm>
#include <cstdint>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "gradsync/c_api/backend_handle.hpp"
#include "gradsync/c_api/reducer_handle.hpp"

namespace gradsync::detail::c {

/// Clearing a gradient that lies in some parameter's values would zero those. The shapes are valid.
inline void require_gradients_apart(std::span<const Parameter> parameters,
                                    const precision::Any& precision) {
  struct Range {
    std::uintptr_t begin = 0;
    std::uintptr_t end = 0;
    const Parameter* parameter = nullptr;
    bool gradient = false;
  };
  std::vector<Range> ranges;
  for (const Parameter& one : parameters) {
    const auto note = [&](const void* data, DType dtype, bool gradient) {
      if (data == nullptr || one.count() == 0) return;
      const auto begin = reinterpret_cast<std::uintptr_t>(data);
      ranges.push_back({begin, begin + (one.count() * size_of(dtype)), &one, gradient});
    };
    note(one.data, one.dtype, false);
    note(one.gradient, precision.accumulation_type(one.dtype), true);
  }
  std::ranges::sort(ranges, {}, &Range::begin);
  Range values;  // of each kind, the one that ends last so far
  Range gradient;
  for (const Range& range : ranges) {
    Range& last = range.gradient ? gradient : values;
    if (range.end > last.end) last = range;
    if (range.begin >= std::min(values.end, gradient.end)) continue;
    throw UsageError(
        cat(quote(gradient.parameter->name), " has gradient memory that overlaps the values of ",
            quote(values.parameter->name), "."),
        {.parameters = {gradient.parameter->name}});
  }
}

extern "C" {

gradsync_status gradsync_model_create(gradsync_model** model) {
  return create(model, "model", [] { return std::make_unique<gradsync_model>(); });
}

void gradsync_model_destroy(gradsync_model* model) {
  if (is_handle(model)) delete model;
}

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
    const gradsync_model& described = model == nullptr ? empty : required(model, "model");
    const gradsync_options given = read_options(options);
    const Options chosen = options_of(given, described);
    bucketing::Any bucketing = bucketing_of(given, described);
    precision::Any precision = precision_of(given);
    unused::Any unused = unused_of(given);

    // Only now, so that a call that was refused above can be made again.
    backend::Any ranks = required(backend, "backend").source->next();
    std::vector<Parameter> parameters = described.parameters(ranks.device().memory(), precision);
    auto built = std::make_unique<gradsync_reducer>(
        gradsync_reducer::Inner(std::move(parameters), std::move(ranks), chosen,
                                std::move(bucketing), std::move(precision), std::move(unused)),
        chosen.trace);
    require_gradients_apart(built->reducer.parameters(), precision_of(given));
    return built;
  });
}

void gradsync_reducer_destroy(gradsync_reducer* reducer) {
  if (is_handle(reducer) && reducer->owned) delete reducer;
}

int gradsync_rank(const gradsync_reducer* reducer) {
  return is_handle(reducer) ? reducer->reducer.rank() : -1;
}

int gradsync_size(const gradsync_reducer* reducer) {
  return is_handle(reducer) ? reducer->reducer.size() : -1;
}

const char* gradsync_parameter_name(const gradsync_reducer* reducer, size_t id) {
  if (!is_handle(reducer) || id >= reducer->reducer.parameters().size()) return nullptr;
  return reducer->reducer.parameters()[id].name.c_str();
}

}  // extern "C"
}  // namespace gradsync::detail::c
