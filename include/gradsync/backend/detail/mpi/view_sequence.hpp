#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <span>

#include "gradsync/core/view.hpp"

namespace gradsync::detail {

/// The bytes `[begin, end)` of a `ViewSequence`.
struct ByteRange {
  std::size_t begin = 0;
  std::size_t end = 0;

  [[nodiscard]] std::size_t size() const noexcept { return end - begin; }
  [[nodiscard]] bool empty() const noexcept { return end == begin; }

  /// The `index`-th part of `length` bytes. Past the end it is empty.
  [[nodiscard]] ByteRange part(std::size_t index, std::size_t length) const noexcept {
    const std::size_t first = std::min(end, begin + (index * length));
    return {first, std::min(end, first + length)};
  }
};

/// Host views, addressed as one run of bytes. Looking up a range near the last one is O(1).
class ViewSequence {
 public:
  explicit ViewSequence(std::span<const View> views) noexcept : views_(views) {
    for (const View& view : views) bytes_ += view.bytes();
  }

  [[nodiscard]] ByteRange whole() const noexcept { return {0, bytes_}; }

  /// The address of a range that is not empty, or null if it spans several views.
  [[nodiscard]] std::byte* find(ByteRange range) noexcept {
    const std::span<std::byte> run = from(range.begin);
    return run.size() >= range.size() ? run.data() : nullptr;
  }

  void read(ByteRange range, std::byte* to) noexcept {
    visit(range, [&](std::byte* run, std::size_t done, std::size_t bytes) {
      std::memcpy(to + done, run, bytes);
    });
  }

  void write(ByteRange range, const std::byte* source) noexcept {
    visit(range, [&](std::byte* run, std::size_t done, std::size_t bytes) {
      std::memcpy(run, source + done, bytes);
    });
  }

 private:
  /// What is left, from `offset` on, of the view that holds it.
  std::span<std::byte> from(std::size_t offset) noexcept {
    while (offset < start_) start_ -= views_[--index_].bytes();
    while (offset >= start_ + views_[index_].bytes()) start_ += views_[index_++].bytes();
    const View& view = views_[index_];
    return std::span(static_cast<std::byte*>(view.data), view.bytes()).subspan(offset - start_);
  }

  template <class OnRun>
  void visit(ByteRange range, OnRun on_run) noexcept {
    for (std::size_t done = 0; done < range.size();) {
      const std::span<std::byte> run = from(range.begin + done);
      const std::size_t bytes = std::min(run.size(), range.size() - done);
      on_run(run.data(), done, bytes);
      done += bytes;
    }
  }

  std::span<const View> views_;
  std::size_t bytes_ = 0;
  std::size_t index_ = 0;
  std::size_t start_ = 0;  // of views_[index_]
};

}  // namespace gradsync::detail
