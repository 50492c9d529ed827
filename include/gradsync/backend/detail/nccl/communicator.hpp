#pragma once

#include <nccl.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <span>
#include <thread>
#include <utility>
#include <vector>

#include "gradsync/backend/detail/nccl/calls.hpp"
#include "gradsync/backend/detail/nccl/config.hpp"
#include "gradsync/backend/detail/worker.hpp"
#include "gradsync/core/watch.hpp"
#include "gradsync/detail/util/keep_for_good.hpp"

namespace gradsync::detail::gpu {

/// Polls until `done()`. It spins for a moment, since most waits are short, and then sleeps.
template <class Done>
void poll(const Done& done) {
  const auto start = Clock::now();
  while (!done()) {
    const auto waited = Clock::now() - start;
    if (waited < std::chrono::microseconds(200)) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(
          std::min<Clock::duration>(waited / 64, std::chrono::milliseconds(1)));
    }
  }
}

/// The same under a deadline, at which it throws.
template <class Done>
void poll(Watch& watch, const Done& done) {
  poll([&] {
    if (done()) return true;
    watch.check();
    return false;
  });
}

/// The same for `limit` at most.
template <class Done>
void poll_for(Seconds limit, const Done& done) {
  const auto start = Clock::now();
  poll([&] { return done() || Clock::now() - start > limit; });
}

/// An NCCL communicator whose calls have a deadline, and that any thread can abort.
///
/// One worker thread makes the calls while the caller waits for it. So they reach NCCL in the
/// callers' order, and never join a group that another library has open on the caller's thread.
/// NCCL_COMM_BLOCKING overrides what we ask for, so any call may block or return `ncclInProgress`.
class Communicator {
 public:
  explicit Communicator(int device, NcclConfig config = NcclConfig())
      : shared_(std::make_shared<Shared>(device, std::move(config))) {}
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  ~Communicator() {
    abort();
    if (releaser_.joinable()) releaser_.detach();
  }

  void create(const ncclUniqueId& id, int rank, int size, Watch& watch) {
    run("ncclCommInitRank", watch, [id, rank, size](Shared& shared) {
      ncclConfig_t config = shared.config.get();
      // NCCL stores the handle before it waits for the peers, which lets us abort that wait.
      const ncclResult_t result = ncclCommInitRankConfig(&shared.handle, size, id, rank, &config);
      return is_error(result) ? result : shared.await_progress(shared.handle);
    });
  }

  /// Makes this a copy of the caller's communicator, with its configuration. Under `splitShare`,
  /// aborting the copy aborts the parent too. NCCL cannot be asked whether that option is set, so
  /// the copy avoids an abort until it has kernels that need one.
  void split(ncclComm_t parent, int rank, Watch& watch) {
    shared_->avoid_abort = true;
    run("ncclCommSplit", watch, [parent, rank](Shared& shared) {
      const auto child = std::make_shared<ncclComm_t>();
      keep_for_good(child);  // a thread of NCCL's may fill it in after we have given up
      ncclResult_t result = ncclCommSplit(parent, 0, rank, child.get(), nullptr);
      while (!is_error(result) && std::atomic_ref(*child).load() == nullptr) {
        result = shared.await_progress(parent);
      }
      if (is_error(result)) return result;
      std::atomic_ref(shared.handle).store(*child);
      return shared.await_progress(parent);
    });
  }

  /// Issues `calls` as one group. When it returns, the group's kernels are on `stream`.
  void group(const char* name, std::span<const NcclCall> calls, Stream stream, Watch& watch) {
    require_open();  // or the worker may still be reading the last calls
    shared_->calls.assign(calls.begin(), calls.end());
    shared_->stream = native(stream);
    shared_->avoid_abort = false;
    run(name, watch, [](Shared& shared) {
      return shared.await_completion(issue_group(shared.calls, shared.handle, shared.stream));
    });
  }

  [[nodiscard]] void* register_memory(void* data, std::size_t bytes, Watch& watch) {
    run("ncclCommRegister", watch, [data, bytes](Shared& shared) {
      return shared.await_completion(
          ncclCommRegister(shared.handle, data, bytes, &shared.registration));
    });
    return shared_->registration;
  }

  /// Unlike the calls above, it may come from any thread at any time.
  void deregister(void* registration, Seconds deadline) noexcept {
    try {
      Watch watch({.deadline = deadline});
      perform(watch, [registration](Shared& shared) {
        (void)shared.await_completion(ncclCommDeregister(shared.handle, registration));
      });
    } catch (...) {  // freeing the communicator drops its registrations
    }
  }

  /// Success, `ncclInProgress` or an asynchronous error. It does not wait for a call that blocks.
  [[nodiscard]] ncclResult_t state() noexcept {
    const std::scoped_lock lock(shared_->mutex);
    if (shared_->phase == Phase::releasing) return ncclInvalidUsage;
    // On a non-blocking communicator the query joins NCCL's helper thread. That would race with a
    // call that is just starting the thread.
    if (shared_->non_blocking && shared_->worker.busy()) return ncclInProgress;
    return state_of(shared_->handle);
  }

  /// Begins to end the call and the kernels that are running or queued, and to free the
  /// communicator.
  void abort() noexcept { release(/*orderly=*/false); }

  /// Begins to free the communicator, once what this rank has sent has reached its peers.
  void close() noexcept { release(/*orderly=*/true); }

  /// After `abort`: waits for a call that was given up, which may still use the caller's memory.
  void await_call(Seconds patience) const noexcept {
    poll_for(patience, [&] { return !shared_->worker.busy(); });
  }

  [[nodiscard]] bool released() const noexcept { return shared_->released; }

  /// Waits for `abort` or `close` to end. Call it on their thread, or after joining that thread.
  void await_release(Seconds patience) noexcept {
    if (!releaser_.joinable()) return;
    poll_for(patience, [&] { return released(); });
    if (released()) releaser_.join();
  }

 private:
  enum class Phase : std::uint8_t { open, call_given_up, releasing };

  /// What the worker and the releasing thread use. Both may outlive the `Communicator`.
  struct Shared {
    Shared(int index, NcclConfig wanted)
        : device(index), config(std::move(wanted)), non_blocking(config.get().blocking == 0) {}

    /// Polls until `polled` has no call in progress, or until our caller has given up.
    ncclResult_t await_progress(ncclComm_t polled) noexcept {
      ncclResult_t state = ncclInProgress;
      poll([&] {
        const std::scoped_lock lock(mutex);
        state = phase == Phase::open ? state_of(polled) : ncclInvalidUsage;
        return state != ncclInProgress;
      });
      return state;
    }

    ncclResult_t await_completion(ncclResult_t returned) noexcept {
      if (returned != ncclInProgress) return returned;
      non_blocking = true;
      return await_progress(handle);
    }

    void free_handle(bool orderly) noexcept {
      const auto idle = [&] { return !worker.busy(); };
      const auto current = [&] { return std::atomic_ref(handle).load(); };
      poll_for(Seconds(0.1), idle);
      poll([&] { return idle() || (current() != nullptr && !avoid_abort); });
      if (!idle() && current() != nullptr) {
        // In a group, an abort raises the flag that ends the blocked call at once, and frees the
        // communicator only when the group ends. ncclCommRevoke would lower the flag again, and
        // needs a communicator whose set-up has got far enough.
        (void)ncclGroupStart();
        (void)ncclCommAbort(current());
        poll(idle);
        (void)ncclGroupEnd();
      } else if (current() != nullptr) {
        (void)(orderly || avoid_abort ? finalize_and_destroy(handle) : ncclCommAbort(handle));
      }
    }

    int device;
    NcclConfig config;
    ncclComm_t handle = nullptr;
    std::mutex mutex;  ///< For changes of `phase` and queries. No call that blocks holds it.
    std::atomic<Phase> phase = Phase::open;
    std::atomic<bool> non_blocking;
    /// Free it without `ncclCommAbort`. See `split`.
    std::atomic<bool> avoid_abort = false;
    std::atomic<bool> released = false;

    // The arguments and results of the worker's job.
    std::vector<NcclCall> calls;
    cudaStream_t stream = nullptr;
    void* registration = nullptr;
    ncclResult_t result = ncclSuccess;
    Worker worker;
  };

  template <class Call>
  void run(const char* name, Watch& watch, Call call) {
    perform(watch, [call](Shared& shared) { shared.result = call(shared); });
    check(shared_->result, name);
  }

  template <class Job>
  void perform(Watch& watch, Job job) {
    Shared& shared = *shared_;
    const auto start = [&] {
      const std::scoped_lock lock(shared.mutex);
      require_open();
      if (shared.worker.busy()) return false;
      shared.worker.start([&shared, job] {
        (void)cudaSetDevice(shared.device);
        const RelaxedCaptureMode relaxed;
        job(shared);
      });
      return true;
    };
    try {
      poll(watch, start);
      poll(watch, [&] { return !shared.worker.busy() || shared.phase != Phase::open; });
    } catch (...) {
      // The abort is left to the caller, who first tells the peers why.
      const std::scoped_lock lock(shared.mutex);
      if (shared.phase == Phase::open) shared.phase = Phase::call_given_up;
      throw;
    }
    require_open();
  }

  // Frees the communicator on a thread of its own. NCCL waits, with no deadline, until the host's
  // other ranks free theirs, and a rank that is stuck must not keep our error from the caller.
  void release(bool orderly) noexcept {
    std::unique_lock lock(shared_->mutex);
    const Phase before = shared_->phase.exchange(Phase::releasing);
    if (before == Phase::releasing) return;
    const auto work = [shared = shared_, orderly = orderly && before == Phase::open] {
      (void)cudaSetDevice(shared->device);
      const RelaxedCaptureMode relaxed;
      shared->free_handle(orderly);
      shared->released = true;
    };
    try {
      releaser_ = std::thread(work);
    } catch (...) {
      lock.unlock();
      const OnDevice on(shared_->device);
      work();
    }
  }

  static ncclResult_t state_of(ncclComm_t handle) noexcept {
    ncclResult_t state = ncclSuccess;
    const ncclResult_t result = ncclCommGetAsyncError(handle, &state);
    return result == ncclSuccess ? state : result;
  }

  static ncclResult_t finalize_and_destroy(ncclComm_t handle) noexcept {
    ncclResult_t state = ncclCommFinalize(handle);
    if (state == ncclInProgress) {
      poll_for(Seconds(10), [&] { return (state = state_of(handle)) != ncclInProgress; });
    }
    return state == ncclSuccess ? ncclCommDestroy(handle) : ncclCommAbort(handle);
  }

  void require_open() const {
    const Phase phase = shared_->phase;
    if (phase == Phase::open) return;
    throw AbortedError(cat(
        "the NCCL communicator is not open",
        phase == Phase::call_given_up ? ": an earlier call into NCCL did not return in time" : ""));
  }

  std::shared_ptr<Shared> shared_;
  std::thread releaser_;
};

}  // namespace gradsync::detail::gpu
