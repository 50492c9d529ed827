#pragma once

#include <algorithm>
#include <cstddef>
#include <span>
#include <vector>

namespace gradsync::detail {

/// A borrowed comparison of two indices. Sorting through it compiles `std::sort` once, where each
/// lambda would add a tenth of a second to every program that includes gradsync.
class IndexOrder {
 public:
  template <class Less>
  IndexOrder(const Less& less) noexcept
      : less_(&less), call_([](const void* self, std::size_t a, std::size_t b) -> bool {
          return (*static_cast<const Less*>(self))(a, b);
        }) {}

  bool operator()(std::size_t a, std::size_t b) const { return call_(less_, a, b); }

 private:
  const void* less_;
  bool (*call_)(const void*, std::size_t, std::size_t);
};

/// It takes linear time if the indices are in order already, and never allocates.
inline void sort_indices(std::span<std::size_t> indices, IndexOrder less) {
  std::size_t* const first = indices.data();
  std::size_t* const last = first + indices.size();
  if (!std::is_sorted(first, last, less)) std::sort(first, last, less);
}

/// The numbers below `count`, in the order of `less`.
inline std::vector<std::size_t> sorted_indices(std::size_t count, IndexOrder less) {
  std::vector<std::size_t> indices(count);
  for (std::size_t i = 0; i < count; ++i) indices[i] = i;
  sort_indices(indices, less);
  return indices;
}

}  // namespace gradsync::detail
