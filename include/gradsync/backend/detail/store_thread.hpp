#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <future>
#include <memory>
#include <mutex>
#include <system_error>
#include <thread>
#include <type_traits>
#include <utility>

namespace gradsync::detail {

/// One thread that makes a store's calls, in order. They block for minutes when the process that
/// hosts the store has stopped, so a caller waits for their futures under its own deadline.
class StoreThread {
 public:
  StoreThread() = default;
  StoreThread(const StoreThread&) = delete;
  StoreThread& operator=(const StoreThread&) = delete;

  /// The thread ends after the calls that are queued. It is left behind only if one of them blocks.
  ~StoreThread() {
    if (!thread_.joinable()) return;
    const std::future<void> last = ask([queue = queue_.get()] { queue->closed = true; });
    const bool ended = last.wait_for(std::chrono::milliseconds(100)) == std::future_status::ready;
    ended ? thread_.join() : thread_.detach();
  }

  /// `call` must own what it refers to. If no thread can be had, it runs here, so that the peers
  /// can be told of that.
  template <class Call>
  std::future<std::invoke_result_t<Call>> ask(Call call) {
    auto task = std::make_shared<std::packaged_task<std::invoke_result_t<Call>()>>(std::move(call));
    auto answer = task->get_future();
    try {
      if (!thread_.joinable()) thread_ = std::thread([queue = queue_] { serve(*queue); });
    } catch (const std::system_error&) {
      (*task)();
      return answer;
    }
    const std::scoped_lock lock(queue_->mutex);
    queue_->calls.emplace_back([task = std::move(task)] { (*task)(); });
    queue_->filled.notify_one();
    return answer;
  }

 private:
  struct Queue {
    std::mutex mutex;
    std::condition_variable filled;
    std::deque<std::function<void()>> calls;
    bool closed = false;  ///< Only the thread touches it.
  };

  static void serve(Queue& queue) {
    while (!queue.closed) {
      std::unique_lock lock(queue.mutex);
      queue.filled.wait(lock, [&] { return !queue.calls.empty(); });
      const std::function<void()> call = std::move(queue.calls.front());
      queue.calls.pop_front();
      lock.unlock();
      call();
    }
  }

  std::shared_ptr<Queue> queue_ = std::make_shared<Queue>();
  std::thread thread_;
};

}  // namespace gradsync::detail
