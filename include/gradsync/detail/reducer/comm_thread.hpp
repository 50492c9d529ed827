#pragma once

#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <functional>
#include <mutex>
#include <thread>
#include <utility>

namespace gradsync::detail {

/// The host's communication thread. It runs a step's jobs 0, 1, 2 and so on, which send buckets,
/// and then the job `conclusion`, which ends the step.
class CommThread {
 public:
  static constexpr std::size_t conclusion = ~std::size_t{0};

  /// `run` must not throw.
  explicit CommThread(std::function<void(std::size_t)> run)
      : run_(std::move(run)), thread_([this] { serve(); }) {}
  CommThread(const CommThread&) = delete;
  CommThread& operator=(const CommThread&) = delete;

  /// Waits for the job that is running, and drops the others.
  ~CommThread() {
    {
      const std::scoped_lock lock(mutex_);
      stopping_ = true;
    }
    work_.notify_one();
    thread_.join();
  }

  /// Lets the jobs below `jobs` run, and if `conclude`, the conclusion after them.
  void post(std::size_t jobs, bool conclude) {
    {
      const std::scoped_lock lock(mutex_);
      posted_ = jobs;
      concluding_ = conclude;
    }
    work_.notify_one();
  }

  /// Waits a short while. True once all that was posted has run.
  bool caught_up() {
    std::unique_lock lock(mutex_);
    return done_.wait_for(lock, std::chrono::milliseconds(50),
                          [&] { return !concluding_ && completed_ == posted_; });
  }

 private:
  void serve() {
    std::unique_lock lock(mutex_);
    for (;;) {
      work_.wait(lock, [&] { return stopping_ || completed_ < posted_ || concluding_; });
      if (stopping_) return;
      const std::size_t job = completed_ < posted_ ? completed_ : conclusion;
      lock.unlock();
      run_(job);
      lock.lock();
      if (job == conclusion) {
        completed_ = posted_ = 0;
        concluding_ = false;
      } else {
        ++completed_;
      }
      if (!concluding_ && completed_ == posted_) done_.notify_one();
    }
  }

  std::function<void(std::size_t)> run_;
  std::mutex mutex_;
  std::condition_variable work_;
  std::condition_variable done_;
  std::size_t posted_ = 0;
  std::size_t completed_ = 0;
  bool concluding_ = false;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace gradsync::detail
