#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>
#include <utility>

#include "gradsync/core/start_thread.hpp"

namespace gradsync::detail {

/// A long-lived thread for calls that block with no deadline. The caller polls `busy()` under its
/// own deadline, and may stop waiting, so a job must not refer to the caller's stack.
class Worker {
 public:
  /// Throws `ResourceError` if no thread can be had.
  Worker() : thread_(start_thread([this] { run(); })) {}
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;

  /// Waits for the job.
  ~Worker() {
    {
      const std::scoped_lock lock(mutex_);
      closing_ = true;
    }
    wake_.notify_one();
    thread_.join();
  }

  /// Needs `!busy()`. The job must not throw. One that captures two pointers at most allocates
  /// nothing.
  void start(std::function<void()> job) {
    {
      const std::scoped_lock lock(mutex_);
      job_ = std::move(job);
      busy_.store(true, std::memory_order_relaxed);
    }
    wake_.notify_one();
  }

  /// Once this is false, all that the job wrote can be read.
  [[nodiscard]] bool busy() const noexcept { return busy_.load(std::memory_order_acquire); }

  /// Sleeps until the job is done, for `limit` at most, and says whether it is.
  bool wait_for(std::chrono::duration<double> limit) {
    std::unique_lock lock(mutex_);
    return done_.wait_for(lock, limit, [&] { return !busy(); });
  }

 private:
  void run() noexcept {
    std::unique_lock lock(mutex_);
    while (true) {
      wake_.wait(lock, [&] { return busy() || closing_; });
      if (!busy()) return;
      lock.unlock();
      job_();
      lock.lock();
      busy_.store(false, std::memory_order_release);
      done_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable wake_;
  std::condition_variable done_;
  std::function<void()> job_;
  std::atomic<bool> busy_ = false;
  bool closing_ = false;
  std::thread thread_;
};

}  // namespace gradsync::detail
