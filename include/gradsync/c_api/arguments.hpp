#pragma once

// The checks of what a C caller passes: pointers, enumerators, and structs of another release.

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <memory>
#include <span>

#include "gradsync/c_api.h"
#include "gradsync/c_api/errors.hpp"
#include "gradsync/c_api/handle_tag.hpp"
#include "gradsync/core/parameter.hpp"

namespace gradsync::detail::c {

[[noreturn, gnu::cold]] inline void refuse_null(const char* name) {
  throw UsageError(cat("the argument ", quote(name), " is NULL."));
}

template <class T>
T& required(T* pointer, const char* name) {
  if (pointer == nullptr) refuse_null(name);
  if constexpr (requires { kind_of(pointer); }) {
    if (!is_handle(pointer)) {
      throw UsageError(cat("the argument ", quote(name), " is not a ", kind_of(pointer).name, "."));
    }
  }
  return *pointer;
}

/// An array, which may be NULL if it is empty.
template <class T>
std::span<T> array_of(T* first, std::size_t count, const char* name) {
  if (first == nullptr && count > 0) refuse_null(name);
  if (count > limits::total_bytes / sizeof(T)) {
    throw UsageError(cat("the argument ", quote(name), " has a length of ", count,
                         ", which no array has. Was it negative?"));
  }
  return {first, count};
}

/// One of a C enumeration that runs from 0 to `last`.
template <class Enum = int>
Enum choice(int value, int last, const char* name) {
  if (value < 0 || value > last) {
    throw UsageError(cat(quote(name), " is ", value, ", but must be from 0 to ", last, "."));
  }
  return static_cast<Enum>(value);
}

/// A struct's name, and the size that it had in its first release: the least that callers pass.
struct Abi {
  const char* name;
  std::size_t first_size;
};

// A new field goes at the end of its struct, and `last` stays what it is here. A struct has no
// padding at its end, so each new field changes its size.
#define GRADSYNC_C_STRUCT(type, last)                                                \
  constexpr Abi abi_of(const type* /*any*/) noexcept {                               \
    static_assert((offsetof(type, last) + sizeof(type::last)) % alignof(type) == 0); \
    return {#type, offsetof(type, last) + sizeof(type::last)};                       \
  }
GRADSYNC_C_STRUCT(gradsync_process_options, grace_seconds)
GRADSYNC_C_STRUCT(gradsync_gloo_options, network_interface)
GRADSYNC_C_STRUCT(gradsync_mpi_options, native_all_reduce)
GRADSYNC_C_STRUCT(gradsync_nccl_options, register_buffers)
GRADSYNC_C_STRUCT(gradsync_callbacks, destroy)
GRADSYNC_C_STRUCT(gradsync_parameter, block_offset)
GRADSYNC_C_STRUCT(gradsync_options, context)
GRADSYNC_C_STRUCT(gradsync_view, on_gpu)
GRADSYNC_C_STRUCT(gradsync_slot, ticket)
GRADSYNC_C_STRUCT(gradsync_report, last_rank_with_data)
GRADSYNC_C_STRUCT(gradsync_bucket_report, held_by)
GRADSYNC_C_STRUCT(gradsync_adamw_options, parameter_count)
GRADSYNC_C_STRUCT(gradsync_rule, fused)
GRADSYNC_C_STRUCT(gradsync_update_options, loss_scale)
GRADSYNC_C_STRUCT(gradsync_membership, joined_count)
GRADSYNC_C_STRUCT(gradsync_elastic_options, context)
#undef GRADSYNC_C_STRUCT

/// The `struct_size` of a caller's struct, if it is one that a release can have.
inline std::size_t checked_size(const void* given, Abi abi) {
  constexpr std::size_t largest = 4096;
  if (given == nullptr) throw UsageError(cat("a pointer to a ", abi.name, " is NULL."));
  std::size_t size = 0;
  std::memcpy(&size, given, sizeof(size));
  if (size < abi.first_size || size > largest) {
    throw UsageError(
        cat("a ", abi.name, " has a struct_size of ", size, ". Set it to sizeof(", abi.name, ")."));
  }
  return size;
}

/// Reads a struct of any release. Fields that the caller lacks are zero, and so must those be that
/// this library lacks.
template <class Struct>
Struct read_struct(const Struct* given) {
  const std::size_t size = checked_size(given, abi_of(given));
  const std::size_t known = std::min(size, sizeof(Struct));
  const auto* bytes = reinterpret_cast<const unsigned char*>(given);
  if (std::any_of(bytes + known, bytes + size, [](unsigned char byte) { return byte != 0; })) {
    throw UsageError(cat("a ", abi_of(given).name, " sets a field past its first ", known,
                         " bytes, which this library is too old to know. Install a later one."));
  }
  Struct result{};
  std::memcpy(&result, given, known);
  return result;
}

template <class Struct>
Struct read_options(const Struct* given) {
  return given == nullptr ? Struct{} : read_struct(given);
}

/// Fills a struct of any release with `make()`, which runs only if the struct is valid.
template <class Struct, class Make>
void fill_struct(Struct* given, Make make) {
  const std::size_t size = checked_size(given, abi_of(given));
  Struct result = make();
  result.struct_size = size;
  std::memset(given, 0, size);
  std::memcpy(given, &result, std::min(size, sizeof(Struct)));
}

/// The body of a function that makes a handle. `make()` returns a `std::unique_ptr`.
template <class Handle, class Make>
gradsync_status create(Handle** handle, const char* name, Make make) noexcept {
  return status_of([&] {
    required(handle, name) = nullptr;
    *handle = make().release();
  });
}

}  // namespace gradsync::detail::c
