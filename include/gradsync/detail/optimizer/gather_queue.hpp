#pragma once

#include <cstddef>
#include <exception>
#include <optional>
#include <thread>
#include <vector>

#include "gradsync/detail/reducer/comm_thread.hpp"
#include "gradsync/detail/reducer/parameter_sync.hpp"

namespace gradsync::detail {

/// All-gathers buckets of parameters while the caller goes on: on a thread of its own on the host,
/// and on the communication stream on a GPU.
class GatherQueue {
 public:
  /// Collective.
  GatherQueue(const Model& model, Channel& channel, StreamOrder& streams, ParameterSync& parameters,
              const WaitOptions& wait)
      : channel_(channel),
        streams_(streams),
        parameters_(parameters),
        wait_(wait),
        needed_(model.sharded() && channel.size() > 1) {
    if (!needed_ || model.memory() != Memory::host) return;
    run_or_throw_on_all(channel, [&] {
      thread_.emplace([this](std::size_t job) {
        if (job != CommThread::conclusion) gather_on_thread(buckets_[job]);
      });
    });
  }

  /// Begins a step that pushes at most this many buckets. Until `finish`, nothing else may use the
  /// channel.
  void begin(std::size_t buckets) {
    ChannelControl::set_reserved(channel_, true);
    buckets_.resize(buckets);
    pushed_ = 0;
  }

  /// The bucket's shards have been updated, or their update is queued on `stream`.
  void push(std::size_t bucket, Stream stream) {
    if (!needed_) return;
    if (thread_) {
      buckets_[pushed_++] = bucket;
      thread_->post(pushed_, false);
      channel_.throw_if_failed();
    } else {
      streams_.order(stream, channel_.stream());
      gather(bucket);
    }
  }

  /// Waits for the buckets that were pushed, or makes `stream` wait. It must follow `begin`, also
  /// after an error. The thread's own waits have deadlines, so this one needs none.
  void finish(Stream stream) {
    if (needed_) streams_.order(channel_.stream(), stream);
    if (thread_) await_thread();
    ChannelControl::set_reserved(channel_, false);
  }

 private:
  void await_thread() {
    thread_->post(pushed_, true);
    try {
      while (!thread_->caught_up()) {
        if (!wait_.interrupted || !wait_.interrupted()) continue;
        throw AbortedError(
            cat("the all-gather of the parameters was interrupted on rank ", channel_.rank(), "."),
            {.ranks = {channel_.rank()}});
      }
    } catch (...) {
      ChannelControl::cancel(channel_);
      thread_.reset();
      throw;
    }
  }

  void gather(std::size_t bucket) {
    ChannelControl::set_sender(channel_, std::this_thread::get_id());
    parameters_.all_gather_bucket(bucket);
    ChannelControl::set_sender(channel_, {});
  }

  void gather_on_thread(std::size_t bucket) noexcept {
    if (channel_.failed()) return;
    ChannelControl::set_on_caller_thread(channel_, false);
    try {
      gather(bucket);
    } catch (...) {
      channel_.fail(std::current_exception());
    }
    ChannelControl::set_on_caller_thread(channel_, true);
  }

  Channel& channel_;
  StreamOrder& streams_;
  ParameterSync& parameters_;
  const WaitOptions& wait_;
  bool needed_;
  std::vector<std::size_t> buckets_;
  std::size_t pushed_ = 0;
  std::optional<CommThread> thread_;
};

}  // namespace gradsync::detail
