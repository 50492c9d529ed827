#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <functional>
#include <mutex>
#include <new>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "gradsync/backend/any.hpp"
#include "gradsync/core/parameter.hpp"

namespace gradsync::detail {

/// A backend under a deadline. It turns the first failure into one error that
/// names the step, the ranks and the parameters, tells the peers, and fails every later call.
class Channel {
 public:
  /// Collective.
  Channel(backend::Any backend, WaitOptions options)
      : backend_(std::move(backend)),
        watch_(std::move(options)),
        rank_(backend_.rank()),
        size_(backend_.size()) {
    watch_.describe_ = [this](const Activity& activity) { return describe(activity); };
    if (!(watch_.options().deadline > Seconds::zero())) {
      backend_.abort("its deadline is not positive");
      throw UsageError(cat("the deadline is ", watch_.options().deadline.count(),
                           " s, but it must be positive."));
    }
    if (size_ > limits::ranks) {
      throw ResourceError(cat(size_, " ranks are more than the limit of ", limits::ranks, "."));
    }
    guarded([&] { backend_.open(watch_); });
    device_ = &backend_.device();
    stream_ = backend_.stream();
  }
  Channel(const Channel&) = delete;
  Channel& operator=(const Channel&) = delete;

  [[nodiscard]] int rank() const noexcept { return rank_; }
  [[nodiscard]] int size() const noexcept { return size_; }
  [[nodiscard]] Device& device() const noexcept { return *device_; }
  /// The stream on which collectives are queued.
  [[nodiscard]] Stream stream() const noexcept { return stream_; }
  [[nodiscard]] bool moves_slices() const { return backend_.moves_slices(); }
  [[nodiscard]] const Watch& watch() const noexcept { return watch_; }

  /// Says what the next collectives are for, and whether a caller's thread waits for them.
  void begin(Activity activity) noexcept { watch_.activity_ = activity; }
  void set_on_caller_thread(bool on) noexcept { watch_.on_caller_thread_ = on; }
  /// Gives errors the names of a bucket's parameters.
  void name_buckets(std::function<std::vector<std::string>(std::size_t)> names) {
    bucket_names_ = std::move(names);
  }

  /// What the backend has sent in data collectives, in all and since the last `take_bytes`.
  [[nodiscard]] std::size_t total_bytes_sent() const { return backend_.total_bytes_sent(); }
  std::size_t take_bytes() {
    const std::size_t total = total_bytes_sent();
    return total - std::exchange(bytes_taken_, total);
  }

  void all_reduce(std::span<const View> views, double scale) {
    guarded([&] { backend_.all_reduce(views, scale, watch_); });
  }
  void reduce_scatter(View view, Bounds bounds, double scale) {
    guarded([&] { backend_.reduce_scatter(view, bounds, scale, watch_); });
  }
  void all_gather(View view, Bounds bounds) {
    guarded([&] { backend_.all_gather(view, bounds, watch_); });
  }
  void all_to_all(ConstView send, Bounds bounds, View receive) {
    guarded([&] { backend_.all_to_all(send, bounds, receive, watch_); });
  }
  void broadcast(View view, int root) {
    guarded([&] { backend_.broadcast(view, root, watch_); });
  }
  void combine_bits(std::span<std::uint64_t> words) {
    if (!words.empty()) guarded([&] { backend_.combine_bits(words, watch_); });
  }
  /// Throws if queued work has failed. `drain` waits for that work first.
  void check() {
    guarded([&] { backend_.check(watch_); });
  }
  void drain() {
    guarded([&] { backend_.drain(watch_); });
  }

  /// Collective. A `ResourceError` is this rank's alone, and leaves the channel usable.
  Buffer allocate(std::size_t bytes) {
    Buffer buffer;
    std::string refusal;
    guarded([&] {
      try {
        buffer = backend_.allocate(bytes, watch_);
      } catch (const ResourceError& error) {
        refusal = error.what();
      } catch (const std::bad_alloc&) {
        refusal = cat("could not allocate ", bytes, " bytes.");
      }
    });
    if (!refusal.empty()) throw ResourceError(refusal);
    return buffer;
  }

  /// Makes a wait that is going on, on any thread, throw `AbortedError`. Later waits do too.
  void cancel() noexcept { watch_.cancelled_ = true; }

  /// Fails the channel, unless it has failed, and tells the peers why. No collective may be
  /// running.
  void fail(const std::exception_ptr& error) noexcept {
    if (!record(error)) return;
    try {
      std::rethrow_exception(error);
    } catch (const std::exception& cause) {
      backend_.abort(cause.what());
    } catch (...) {
      backend_.abort("an exception was thrown");
    }
  }

  /// Tells the peers that this rank is gone, unless the channel has failed.
  void leave(const char* reason) noexcept {
    if (!failed()) backend_.abort(reason);
  }

  /// Fails the channel with an error that every rank is throwing, so that none needs to be told.
  template <class ErrorType>
  [[noreturn]] void fail_together(const ErrorType& error) {
    record(std::make_exception_ptr(error));
    throw error;
  }

  [[nodiscard]] bool failed() const noexcept { return failed_.load(std::memory_order_acquire); }

  void throw_if_failed() const {
    if (failed()) std::rethrow_exception(failure_);
  }

 private:
  bool record(const std::exception_ptr& error) noexcept {
    const std::scoped_lock lock(mutex_);
    if (failed()) return false;
    failure_ = error;
    failed_.store(true, std::memory_order_release);
    return true;
  }

  template <class Call>
  void guarded(Call call) {
    throw_if_failed();
    watch_.restart();
    try {
      call();
    } catch (...) {
      fail(explained());
      throw_if_failed();
    }
  }

  /// The exception in flight, with what this rank was doing.
  [[gnu::cold]] std::exception_ptr explained() {
    const Activity activity = watch_.activity();
    const std::string where = describe(activity);
    ErrorContext context{.parameters = names(activity)};
    if (activity.step != Activity::no_step) context.step = activity.step;
    const auto again = [&]<class ErrorType>(const ErrorType& error) {
      context.ranks = error.ranks();
      std::string text = cat(where, " on rank ", rank_, ": ", error.what());
      if (!text.ends_with('.')) text += '.';
      return std::make_exception_ptr(ErrorType(text, context));
    };
    try {
      throw;
    } catch (const TimeoutError& error) {
      context.ranks = error.ranks().empty() ? missing_ranks() : error.ranks();
      return std::make_exception_ptr(TimeoutError(timeout_text(where, context.ranks), context));
    } catch (const PeerError& error) {
      return again(error);
    } catch (const AbortedError& error) {
      return again(error);
    } catch (const MismatchError& error) {
      return again(error);
    } catch (const BackendError& error) {
      return again(error);
    } catch (...) {
      return std::current_exception();
    }
  }

  std::vector<int> missing_ranks() noexcept {
    try {
      return backend_.roll_call();
    } catch (...) {
      return {};  // the timeout is the error to report
    }
  }

  [[nodiscard]] std::string timeout_text(const std::string& where,
                                         std::span<const int> missing) const {
    const std::string who = missing.empty()
                                ? "the collective did not complete"
                                : cat(rank_list(missing), " (of ", size_, ") did not come");
    return cat(
        where, ": ", who, " within the deadline of ", watch_.options().deadline.count(),
        " s. Look at that side's log: every rank must finish the same number of steps. If it "
        "is only slow, raise the deadline.");
  }

  [[nodiscard]] std::vector<std::string> names(const Activity& activity) const {
    if (activity.bucket == Activity::no_bucket || !bucket_names_) return {};
    return bucket_names_(activity.bucket);
  }

  [[nodiscard]] std::string describe(const Activity& activity) const {
    std::string text = activity.step == Activity::no_step ? "" : cat("step ", activity.step, ", ");
    if (activity.bucket == Activity::no_bucket) return text + activity.what;
    return cat(text, "bucket ", activity.bucket, " (", name_list(names(activity)), ")");
  }

  backend::Any backend_;
  Watch watch_;
  int rank_;
  int size_;
  Device* device_ = nullptr;
  Stream stream_;
  std::function<std::vector<std::string>(std::size_t)> bucket_names_;
  std::size_t bytes_taken_ = 0;
  std::mutex mutex_;
  std::exception_ptr failure_;  ///< Written once, before `failed_`.
  std::atomic<bool> failed_ = false;
};

}  // namespace gradsync::detail
