#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <string>
#include <type_traits>
#include <vector>

#include "gradsync/detail/plan/model.hpp"
#include "gradsync/testing/detail/examiner.hpp"

namespace gradsync {
namespace detail {

/// `to_parameter` passes over an optional member that it cannot call, with no compile error.
template <class V>
void examine_optional_members(Examiner& examiner) {
  const auto seen = [&](const char* member, bool present, bool callable) {
    examiner.require(!present || callable, member,
                     " is ignored, because it is not a const member function with no arguments");
  };
  // clang-format off
  seen("memory", requires { &V::memory; }, requires(const V& view) { view.memory(); });
  seen("data", requires { &V::data; }, requires(const V& view) { view.data(); });
  seen("gradient", requires { &V::gradient; }, requires(const V& view) { view.gradient(); });
  seen("frozen", requires { &V::frozen; }, requires(const V& view) { view.frozen(); });
  // clang-format on
}

inline void examine_memory(Examiner& examiner, const std::vector<Parameter>& parameters) {
  struct Extent {
    std::uintptr_t begin;
    std::size_t bytes;
    std::string what;
  };
  std::vector<Extent> extents;
  for (const Parameter& parameter : parameters) {
    const std::size_t bytes = parameter.values().bytes();
    const auto note = [&](const void* data, const char* what) {
      if (data == nullptr || bytes == 0) return;
      extents.push_back(
          {reinterpret_cast<std::uintptr_t>(data), bytes, cat(what, quote(parameter.name))});
      examiner.require(extents.back().begin % size_of(parameter.dtype) == 0, extents.back().what,
                       " must be aligned for ", name_of(parameter.dtype));
    };
    note(parameter.data, "the values of ");
    note(parameter.gradient, "the gradient of ");
  }
  std::sort(extents.begin(), extents.end(),
            [](const Extent& a, const Extent& b) { return a.begin < b.begin; });
  for (std::size_t i = 1; i < extents.size(); ++i) {
    examiner.require(extents[i - 1].begin + extents[i - 1].bytes <= extents[i].begin,
                     extents[i - 1].what, " and ", extents[i].what,
                     " overlap. Is a shape or a dtype wrong, or a tied parameter listed twice?");
  }
}

/// `first` and `second` are two readings of the same views.
inline void examine_parameters(Examiner& examiner, const std::vector<Parameter>& first,
                               const std::vector<Parameter>& second) {
  examiner.rule("a view gives the same answers each time", [&] {
    for (std::size_t id = 0; id < first.size() && id < second.size(); ++id) {
      const Parameter& a = first[id];
      const Parameter& b = second[id];
      examiner.require(a.name == b.name && a.shape == b.shape && a.dtype == b.dtype &&
                           a.memory == b.memory && a.data == b.data && a.gradient == b.gradient &&
                           a.frozen == b.frozen && a.block_offset == b.block_offset,
                       quote(a.name), " changed. Does a member return a part of a temporary?");
    }
  });
  bool acceptable = false;
  examiner.rule("a reducer accepts the names, shapes and dtypes", [&] {
    examiner.require(!first.empty(), "there is no view to check");
    if (first.empty()) return;
    (void)Model(first, std::vector<DType>(first.size()), first.front().memory);
    acceptable = true;
  });
  if (!acceptable) return;
  examiner.rule("memory is aligned, and no two tensors overlap",
                [&] { examine_memory(examiner, first); });
  examiner.rule("gradient memory on the host is zeroed", [&] {
    for (const Parameter& parameter : first) {
      if (parameter.gradient == nullptr || parameter.memory != Memory::host) continue;
      const auto* bytes = static_cast<const std::byte*>(parameter.gradient);
      examiner.require(std::all_of(bytes, bytes + parameter.values().bytes(),
                                   [](std::byte byte) { return byte == std::byte{0}; }),
                       "that of ", quote(parameter.name), " is not");
    }
  });
}

}  // namespace detail

namespace testing {

/// Checks the range of parameter views that a reducer would be built from. It changes nothing.
template <class Range>
Report check_parameter_views(const Range& views) {
  detail::Examiner examiner;
  std::vector<Parameter> first;
  std::vector<Parameter> second;
  examiner.rule("every member can be read", [&] {
    detail::examine_optional_members<std::remove_cvref_t<decltype(*std::begin(views))>>(examiner);
    first = ParameterList(views).items;
    second = ParameterList(views).items;
  });
  detail::examine_parameters(examiner, first, second);
  return examiner.report();
}

}  // namespace testing
}  // namespace gradsync
