#pragma once

// How kernels touch memory. The intrinsics fix the width and the address space of each access,
// which the compiler cannot infer for pointers that come out of a table.

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "gradsync/device/cuda/runtime.hpp"
#include "gradsync/device/element.hpp"

#define GRADSYNC_DEVICE __device__ __forceinline__
#ifdef __CUDA_ARCH__
#define GRADSYNC_UNROLL _Pragma("unroll")
#else
#define GRADSYNC_UNROLL
#endif

namespace gradsync::detail::gpu {

inline constexpr unsigned vector_bytes = 16;

/// Values in registers. Device code cannot call the members of `std::array`.
template <class T, std::size_t N>
struct Array {
  T items[N];  // NOLINT(modernize-avoid-c-arrays)
  GRADSYNC_ELEMENT T& operator[](std::size_t i) { return items[i]; }
  GRADSYNC_ELEMENT const T& operator[](std::size_t i) const { return items[i]; }
};

template <std::size_t Bytes>
using Word = std::conditional_t<
    Bytes == 1, unsigned char,
    std::conditional_t<
        Bytes == 2, unsigned short,
        std::conditional_t<Bytes == 4, unsigned, std::conditional_t<Bytes == 8, uint2, uint4>>>>;

/// One access of `sizeof(T)` bytes, to an address that is a multiple of that.
template <class T>
GRADSYNC_DEVICE T load(const void* address) {
  static_assert(sizeof(Word<sizeof(T)>) == sizeof(T));
  return same_bits<T>(__ldca(static_cast<const Word<sizeof(T)>*>(address)));
}

template <class T>
GRADSYNC_DEVICE void store(void* address, T value) {
  static_assert(sizeof(Word<sizeof(T)>) == sizeof(T));
  __stwb(static_cast<Word<sizeof(T)>*>(address), same_bits<Word<sizeof(T)>>(value));
}

GRADSYNC_ELEMENT bool is_aligned(const void* address, std::size_t bytes) {
  return (reinterpret_cast<std::uintptr_t>(address) & (bytes - 1)) == 0;
}

/// The elements of one 16-byte access.
template <class T>
inline constexpr unsigned lanes = vector_bytes / sizeof(T);
template <class T>
using Vector = Array<T, lanes<T>>;

/// The first elements at `address`, of which `count` exist, then zeros: in one access if it can.
template <class T, unsigned N = lanes<T>>
GRADSYNC_DEVICE Array<T, N> load_some(const T* address, std::size_t count) {
  if (count >= N && is_aligned(address, N * sizeof(T))) return load<Array<T, N>>(address);
  Array<T, N> values{};
  GRADSYNC_UNROLL
  for (unsigned i = 0; i < N; ++i) {
    if (i < count) values[i] = load<T>(address + i);
  }
  return values;
}

template <class T, std::size_t N>
GRADSYNC_DEVICE void store_some(T* address, std::size_t count, Array<T, N> values) {
  if (count >= N && is_aligned(address, sizeof(values))) return store(address, values);
  GRADSYNC_UNROLL
  for (unsigned i = 0; i < N; ++i) {
    if (i < count) store(address + i, values[i]);
  }
}

/// `visit_floating`, for device code.
template <class Visit>
GRADSYNC_DEVICE void with_floating(DType dtype, Visit visit) {
  switch (dtype) {
    case DType::f64: return visit(double{});
    case DType::f16: return visit(Half{});
    case DType::bf16: return visit(BFloat16{});
    default: return visit(float{});
  }
}

}  // namespace gradsync::detail::gpu
