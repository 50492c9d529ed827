#pragma once

// What a rank sends when each slice goes straight to its owner, and each result straight back.

#include <concepts>
#include <cstddef>
#include <span>

#include "gradsync/core/backend.hpp"

namespace gradsync::detail {

template <class B>
concept CountsBytes = requires(B& backend) {
  { backend.total_bytes_sent() } -> std::convertible_to<std::size_t>;
};

/// A ring sends as much.
inline std::size_t sent_by_all_reduce(std::size_t bytes, int size) noexcept {
  return 2 * (bytes - (bytes / static_cast<std::size_t>(size)));
}

/// For `reduce_scatter` and `all_to_all`.
inline std::size_t sent_to_owners(ConstView view, Bounds bounds, int rank) noexcept {
  return view.bytes() - slice_of(view, bounds, rank).bytes();
}

inline std::size_t sent_to_each_peer(ConstView view, int size) noexcept {
  return view.bytes() * static_cast<std::size_t>(size - 1);
}

}  // namespace gradsync::detail
