#pragma once

// With thousands of small tensors, most of the time for each goes to cache misses: PyTorch spreads
// a tensor and its autograd node over a dozen allocations, which a backward pass has long evicted.
// Asking for many at once lets the misses overlap.

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <cstdint>

namespace gradsync::detail::autograd {

/// The second level follows pointers in what the first has fetched.
enum class Level : std::uint8_t { objects, their_parts };

template <class T>
void prefetch(const T* object, std::size_t bytes = sizeof(T)) noexcept {
  constexpr std::size_t line = 64;
  const auto* const first = reinterpret_cast<const char*>(object);
  for (std::size_t offset = 0; offset < bytes; offset += line) __builtin_prefetch(first + offset);
  __builtin_prefetch(first + bytes - 1);
}

inline void prefetch(const at::Tensor& tensor, Level level) {
  if (!tensor.defined()) return;
  const c10::TensorImpl* const body = tensor.unsafeGetTensorImpl();
  if (level == Level::objects) return prefetch(body);
  prefetch(body->unsafe_storage().unsafeGetStorageImpl(), 48);
  const c10::VariableVersion& version = body->version_counter();
  // Its address is private, so it is read instead.
  if (version.enabled()) (void)version.current_version();
}

}  // namespace gradsync::detail::autograd
