#pragma once

#include <cstdint>
#include <exception>
#include <string>
#include <utility>

#include "gradsync/detail/comm/agreement.hpp"
#include "gradsync/detail/comm/stream_order.hpp"

namespace gradsync::detail {

/// What keeps `view` from being used on a device with `memory`, or nothing.
inline std::string obstacle_to_using(ConstView view, Memory memory) {
  if (view.count == 0) return {};
  if (view.data == nullptr) return "a null pointer";
  if (view.memory != memory) {
    return cat(name_of(view.memory), " memory, but the backend works on ", name_of(memory),
               " memory");
  }
  if (memory != Memory::host &&
      reinterpret_cast<std::uintptr_t>(view.data) % size_of(view.dtype) != 0) {
    return "memory that is not aligned to its elements, which a GPU needs";
  }
  return {};
}

/// The base of a class that works beside a reducer, on the caller's thread and its own channel.
class Companion {
 public:
  [[nodiscard]] const Channel& channel() const noexcept { return channel_; }

 protected:
  Companion(backend::Any backend, WaitOptions wait)
      : channel_(std::move(backend), std::move(wait)),
        streams_(channel_.device(), channel_.stream()) {}
  ~Companion() = default;

  /// Runs work that peers wait for, or that cannot be undone. If it throws, they are told.
  template <class Work>
  void or_fail(Work work) {
    try {
      work();
    } catch (...) {
      channel_.fail(std::current_exception());
      throw;
    }
  }

  /// For the derived destructor, which does not run when all ranks leave a constructor together.
  void tell_peers_if_unwinding(const char* reason) noexcept {
    if (std::uncaught_exceptions() > exceptions_) channel_.leave(reason);
  }

  Channel channel_;
  StreamOrder streams_;

 private:
  int exceptions_ = std::uncaught_exceptions();
};

}  // namespace gradsync::detail
