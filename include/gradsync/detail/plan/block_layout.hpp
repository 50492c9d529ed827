#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

#include "gradsync/detail/plan/model.hpp"

namespace gradsync::detail {

/// The flat gradient block that the caller has laid out with `Parameter::block_offset`.
struct BlockLayout {
  std::size_t count = 0;  ///< Elements, padding included.
  DType dtype = DType::f32;
  std::vector<ParamId> ids;  ///< The parameters in it that have elements, by offset.
};

/// Checks the offsets. `wanted` is `Options::block_elements`.
inline BlockLayout block_layout(const Model& model, std::size_t wanted) {
  BlockLayout block;
  const Parameter* first = nullptr;
  for (ParamId id = 0; id < model.size(); ++id) {
    const Parameter& parameter = model[id];
    if (!parameter.block_offset) continue;
    const std::size_t offset = *parameter.block_offset;
    const DType dtype = model.accumulation()[id];
    if (parameter.gradient != nullptr) {
      refuse<UsageError>(parameter, "has both gradient memory and a block offset. Give it one.");
    }
    if (first == nullptr) {
      first = &parameter;
      block.dtype = dtype;
    } else if (dtype != block.dtype) {
      refuse<UsageError>(parameter, "is summed in ", name_of(dtype), ", but shares the block with ",
                         quote(first->name), ", which is summed in ", name_of(block.dtype), ".");
    }
    const std::size_t most = limits::total_bytes / size_of(dtype);
    if (offset > most || model.count(id) > most - offset) {
      refuse<ResourceError>(parameter, "at offset ", offset, " takes the block past the limit of ",
                            limits::total_bytes, " bytes.");
    }
    const std::size_t end = offset + model.count(id);
    if (wanted > 0 && end > wanted) {
      refuse<UsageError>(parameter, "ends at element ", end, " of a block of ", wanted, ".");
    }
    block.count = std::max({block.count, end, wanted});
    if (end > offset) block.ids.push_back(id);
  }
  if (wanted > 0 && first == nullptr) {
    throw UsageError(cat("block_elements is ", wanted, ", but no parameter has a block offset."));
  }
  if (wanted > limits::total_bytes / size_of(block.dtype)) {
    throw ResourceError(cat("a block of ", wanted, " elements is past the limit of ",
                            limits::total_bytes, " bytes."));
  }

  const auto offset = [&](ParamId id) { return *model[id].block_offset; };
  sort_indices(block.ids, [&](ParamId a, ParamId b) {
    return offset(a) != offset(b) ? offset(a) < offset(b) : a < b;
  });
  for (std::size_t i = 1; i < block.ids.size(); ++i) {
    const ParamId before = block.ids[i - 1];
    const std::size_t end = offset(before) + model.count(before);
    if (offset(block.ids[i]) >= end) continue;
    refuse<UsageError>(model[block.ids[i]], "begins at element ", offset(block.ids[i]),
                       " of the block, inside ", quote(model[before].name), ", which ends at ", end,
                       ". List a tied parameter once.");
  }
  return block;
}

}  // namespace gradsync::detail
