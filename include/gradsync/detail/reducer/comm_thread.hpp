#pragma once

#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>

#include "gradsync/core/start_thread.hpp"
#include "gradsync/detail/comm/home_process.hpp"
#include "gradsync/detail/util/keep_for_good.hpp"

namespace gradsync::detail {

/// The host's communication thread. It runs a step's jobs 0, 1, 2 and so on, which send buckets,
/// and then the job `conclusion`, which ends the step.
class CommThread {
 public:
  static constexpr std::size_t conclusion = ~std::size_t{0};

  /// `run` must not throw. Throws `ResourceError` if no thread can be had.
  explicit CommThread(std::function<void(std::size_t)> run) : run_(std::move(run)) {
    sync_->thread = start_thread([this] { serve(); });
  }
  CommThread(const CommThread&) = delete;
  CommThread& operator=(const CommThread&) = delete;

  /// Waits for the job that is running, and drops the others.
  ~CommThread() {
    if (home_.forked()) {
      keep_for_good(std::move(sync_));
      return;
    }
    {
      const std::scoped_lock lock(sync_->mutex);
      stopping_ = true;
    }
    sync_->work.notify_one();
    sync_->thread.join();
  }

  /// Lets the jobs below `jobs` run, and if `conclude`, the conclusion after them.
  void post(std::size_t jobs, bool conclude) {
    if (home_.forked()) return;
    {
      const std::scoped_lock lock(sync_->mutex);
      posted_ = jobs;
      concluding_ = conclude;
    }
    sync_->work.notify_one();
  }

  /// If the thread has nothing to do, returns how many jobs it has run. The caller then runs the
  /// rest of the step itself.
  std::optional<std::size_t> take_over() {
    home_.refuse_if_forked();
    const std::scoped_lock lock(sync_->mutex);
    if (concluding_ || completed_ < posted_) return std::nullopt;
    posted_ = 0;
    return std::exchange(completed_, 0);
  }

  /// Waits a short while. True once all that was posted has run.
  bool caught_up() {
    home_.refuse_if_forked();
    std::unique_lock lock(sync_->mutex);
    return sync_->done.wait_for(lock, std::chrono::milliseconds(50),
                                [&] { return !concluding_ && completed_ == posted_; });
  }

 private:
  /// What a forked child cannot destroy, since that would wait for a thread that it does not have.
  struct Sync {
    std::mutex mutex;
    std::condition_variable work;
    std::condition_variable done;
    std::thread thread;
  };

  void serve() {
    std::unique_lock lock(sync_->mutex);
    for (;;) {
      sync_->work.wait(lock, [&] { return stopping_ || completed_ < posted_ || concluding_; });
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
      if (!concluding_ && completed_ == posted_) sync_->done.notify_one();
    }
  }

  std::function<void(std::size_t)> run_;
  HomeProcess home_;
  std::shared_ptr<Sync> sync_ = std::make_shared<Sync>();
  std::size_t posted_ = 0;
  std::size_t completed_ = 0;
  bool concluding_ = false;
  bool stopping_ = false;
};

}  // namespace gradsync::detail
