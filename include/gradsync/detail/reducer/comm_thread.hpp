#pragma once

#include <cfenv>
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
    std::fegetenv(&environment_);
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

  /// `post`, for jobs that `take_over` is expected to get first. It does not wake the thread, which
  /// finds them within `poll_interval`.
  void post_quietly(std::size_t jobs) {
    if (home_.forked()) return;
    const std::scoped_lock lock(sync_->mutex);
    posted_ = jobs;
    if (std::exchange(polls_left_, polls_after_post) == 0) sync_->work.notify_one();
  }

  /// If the thread is not at work, returns how many jobs it has run. `run_rest` must follow.
  std::optional<std::size_t> take_over() {
    home_.refuse_if_forked();
    const std::scoped_lock lock(sync_->mutex);
    if (concluding_ || running_) return std::nullopt;
    posted_ = 0;
    return std::exchange(completed_, 0);
  }

  /// Calls `run` here for the jobs from `first` to `jobs`, and for the conclusion. Each rank
  /// chooses its thread by itself, so both must round and flush subnormal numbers alike.
  template <class Run>
  void run_rest(std::size_t first, std::size_t jobs, Run run) const {
    std::fenv_t callers;
    std::fegetenv(&callers);
    std::fesetenv(&environment_);
    for (std::size_t job = first; job < jobs; ++job) run(job);
    run(conclusion);
    std::fesetenv(&callers);
  }

  /// Waits a short while. True once all that was posted has run.
  bool caught_up() {
    home_.refuse_if_forked();
    std::unique_lock lock(sync_->mutex);
    return sync_->done.wait_for(lock, std::chrono::milliseconds(50),
                                [&] { return !concluding_ && completed_ == posted_; });
  }

 private:
  static constexpr std::chrono::milliseconds poll_interval{100};
  static constexpr int polls_after_post = 10;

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
      while (!stopping_ && completed_ == posted_ && !concluding_) {
        if (polls_left_ == 0) {
          sync_->work.wait(lock);
        } else {
          --polls_left_;
          sync_->work.wait_for(lock, poll_interval);
        }
      }
      if (stopping_) return;
      const std::size_t job = completed_ < posted_ ? completed_ : conclusion;
      running_ = true;
      lock.unlock();
      run_(job);
      lock.lock();
      running_ = false;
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
  std::fenv_t environment_{};  ///< The thread inherits it.
  int polls_left_ = 0;
  bool running_ = false;
  bool concluding_ = false;
  bool stopping_ = false;
};

}  // namespace gradsync::detail
