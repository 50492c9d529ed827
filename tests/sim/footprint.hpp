#pragma once

// The device memory that each of gradsync's kernels reads and writes, worked out from its argument.
// With `Config::sizes_only` this stands in for running the kernel. A test compares the two.

#include <concepts>
#include <cstddef>
#include <initializer_list>

#include "gradsync/core/dtype.hpp"
#include "sim/kernel.hpp"

// Only declared, since their headers include the runtime's, which includes this one.
namespace gradsync::detail::gpu {
template <class Tiles, unsigned Capacity>
struct TransferBody;
struct SumRowsBody;
struct MeasureBody;
struct AdamWBody;
}  // namespace gradsync::detail::gpu

namespace sim {

template <class Body>
void note_footprint(const Body& /*body*/) {
  fault("a kernel has no footprint, so it cannot be simulated by its sizes only");
}

/// A gate depends on data, and counts as open.
template <class Tiles, unsigned Capacity>
void note_footprint(const gradsync::detail::gpu::TransferBody<Tiles, Capacity>& body) {
  if (body.gate.squared_norm != nullptr) note(body.gate.squared_norm, sizeof(double), false);
  for (unsigned i = 0; i < body.table.size; ++i) {
    const auto& entry = body.table.entries[i];
    const std::size_t bytes = entry.count * gradsync::size_of(entry.to_type);
    if (entry.from != nullptr) {
      note(entry.from, entry.count * gradsync::size_of(entry.from_type), false);
    }
    if (entry.operation == decltype(entry.operation)::add) note(entry.to, bytes, false);
    note(entry.to, bytes, true);
  }
}

template <std::same_as<gradsync::detail::gpu::SumRowsBody> Body>
void note_footprint(const Body& body) {
  const std::size_t bytes = body.count * gradsync::size_of(body.dtype);
  note(body.rows, body.row_count * bytes, false);
  note(body.to, bytes, true);
}

template <std::same_as<gradsync::detail::gpu::MeasureBody> Body>
void note_footprint(const Body& body) {
  for (unsigned i = 0; i < body.table.size; ++i) {
    const auto& entry = body.table.entries[i];
    const std::size_t bytes = entry.count * gradsync::size_of(entry.dtype);
    note(entry.data, bytes, false);
    if (body.scale != 1) note(entry.data, bytes, true);
  }
  const std::size_t partials = std::size_t{body.blocks} * Body::threads * sizeof(double);
  if (body.continued) note(body.partials, partials, false);
  note(body.partials, partials, true);
}

/// The norm depends on data, and counts as finite.
template <std::same_as<gradsync::detail::gpu::AdamWBody> Body>
void note_footprint(const Body& body) {
  note(body.squared_norm, sizeof(double), false);
  for (unsigned i = 0; i < body.table.size; ++i) {
    const auto& entry = body.table.entries[i];
    const std::size_t bytes = entry.count * gradsync::size_of(entry.value_type);
    note(entry.step, sizeof(double), false);
    note(entry.gradient, entry.count * gradsync::size_of(entry.gradient_type), false);
    for (const bool write : {false, true}) {
      if (entry.values != nullptr) note(entry.values, bytes, write);
      for (const void* array : {entry.weights, entry.mean, entry.square}) {
        note(array, entry.values != nullptr ? 2 * bytes : bytes, write);
      }
    }
  }
}

}  // namespace sim
