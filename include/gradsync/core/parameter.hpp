#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <iterator>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "gradsync/core/view.hpp"

namespace gradsync {

/// A parameter's position in the list that the reducer was built from.
using ParamId = std::size_t;

using Shape = std::vector<std::int64_t>;

/// What a reducer refuses, on every rank, with a `ResourceError`.
namespace limits {
inline constexpr std::size_t parameters = std::size_t{1} << 24U;
inline constexpr std::size_t name_bytes = 4096;
inline constexpr std::size_t dimensions = 64;
inline constexpr std::size_t total_bytes = std::size_t{1} << 46U;
inline constexpr int ranks = 1 << 16;
inline constexpr std::size_t metrics = 64;
}  // namespace limits

/// All that gradsync knows of a parameter.
struct Parameter {
  std::string name;  ///< Unique, and the same on every rank.
  Shape shape;
  DType dtype = DType::f32;
  Memory memory = Memory::host;
  /// The values, contiguous. Only broadcasts, all-gathers, replica checks and optimizers need them.
  void* data = nullptr;
  /// The caller's own zeroed gradient memory, of the accumulation type, such as a part of a flat
  /// buffer. It is a stable place, reduced where it is. If null, the reducer provides the memory.
  void* gradient = nullptr;
  /// A frozen parameter has no gradient memory until it is unfrozen or gets a contribution.
  bool frozen = false;
  /// Where its gradient begins in `ReducerBase::block`, in elements. It is then a stable place, in
  /// the memory on which the backend is fastest. Use this or `gradient`, not both.
  std::optional<std::size_t> block_offset{};

  /// The number of elements.
  [[nodiscard]] std::size_t count() const noexcept {
    std::size_t product = 1;
    for (const std::int64_t extent : shape) product *= static_cast<std::size_t>(extent);
    return product;
  }

  /// The values as a view.
  [[nodiscard]] View values() const noexcept { return {data, count(), dtype, memory}; }
};

/// How a framework shows a parameter: `name()`, `shape()` (any range of integers) and `dtype()`.
/// `memory()`, `data()`, `gradient()`, `frozen()` and `block_offset()` are optional, and mean what
/// the members of `Parameter` mean. A view is read once, at construction.
template <class V>
concept ParameterView = requires(const V& view) {
  { view.name() } -> std::convertible_to<std::string_view>;
  {
    *std::begin(std::declval<const decltype(view.shape())&>())
  } -> std::convertible_to<std::int64_t>;
  { view.dtype() } -> std::same_as<DType>;
};

/// Reads a parameter view.
template <ParameterView V>
Parameter to_parameter(const V& view) {
  Parameter parameter{std::string(view.name()), {}, view.dtype()};
  for (const auto extent : view.shape()) {
    parameter.shape.push_back(static_cast<std::int64_t>(extent));
  }
  if constexpr (requires { view.memory(); }) parameter.memory = view.memory();
  if constexpr (requires { view.data(); }) parameter.data = view.data();
  if constexpr (requires { view.gradient(); }) parameter.gradient = view.gradient();
  if constexpr (requires { view.frozen(); }) parameter.frozen = view.frozen();
  if constexpr (requires { view.block_offset(); }) parameter.block_offset = view.block_offset();
  return parameter;
}

/// A constructor argument: a braced list of `Parameter`s, or a range of them or of parameter views.
struct ParameterList {
  std::vector<Parameter> items;

  ParameterList(std::initializer_list<Parameter> parameters) : items(parameters) {}
  ParameterList(std::vector<Parameter> parameters) : items(std::move(parameters)) {}

  template <class Range>
    requires requires(const Range& range) { std::begin(range); }
  ParameterList(const Range& range) {
    using Item = std::remove_cvref_t<decltype(*std::begin(range))>;
    static_assert(std::same_as<Item, Parameter> || ParameterView<Item>,
                  "gradsync: a parameter view needs const members name(), shape() and dtype()");
    if constexpr (std::same_as<Item, Parameter>) {
      items.assign(std::begin(range), std::end(range));
    } else if constexpr (ParameterView<Item>) {
      for (const auto& view : range) items.push_back(to_parameter(view));
    }
  }
};

}  // namespace gradsync
