#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "gradsync/c_api.h"
#include "gradsync/core/backend.hpp"
#include "gradsync/core/parameter.hpp"
#include "gradsync/device/host/device.hpp"

/// A watch, and the failure that waits for its callback to return.
struct gradsync_watch {
  gradsync::Watch& watch;
  std::exception_ptr failure{};
};

namespace gradsync::detail::c {

/// A C caller's callbacks, which a backend handle and its reducer own together.
class Callbacks {
 public:
  explicit Callbacks(const gradsync_callbacks& given) : table(given) {
    if (given.size < 1 || given.size > limits::ranks || given.rank < 0 ||
        given.rank >= given.size) {
      throw UsageError(cat("the callbacks are for rank ", given.rank, " of ", given.size,
                           ", but a group has 1 to ", limits::ranks, " ranks, counted from 0."));
    }
    if (!given.all_reduce || !given.broadcast || !given.combine_bits) {
      throw UsageError("the callbacks need all_reduce, broadcast and combine_bits.");
    }
    if (!given.reduce_scatter != !given.all_gather || !given.all_gather != !given.all_to_all) {
      throw UsageError(
          "the callbacks need all of reduce_scatter, all_gather and all_to_all, or none.");
    }
  }
  Callbacks(const Callbacks&) = delete;
  Callbacks& operator=(const Callbacks&) = delete;
  ~Callbacks() {
    if (table.destroy != nullptr) table.destroy(table.context);
  }

  const gradsync_callbacks table;
  std::atomic<bool> in_use = false;
};

/// The backend on them. It does the scaling, so that theirs are plain sums.
class CallbackBackend {
 public:
  explicit CallbackBackend(const std::shared_ptr<Callbacks>& callbacks) : table_(callbacks->table) {
    if (callbacks->in_use.exchange(true)) {
      throw UsageError(
          "these callbacks are in use by a reducer. Give each reducer callbacks "
          "with connections of their own.");
    }
    use_ = Owner(callbacks.get(), [callbacks](const void* /*same*/) { callbacks->in_use = false; });
  }

  [[nodiscard]] int rank() const noexcept { return table_.rank; }
  [[nodiscard]] int size() const noexcept { return table_.size; }
  [[nodiscard]] static Device& device() { return host_device(); }
  [[nodiscard]] bool moves_slices() const noexcept { return table_.all_gather != nullptr; }

  void all_reduce(std::span<const View> views, double scale, Watch& watch) {
    for (const View& view : views) {
      if (view.count == 0) continue;
      scaled(view, view, scale, [&] {
        call("all_reduce", table_.all_reduce, watch, view.data, view.count, dtype(view));
      });
    }
  }

  void reduce_scatter(View view, Bounds bounds, double scale, Watch& watch) {
    scaled(view, slice_of(view, bounds, rank()), scale, [&] {
      call("reduce_scatter", table_.reduce_scatter, watch, view.data, bounds.data(), dtype(view));
    });
  }

  void all_gather(View view, Bounds bounds, Watch& watch) {
    call("all_gather", table_.all_gather, watch, view.data, bounds.data(), dtype(view));
  }

  void all_to_all(ConstView send, Bounds bounds, View receive, Watch& watch) {
    call("all_to_all", table_.all_to_all, watch, send.data, bounds.data(), receive.data,
         dtype(send));
  }

  void broadcast(View view, int root, Watch& watch) {
    call("broadcast", table_.broadcast, watch, view.data, view.bytes(), root);
  }

  void combine_bits(std::span<std::uint64_t> words, Watch& watch) {
    call("combine_bits", table_.combine_bits, watch, words.data(), words.size());
  }

  void abort(std::string_view reason) const noexcept {
    if (table_.abort == nullptr || !use_) return;
    try {
      table_.abort(table_.context, std::string(reason).c_str());
    } catch (const std::bad_alloc&) {
      table_.abort(table_.context, "the host is out of memory");
    }
  }

 private:
  static int dtype(ConstView view) noexcept { return static_cast<int>(view.dtype); }

  /// A sum of fp16 values could overflow, so those are scaled before it.
  template <class Sum>
  static void scaled(View input, View result, double scale, Sum sum) {
    const bool before = input.dtype == DType::f16;
    if (scale != 1 && before) device().transfer({input, input, scale}, {});
    sum();
    if (scale != 1 && !before) device().transfer({result, result, scale}, {});
  }

  template <class Callback, class... Arguments>
  void call(const char* name, Callback callback, Watch& watch, Arguments... arguments) {
    gradsync_watch shown{watch};
    const int result = callback(table_.context, arguments..., &shown);
    if (shown.failure) std::rethrow_exception(shown.failure);
    if (result != 0) throw BackendError(cat("the callback ", name, " returned ", result));
  }

  gradsync_callbacks table_;
  Owner use_;
};

static_assert(SlicingBackend<CallbackBackend>);

}  // namespace gradsync::detail::c
