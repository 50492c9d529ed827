#pragma once

// C compilers only warn of a handle of the wrong kind, and ctypes does not even that. So each
// handle begins with a number that says what it is.

#include <cstdint>
#include <cstring>

#include "gradsync/c_api.h"

namespace gradsync::detail::c {

struct HandleKind {
  const char* name;
  std::uint64_t tag;
};

constexpr HandleKind kind_of(const gradsync_backend* /*any*/) noexcept {
  return {"gradsync_backend", 0x9d3c'51e7'b24a'6f01};
}
constexpr HandleKind kind_of(const gradsync_model* /*any*/) noexcept {
  return {"gradsync_model", 0x9d3c'51e7'b24a'6f02};
}
constexpr HandleKind kind_of(const gradsync_reducer* /*any*/) noexcept {
  return {"gradsync_reducer", 0x9d3c'51e7'b24a'6f03};
}
constexpr HandleKind kind_of(const gradsync_optimizer* /*any*/) noexcept {
  return {"gradsync_optimizer", 0x9d3c'51e7'b24a'6f04};
}
constexpr HandleKind kind_of(const gradsync_elastic_group* /*any*/) noexcept {
  return {"gradsync_elastic_group", 0x9d3c'51e7'b24a'6f05};
}
constexpr HandleKind kind_of(const gradsync_elastic* /*any*/) noexcept {
  return {"gradsync_elastic", 0x9d3c'51e7'b24a'6f06};
}

/// False for NULL, and for a pointer to anything else.
template <class Handle>
bool is_handle(const Handle* handle) noexcept {
  if (handle == nullptr) return false;
  std::uint64_t tag = 0;
  std::memcpy(&tag, static_cast<const void*>(handle), sizeof(tag));
  return tag == kind_of(handle).tag;
}

}  // namespace gradsync::detail::c
