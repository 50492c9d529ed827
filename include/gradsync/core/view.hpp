#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <memory>
#include <span>
#include <string_view>
#include <type_traits>

#include "gradsync/core/dtype.hpp"
#include "gradsync/core/errors.hpp"
#include "gradsync/detail/util/text.hpp"

namespace gradsync {

/// Where memory lives.
enum class Memory : std::uint8_t { host, cuda };

constexpr std::string_view name_of(Memory memory) noexcept {
  return memory == Memory::host ? "host" : "CUDA";
}

/// Teaches views a tensor type: specialise it with a static `view(tensor)` that returns a `View`
/// or a `ConstView`. Contiguous host containers need none.
template <class Tensor>
struct ViewAdapter {};

/// Contiguous elements that someone else owns. Use the aliases `View` and `ConstView`.
template <class Void>
class BasicView {
  template <class T>
  using Like = std::conditional_t<std::is_const_v<Void>, const T, T>;

 public:
  Void* data = nullptr;
  std::size_t count = 0;
  DType dtype = DType::f32;
  Memory memory = Memory::host;

  BasicView() = default;

  BasicView(Void* first, std::size_t elements, DType type, Memory where = Memory::host) noexcept
      : data(first), count(elements), dtype(type), memory(where) {}

  template <Element T>
    requires std::convertible_to<T*, Void*>
  BasicView(T* first, std::size_t elements, Memory where = Memory::host) noexcept
      : BasicView(first, elements, dtype_of<T>, where) {}

  template <class Other>
    requires(!std::same_as<Other, Void> && std::convertible_to<Other*, Void*>)
  BasicView(const BasicView<Other>& other) noexcept
      : BasicView(other.data, other.count, other.dtype, other.memory) {}

  /// From a `std::vector`, `std::array`, `std::span` or another contiguous host container.
  template <class Container>
    requires requires(Container& container) {
      { container.data() } -> std::convertible_to<Void*>;
      requires Element<std::remove_pointer_t<decltype(container.data())>>;
      container.size();
      { container.begin() } -> std::contiguous_iterator;  // a strided tensor has `data()` too
      requires !requires { ViewAdapter<std::remove_cvref_t<Container>>::view(container); };
    }
  BasicView(Container&& container) noexcept  // NOLINT(bugprone-forwarding-reference-overload)
      : BasicView(container.data(), static_cast<std::size_t>(container.size())) {}

  /// From a type that has a `ViewAdapter`.
  template <class Tensor>
    requires requires(Tensor& tensor) {
      { ViewAdapter<std::remove_cvref_t<Tensor>>::view(tensor).data } -> std::convertible_to<Void*>;
    }
  BasicView(Tensor&& tensor)  // NOLINT(bugprone-forwarding-reference-overload)
      : BasicView(ViewAdapter<std::remove_cvref_t<Tensor>>::view(tensor)) {}

  [[nodiscard]] std::size_t bytes() const noexcept { return count * size_of(dtype); }

  /// The `elements` that begin at `offset`. The range is not checked.
  [[nodiscard]] BasicView slice(std::size_t offset, std::size_t elements) const noexcept {
    return {static_cast<Like<std::byte>*>(data) + (offset * size_of(dtype)), elements, dtype,
            memory};
  }

  /// The same memory as elements of another type, as many as fit.
  [[nodiscard]] BasicView reinterpret(DType type) const noexcept {
    return {data, bytes() / size_of(type), type, memory};
  }

  /// The elements as `T`, in the view's own memory. Throws `UsageError` if they have another type.
  template <Element T>
  [[nodiscard]] std::span<Like<T>> as() const {
    if (dtype != dtype_of<T>) {
      throw UsageError(
          detail::cat("a view of ", name_of(dtype), " was read as ", name_of(dtype_of<T>), "."));
    }
    return {static_cast<Like<T>*>(data), count};
  }
};

using View = BasicView<void>;
using ConstView = BasicView<const void>;

/// Keeps someone's memory alive for as long as gradsync needs it.
using Owner = std::shared_ptr<const void>;

/// Memory from a device or a backend, freed with its last copy.
using Buffer = std::shared_ptr<void>;

/// A device's queue of work: `Stream(cuda_stream)`. `Stream()` is the default stream, and the host
/// ignores streams. A bare `0` does not convert.
class Stream {
 public:
  Stream() = default;
  template <class Handle>
  explicit Stream(Handle* handle) noexcept : handle_(handle) {}

  /// The native handle: `stream.as<cudaStream_t>()`.
  template <class Pointer>
  [[nodiscard]] Pointer as() const noexcept {
    return static_cast<Pointer>(handle_);
  }

  friend bool operator==(Stream, Stream) = default;

 private:
  void* handle_ = nullptr;
};

namespace detail {

inline std::size_t total_bytes(std::span<const View> views) noexcept {
  std::size_t total = 0;
  for (const View& view : views) total += view.bytes();
  return total;
}

}  // namespace detail
}  // namespace gradsync
