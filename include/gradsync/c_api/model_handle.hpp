#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "gradsync/adapters/layers.hpp"
#include "gradsync/c_api/arguments.hpp"
#include "gradsync/core/metric.hpp"
#include "gradsync/elastic/options.hpp"
#include "gradsync/precision/any.hpp"

/// What a C caller has said of its model. The reducer checks the rest, on every rank.
struct gradsync_model {
 public:
  /// Returns its id.
  std::size_t add(const gradsync_parameter& given, std::optional<std::size_t> layer) {
    using namespace gradsync;
    using namespace gradsync::detail;
    Parameter parameter{&c::required(given.name, "name"), {}};
    const ErrorContext context{.parameters = {parameter.name}};
    const auto refusal = [&](const auto&... words) { return cat(quote(parameter.name), words...); };
    if (given.dimensions > limits::dimensions) {
      throw ResourceError(refusal(" has more than ", limits::dimensions, " dimensions."), context);
    }
    if (given.dimensions > 0 && given.shape == nullptr) {
      throw UsageError(refusal(" has dimensions, but its shape is NULL."), context);
    }
    if (given.dimensions == 0 && given.shape != nullptr) {
      throw UsageError(
          refusal(" has a shape, but 0 dimensions. Set both, or for a scalar neither."), context);
    }
    if (given.dtype < GRADSYNC_F32 || given.dtype > GRADSYNC_BF16) {
      throw UsageError(
          refusal(" has the dtype ", given.dtype, ", which is not a floating-point type."),
          context);
    }
    if (given.block_offset != 0 && given.in_block == 0) {
      throw UsageError(refusal(" has a block_offset, but in_block is 0."), context);
    }
    parameter.shape.assign(given.shape, given.shape + given.dimensions);
    parameter.dtype = static_cast<DType>(given.dtype);
    parameter.data = given.data;
    parameter.gradient = given.gradient;
    parameter.frozen = given.frozen != 0;
    if (given.in_block != 0) parameter.block_offset = given.block_offset;
    if (layer) (void)layer_of(parameter, *layer, parameter.dtype);  // refuses a layer that it lacks
    entries_.push_back({std::move(parameter), layer});
    return entries_.size() - 1;
  }

  /// Layers are cut only now, since a gradient's address depends on the accumulation type.
  [[nodiscard]] std::vector<gradsync::Parameter> parameters(
      gradsync::Memory memory, const gradsync::precision::Any& precision) const {
    std::vector<gradsync::Parameter> all;
    all.reserve(entries_.size());
    for (const auto& [tensor, layer] : entries_) {
      all.push_back(layer ? layer_of(tensor, *layer, precision.accumulation_type(tensor.dtype))
                          : tensor);
      all.back().memory = memory;
    }
    return all;
  }

  std::uint64_t tag = gradsync::detail::c::kind_of(this).tag;
  std::vector<std::vector<gradsync::ParamId>> groups;
  std::vector<gradsync::Metric> metrics;
  std::vector<gradsync::ReplicatedState> state;

 private:
  struct Entry {
    gradsync::Parameter tensor;
    std::optional<std::size_t> layer;
  };
  std::vector<Entry> entries_;
};
