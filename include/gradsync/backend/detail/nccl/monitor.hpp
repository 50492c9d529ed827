#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <exception>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <utility>

#include "gradsync/backend/detail/local/peer_processes.hpp"
#include "gradsync/backend/detail/nccl/communicator.hpp"
#include "gradsync/core/start_thread.hpp"
#include "gradsync/device/cuda/replay_signals.hpp"

namespace gradsync::detail::gpu {

/// Gives queued collectives a deadline. NCCL has none, and the caller may be deep in a wait of its
/// own, so a thread watches the stream and aborts the communicator, which ends that wait. It does
/// the same when the work outlasts the process of a rank on this host.
class Monitor {
 public:
  Monitor(Communicator& communicator, ReplaySignals& replays, int device, WaitOptions options)
      : communicator_(communicator),
        replays_(replays),
        device_(device),
        options_(std::move(options)) {
    for (Mark& mark : marks_) mark.done = make_event();
    thread_ = start_thread([this] { run(); });
  }

  Monitor(const Monitor&) = delete;
  Monitor& operator=(const Monitor&) = delete;

  /// Returns once the queued work has run or is being aborted.
  ~Monitor() {
    {
      const std::scoped_lock lock(mutex_);
      closing_ = true;
    }
    wake_.notify_one();
    thread_.join();
  }

  void watch_processes(PeerProcesses processes) {
    const std::scoped_lock lock(mutex_);
    processes_ = std::move(processes);
  }

  /// For a wait on the host that began at `start`. Throws if it outlasts a rank's process.
  void check_processes(Clock::time_point start) {
    const std::scoped_lock lock(mutex_);
    processes_.check(start);
  }

  /// For an error of NCCL's, which names no rank. Throws `PeerError` if a rank's process has ended.
  void blame_ended_process() {
    const std::scoped_lock lock(mutex_);
    processes_.throw_if_any_ended();
  }

  /// Starts the deadline of all that is on `stream`, which runs after all that was tracked before.
  void track(Activity activity, Stream stream) {
    const std::scoped_lock lock(mutex_);
    if (open_ == marks_.size()) {
      const RelaxedCaptureMode relaxed;
      retire_finished();
    }
    if (open_ == 0) start_clock();
    // If the host is this far ahead, the last mark moves on and covers several collectives.
    if (open_ < marks_.size()) mark(open_++).activity = activity;
    check(cudaEventRecord(mark(open_ - 1).done.get(), native(stream)), "cudaEventRecord");
  }

  /// Whether all tracked work has run. If not, `watch` blames the oldest.
  bool idle(Watch& watch) {
    const RelaxedCaptureMode relaxed;
    const std::scoped_lock lock(mutex_);
    const std::size_t before = open_;
    if (!failed_) retire_finished();
    if (open_ < before) watch.restart();
    if (open_ > 0) watch.blame(mark(0).activity);
    return open_ == 0;
  }

  void throw_if_failed(Watch& watch) {
    if (!failed_.load(std::memory_order_acquire)) return;
    const std::scoped_lock lock(mutex_);
    if (open_ > 0) watch.blame(mark(0).activity);
    if (failure_) std::rethrow_exception(failure_);
    throw AbortedError("this rank gave up");
  }

  /// The rank whose end has failed the queued work, if that is what happened.
  [[nodiscard]] std::optional<Departure> departure() {
    const std::scoped_lock lock(mutex_);
    return departure_;
  }

  [[nodiscard]] bool failed() const noexcept { return failed_; }

  /// Has the communicator aborted, without waiting for that.
  void abort() noexcept {
    {
      const std::scoped_lock lock(mutex_);
      failed_ = true;
    }
    wake_.notify_one();
  }

 private:
  struct Mark {
    Owned<cudaEvent_t> done;
    Activity activity;
  };

  Mark& mark(std::size_t age) noexcept { return marks_[(oldest_ + age) % marks_.size()]; }

  void start_clock() noexcept {
    since_ = Clock::now();
    warned_ = false;
  }

  void check_communicator() {
    const ncclResult_t state = communicator_.state();
    if (is_error(state)) processes_.throw_if_any_ended();
    check(state, "a queued NCCL collective");
  }

  // A kernel that met an error ends like one that succeeded, so the state is read after the event.
  void retire_finished() {
    std::size_t finished = 0;
    while (finished < open_ && has_happened(mark(finished).done.get())) ++finished;
    check_communicator();
    if (finished == 0) return;
    oldest_ = (oldest_ + finished) % marks_.size();
    open_ -= finished;
    start_clock();
  }

  void run() noexcept {
    (void)cudaSetDevice(device_);
    const RelaxedCaptureMode relaxed;
    std::unique_lock lock(mutex_);
    while (!failed_ && !(closing_ && open_ == 0)) {
      wake_.wait_for(lock, std::chrono::milliseconds(closing_ ? 1 : 20));
      try {
        if (!failed_) inspect_replays(lock);
        if (!failed_ && open_ > 0) inspect(lock);
      } catch (const PeerError& error) {
        departure_ = Departure::from(error);
        failure_ = std::current_exception();
        failed_ = true;
      } catch (...) {
        failure_ = std::current_exception();
        failed_ = true;
      }
    }
    lock.unlock();
    if (!failed_) return;
    replays_.refuse();
    communicator_.abort();
  }

  // A loop that only replays makes no call that could throw, so the cause goes to the log.
  void inspect_replays(std::unique_lock<std::mutex>& lock) {
    const bool running = replays_.running();
    const unsigned ended = replays_.ended();
    const bool advanced = std::exchange(replays_ended_, ended) != ended;
    if (!running || advanced) replay_since_ = Clock::now();
    if (!running && !advanced) return;
    try {
      check_communicator();
      processes_.check(replay_since_);
      if (Clock::now() - replay_since_ > options_.deadline) {
        throw TimeoutError("the deadline passed");
      }
    } catch (const Error& error) {
      warn(lock,
           cat("the replay of a captured step has failed: ", error.what(),
               ". Every rank must replay it equally often. Its graph now ends in a CUDA error."));
      throw;
    }
  }

  void inspect(std::unique_lock<std::mutex>& lock) {
    retire_finished();
    if (open_ == 0) return;
    processes_.check(since_);
    const Seconds waited = Clock::now() - since_;
    if (waited > options_.deadline) throw TimeoutError("the deadline passed");
    if (warned_ || waited < options_.stall_warning) return;
    warned_ = true;
    const Activity activity = mark(0).activity;
    warn(lock, cat(activity.step == Activity::no_step ? "" : cat("step ", activity.step, ", "),
                   activity.bucket == Activity::no_bucket ? activity.what
                                                          : cat("bucket ", activity.bucket),
                   ": the GPU is still waiting for other ranks after ", waited.count(),
                   " s. The deadline is ", options_.deadline.count(), " s."));
  }

  void warn(std::unique_lock<std::mutex>& lock, const std::string& warning) {
    lock.unlock();
    try {
      Watch(options_).warn(warning);
    } catch (...) {  // a log that fails is no reason to stop training
    }
    lock.lock();
  }

  Communicator& communicator_;
  ReplaySignals& replays_;
  int device_;
  WaitOptions options_;

  std::mutex mutex_;
  std::condition_variable wake_;
  PeerProcesses processes_;
  std::array<Mark, 128> marks_;
  std::size_t oldest_ = 0;
  std::size_t open_ = 0;
  Clock::time_point since_;  ///< When the oldest mark became the oldest.
  Clock::time_point replay_since_ = Clock::now();
  unsigned replays_ended_ = 0;
  bool warned_ = false;
  bool closing_ = false;
  std::atomic<bool> failed_ = false;
  std::exception_ptr failure_;
  std::optional<Departure> departure_;
  std::thread thread_;
};

}  // namespace gradsync::detail::gpu
