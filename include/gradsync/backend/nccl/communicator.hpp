#pragma once

#include <nccl.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <utility>

#include "gradsync/core/watch.hpp"
#include "gradsync/device/cuda/runtime.hpp"

static_assert(NCCL_VERSION_CODE >= NCCL_VERSION(2, 19, 0), "gradsync needs NCCL 2.19 or later");

namespace gradsync::detail::gpu {

inline std::string nccl_message(ncclResult_t result, const char* call) {
  const std::string detail = ncclGetLastError(nullptr);
  return cat(call, " failed: ", ncclGetErrorString(result),
             detail.empty() ? "" : cat(" (", detail, ")"));
}

inline void check(ncclResult_t result, const char* call) {
  if (result != ncclSuccess && result != ncclInProgress) {
    throw BackendError(nccl_message(result, call));
  }
}

inline ncclDataType_t nccl_type(DType dtype) noexcept {
  switch (dtype) {
    case DType::f32: return ncclFloat32;
    case DType::f64: return ncclFloat64;
    case DType::f16: return ncclFloat16;
    case DType::bf16: return ncclBfloat16;
    case DType::i32: return ncclInt32;
    case DType::i64: return ncclInt64;
    default: return ncclUint8;
  }
}

/// Polls until `done()`. It spins for a moment, since most waits are short, and then sleeps.
template <class Done>
void poll(Watch& watch, const Done& done) {
  const auto start = Clock::now();
  while (!done()) {
    watch.check();
    const auto waited = Clock::now() - start;
    if (waited < std::chrono::microseconds(200)) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(
          std::min<Clock::duration>(waited / 64, std::chrono::milliseconds(1)));
    }
  }
}

/// A non-blocking communicator. No call on it takes long, so a lock can keep the thread that aborts
/// it apart from the thread that uses it.
class Communicator {
 public:
  Communicator() = default;
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  ~Communicator() {
    abort();
    if (releaser_.joinable()) releaser_.detach();
  }

  void create(const ncclUniqueId& id, int rank, int size, Watch& watch) {
    ncclConfig_t config = non_blocking();
    {
      const std::scoped_lock lock(mutex_);
      check(ncclCommInitRankConfig(&handle_, size, id, rank, &config), "ncclCommInitRank");
    }
    settle("ncclCommInitRank", watch);
  }

  /// A private copy of the caller's communicator, which a failure of ours then leaves alone.
  void split(ncclComm_t parent, int rank, Watch& watch) {
    ncclConfig_t config = non_blocking();
    // A thread of NCCL's fills this in, even after we have given up; it is then never freed.
    auto* child = new ncclComm_t();
    check(ncclCommSplit(parent, 0, rank, child, &config), "ncclCommSplit");
    poll(watch, [&] {
      ncclResult_t state = ncclSuccess;
      check(ncclCommGetAsyncError(parent, &state), "ncclCommGetAsyncError");
      check(state, "ncclCommSplit");
      return state == ncclSuccess && std::atomic_ref(*child).load() != nullptr;
    });
    {
      const std::scoped_lock lock(mutex_);
      handle_ = *std::unique_ptr<ncclComm_t>(child);
    }
    settle("ncclCommSplit", watch);
  }

  /// Makes `calls(handle)` one group. When it returns, the group's kernels are on their stream.
  template <class Calls>
  void group(const char* name, Watch& watch, const Calls& calls) {
    ncclResult_t result = ncclSuccess;
    {
      const std::scoped_lock lock(mutex_);
      require_open();
      check(ncclGroupStart(), name);
      try {
        calls(handle_);
      } catch (...) {
        (void)ncclGroupEnd();
        throw;
      }
      result = ncclGroupEnd();
    }
    check(result, name);
    if (result == ncclInProgress) settle(name, watch);
  }

  [[nodiscard]] void* register_memory(void* data, std::size_t bytes, Watch& watch) {
    void* registration = nullptr;
    {
      const std::scoped_lock lock(mutex_);
      require_open();
      check(ncclCommRegister(handle_, data, bytes, &registration), "ncclCommRegister");
    }
    settle("ncclCommRegister", watch);
    return registration;
  }

  void deregister(void* registration) noexcept {
    const std::scoped_lock lock(mutex_);
    if (handle_ != nullptr) (void)ncclCommDeregister(handle_, registration);
  }

  /// Success, `ncclInProgress` or an asynchronous error.
  [[nodiscard]] ncclResult_t state() noexcept {
    const std::scoped_lock lock(mutex_);
    if (handle_ == nullptr) return ncclInvalidUsage;
    ncclResult_t state = ncclSuccess;
    const ncclResult_t result = ncclCommGetAsyncError(handle_, &state);
    return result == ncclSuccess ? state : result;
  }

  /// Begins to end the kernels that are running or queued, and to free the communicator.
  void abort() noexcept { release(ncclCommAbort); }

  /// Begins to free the communicator, once what this rank has sent has reached its peers.
  void close() noexcept { release(finalize_and_destroy); }

  /// After one of those, on a thread that has made or joined the call.
  void await_release(Seconds patience) noexcept {
    if (!releaser_.joinable()) return;
    const auto start = Clock::now();
    while (!*released_ && Clock::now() - start < patience) {
      std::this_thread::sleep_for(std::chrono::microseconds(200));
    }
    if (*released_) releaser_.join();
  }

 private:
  // Even a non-blocking communicator is freed only when the host's other ranks free theirs, with no
  // deadline. A rank that is stuck would keep our error from reaching the caller.
  void release(ncclResult_t (*free_handle)(ncclComm_t)) noexcept {
    ncclComm_t handle = take();
    if (handle == nullptr) return;
    int device = 0;
    (void)cudaGetDevice(&device);
    const auto work = [=, released = released_] {
      (void)cudaSetDevice(device);
      const BesideCapture beside;
      (void)free_handle(handle);
      *released = true;
    };
    try {
      releaser_ = std::thread(work);
    } catch (...) {
      work();
    }
  }

  static ncclResult_t finalize_and_destroy(ncclComm_t handle) noexcept {
    const auto start = Clock::now();
    ncclResult_t state = ncclCommFinalize(handle);
    while (state == ncclInProgress && Clock::now() - start < Seconds(10)) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
      if (ncclCommGetAsyncError(handle, &state) != ncclSuccess) state = ncclInternalError;
    }
    return state == ncclSuccess ? ncclCommDestroy(handle) : ncclCommAbort(handle);
  }

  static ncclConfig_t non_blocking() noexcept {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    return config;
  }

  void settle(const char* name, Watch& watch) {
    poll(watch, [&] {
      const ncclResult_t now = state();
      check(now, name);
      return now == ncclSuccess;
    });
  }

  void require_open() const {
    if (handle_ == nullptr) throw AbortedError("the NCCL communicator is not open");
  }

  ncclComm_t take() noexcept {
    const std::scoped_lock lock(mutex_);
    return std::exchange(handle_, nullptr);
  }

  std::mutex mutex_;
  ncclComm_t handle_ = nullptr;
  std::shared_ptr<std::atomic<bool>> released_ = std::make_shared<std::atomic<bool>>(false);
  std::thread releaser_;
};

}  // namespace gradsync::detail::gpu
