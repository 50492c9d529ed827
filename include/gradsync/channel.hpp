#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <new>
#include <span>
#include <string>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include "gradsync/backend/any.hpp"
#include "gradsync/core/parameter.hpp"
#include "gradsync/detail/comm/home_process.hpp"
#include "gradsync/detail/util/keep_for_good.hpp"

namespace gradsync::backend {

/// A backend under a deadline: what a reducer makes its collectives on, and what an adapter can
/// make its own on. `CollectiveBackend` has the contracts of the collectives. A call that breaks
/// one throws `UsageError` and sends nothing, as does a collective on a reducer's channel between
/// a step's first launch and its end.
///
/// The first failure becomes one error that names the step, the ranks and the parameters. The
/// channel tells the peers of it, and throws it again from every later call. In a forked child
/// a collective throws `UsageError`, and nothing reaches the peers.
class Channel {
 public:
  /// Collective.
  Channel(backend::Any backend, WaitOptions options)
      : backend_(std::move(backend)),
        watch_(std::move(options)),
        rank_(backend_.rank()),
        size_(backend_.size()) {
    watch_.describe_ = [this](const detail::Activity& activity) { return describe(activity); };
    if (!(watch_.options().deadline > Seconds::zero())) {
      backend_.abort("its deadline is not positive");
      throw UsageError(detail::cat("the deadline is ", watch_.options().deadline.count(),
                                   " s, but it must be positive."));
    }
    if (size_ > limits::ranks) {
      throw ResourceError(
          detail::cat(size_, " ranks are more than the limit of ", limits::ranks, "."));
    }
    guarded([&] { backend_.open(watch_); });
    device_ = &backend_.device();
    stream_ = backend_.stream();
  }
  Channel(const Channel&) = delete;
  Channel& operator=(const Channel&) = delete;
  ~Channel() {
    if (inherited()) detail::keep_for_good(std::make_shared<backend::Any>(std::move(backend_)));
  }

  [[nodiscard]] int rank() const noexcept { return rank_; }
  [[nodiscard]] int size() const noexcept { return size_; }
  [[nodiscard]] Device& device() const noexcept { return *device_; }
  /// The stream on which collectives are queued.
  [[nodiscard]] Stream stream() const noexcept { return stream_; }
  [[nodiscard]] bool moves_slices() const { return backend_.moves_slices(); }
  /// What the backend has sent in data collectives so far.
  [[nodiscard]] std::size_t total_bytes_sent() const { return backend_.total_bytes_sent(); }

  /// Says what the next collectives are for, as `{"the metrics", step}`. Errors repeat it, so the
  /// text must stay alive.
  void label(detail::Activity activity) noexcept { watch_.blame(activity); }
  /// Sends a warning to the log of `WaitOptions`.
  void warn(std::string_view message) const { watch_.warn(message); }

  void all_reduce(std::span<const View> views, double scale) {
    for (const View& view : views) {
      require(is_floating(view.dtype) && view.dtype == views.front().dtype,
              "all_reduce needs views of one floating-point type");
    }
    collective([&] { backend_.all_reduce(views, scale, watch_); });
  }
  void reduce_scatter(View view, Bounds bounds, double scale) {
    require(is_floating(view.dtype), "reduce_scatter needs a floating-point type");
    require_slices(view, bounds);
    collective([&] { backend_.reduce_scatter(view, bounds, scale, watch_); });
  }
  void all_gather(View view, Bounds bounds) {
    require_slices(view, bounds);
    collective([&] { backend_.all_gather(view, bounds, watch_); });
  }
  void all_to_all(ConstView send, Bounds bounds, View receive) {
    require_slices(send, bounds);
    require(receive.bytes() >= slice_of(send, bounds, rank_).bytes() * (bounds.size() - 1),
            "all_to_all has too little room to receive in");
    collective([&] { backend_.all_to_all(send, bounds, receive, watch_); });
  }
  void broadcast(View view, int root) {
    require(root >= 0 && root < size_, "the root of a broadcast must be one of the ranks");
    collective([&] { backend_.broadcast(view, root, watch_); });
  }
  void combine_bits(std::span<std::uint64_t> words) {
    if (!words.empty()) collective([&] { backend_.combine_bits(words, watch_); });
  }
  /// Throws if queued work has failed. `drain` waits for that work first.
  void check() {
    unless_deferred([&] { backend_.check(watch_); });
  }
  void drain() {
    if (size_ > 1) home_.refuse_if_forked();
    unless_deferred([&] { backend_.drain(watch_); });
  }

  /// Collective. A `ResourceError` is this rank's alone, and leaves the channel usable.
  Buffer allocate(std::size_t bytes) {
    Buffer buffer;
    std::string refusal;
    collective([&] {
      try {
        buffer = backend_.allocate(bytes, watch_);
      } catch (const ResourceError& error) {
        refusal = error.what();
      } catch (const std::bad_alloc&) {
        refusal = detail::cat("could not allocate ", bytes, " bytes.");
      }
    });
    if (!refusal.empty()) throw ResourceError(refusal);
    return buffer;
  }

  /// Fails the channel, unless it has failed, and tells the peers why. No collective may be
  /// running.
  void fail(const std::exception_ptr& error) noexcept {
    if (!record(error) || inherited()) return;
    try {
      std::rethrow_exception(error);
    } catch (const std::exception& cause) {
      backend_.abort(cause.what());
    } catch (...) {
      backend_.abort("an exception was thrown");
    }
  }

  /// Runs work that the peers wait for, or that cannot be undone. If it throws, the channel fails.
  template <class Work>
  void fail_if_throws(Work work) {
    try {
      work();
    } catch (...) {
      fail(std::current_exception());
      throw;
    }
  }

  /// Tells the peers that this rank is gone, unless the channel has failed. They can still
  /// complete the collectives that this rank has completed.
  void leave(const char* reason) noexcept {
    if (!failed() && !inherited()) backend_.abort(reason);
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
  friend struct detail::ChannelControl;
  using Activity = detail::Activity;

  /// Whether this is a forked child's copy of a channel that has peers.
  [[nodiscard]] bool inherited() const noexcept { return size_ > 1 && home_.forked(); }

  bool record(const std::exception_ptr& error) noexcept {
    const std::scoped_lock lock(mutex_);
    if (failed()) return false;
    failure_ = error;
    failed_.store(true, std::memory_order_release);
    return true;
  }

  void require(bool holds, const char* rule) const {
    if (holds) return;
    throw_if_failed();
    throw UsageError(detail::cat(describe(watch_.activity()), ": ", rule, "."));
  }

  void require_slices(ConstView view, Bounds bounds) const {
    require(detail::bounds_fit(view, bounds, size_),
            "bounds must ascend from 0 within the view, and be one more than there are ranks");
    require(moves_slices(), "this backend has no reduce_scatter, all_gather and all_to_all");
  }

  template <class Call>
  void collective(Call call) {
    if (size_ > 1) home_.refuse_if_forked();
    if (reserved_ && sender_ != std::this_thread::get_id()) {
      throw_if_failed();
      throw UsageError("the reducer is using its channel. Make the collective between steps.");
    }
    guarded(call);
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

  template <class Call>
  void unless_deferred(Call call) {
    try {
      guarded(call);
    } catch (const Error&) {
      if (!defers_failure_) throw;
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
      std::string text = detail::cat(where, " on rank ", rank_, ": ", error.what());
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
    } catch (const ResourceError& error) {
      return again(error);
    } catch (const std::bad_alloc&) {
      return again(ResourceError("the host is out of memory"));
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
    const std::string who =
        missing.empty() ? "the collective did not complete"
                        : detail::cat(detail::rank_list(missing), " (of ", size_, ") did not come");
    return detail::cat(
        where, ": ", who, " within the deadline of ", watch_.options().deadline.count(),
        " s. Look at that side's log: every rank must finish the same number of steps. If it "
        "is only slow, raise the deadline.");
  }

  [[nodiscard]] std::vector<std::string> names(const Activity& activity) const {
    if (activity.bucket == Activity::no_bucket || !bucket_names_) return {};
    return bucket_names_(activity.bucket);
  }

  [[nodiscard]] std::string describe(const Activity& activity) const {
    std::string text =
        activity.step == Activity::no_step ? "" : detail::cat("step ", activity.step, ", ");
    if (activity.bucket == Activity::no_bucket) return text + activity.what;
    return detail::cat(text, "bucket ", activity.bucket, " (", detail::name_list(names(activity)),
                       ")");
  }

  backend::Any backend_;
  detail::HomeProcess home_;
  Watch watch_;
  int rank_;
  int size_;
  Device* device_ = nullptr;
  Stream stream_;
  std::function<std::vector<std::string>(std::size_t)> bucket_names_;
  std::mutex mutex_;
  std::exception_ptr failure_;  ///< Written once, before `failed_`.
  std::atomic<bool> failed_ = false;
  std::atomic<bool> defers_failure_ = false;
  std::atomic<bool> reserved_ = false;
  std::atomic<std::thread::id> sender_;
};

}  // namespace gradsync::backend

namespace gradsync::detail {

using backend::Channel;

/// The calls by which a reducer sets up and stops its own channel.
struct ChannelControl {
  /// Gives errors the names of a bucket's parameters.
  static void name_buckets(Channel& channel,
                           std::function<std::vector<std::string>(std::size_t)> names) {
    channel.bucket_names_ = std::move(names);
  }
  /// Null unless the backend shares memory within hosts.
  static HostLevel* host_level(Channel& channel) { return channel.backend_.host_level(); }
  /// Runs `call(watch)` as a collective of the channel's.
  template <class Call>
  static void collective(Channel& channel, Call call) {
    channel.collective([&] { call(channel.watch_); });
  }
  /// While a step has the channel reserved, only the thread that is its sender may use it.
  static void set_reserved(Channel& channel, bool on) noexcept { channel.reserved_ = on; }
  static void set_sender(Channel& channel, std::thread::id id) noexcept { channel.sender_ = id; }
  /// Only a caller's thread may run `WaitOptions::interrupted`.
  static void set_on_caller_thread(Channel& channel, bool on) noexcept {
    channel.watch_.on_caller_thread_ = on;
  }
  /// For a job that may lose ranks: from now on only a collective and the end of a step throw the
  /// channel's failure. So a backward pass runs to its end, and a result stays readable.
  static void defer_failure(Channel& channel) noexcept { channel.defers_failure_ = true; }
  static bool defers_failure(const Channel& channel) noexcept { return channel.defers_failure_; }
  /// Whether a call that needs no peer must throw.
  static bool stops_calls(const Channel& channel) noexcept {
    return channel.failed() && !channel.defers_failure_;
  }
  static void throw_unless_deferred(const Channel& channel) {
    if (stops_calls(channel)) channel.throw_if_failed();
  }
  /// Makes a wait that is going on, on any thread, throw `AbortedError`. Later waits do too.
  static void cancel(Channel& channel) noexcept { channel.watch_.cancelled_ = true; }
};

}  // namespace gradsync::detail
