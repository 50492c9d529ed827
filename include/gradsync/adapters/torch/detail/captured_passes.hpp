#pragma once

#include <c10/core/StreamGuard.h>

#include <algorithm>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "gradsync/adapter_access.hpp"
#include "gradsync/adapters/torch/detail/tensor.hpp"

namespace gradsync::detail::autograd {

/// Lets backward passes be captured by `torch.cuda.graph`. A captured step must repeat the one
/// before it. Its record is exchanged in the capture, so a replay needs no host.
class CapturedPasses {
 public:
  CapturedPasses(AdapterAccess reducer, at::Device device)
      : reducer_(std::move(reducer)),
        device_(device),
        device_capture_(reducer_.channel().device().graph_capture()) {
    Orphans::instance().free_unneeded();
  }
  CapturedPasses(const CapturedPasses&) = delete;
  CapturedPasses& operator=(const CapturedPasses&) = delete;

  /// A graph may outlive its wrapper, and then keeps the reducer.
  ~CapturedPasses() {
    if (has_graph()) Orphans::instance().add({reducer_, std::move(graphs_)});
  }

  /// Whether a pass has been captured in a graph that may still be replayed.
  [[nodiscard]] bool has_graph() const { return std::ranges::any_of(graphs_, &Graph::alive); }
  /// Whether any pass was ever captured. Unlike `has_graph`, ranks that capture alike agree on it.
  [[nodiscard]] bool used() const noexcept { return used_; }
  [[nodiscard]] bool active() const noexcept { return stream_.has_value(); }

  [[nodiscard]] bool is_wanted() const {
    return device_capture_ != nullptr && device_capture_->is_capturing(current_stream(device_));
  }

  /// A pass begins on a stream that is being captured. The graph needs `memory` kept alive.
  void begin(bool reduces, Owner memory) {
    Channel& channel = reducer_.channel();
    if (!device_capture_->is_capturing(
            channel.stream())) {       // it is, after another pass in this graph
      reducer_.queue_deferred_work();  // the last step's, which no replay must repeat
      channel.drain();
    }
    Owner scratch = reducer_.fix_addresses();
    pin_ = reduces ? reducer_.pin() : nullptr;
    std::erase_if(graphs_, [](const Graph& graph) { return !graph.alive(); });
    const c10::Stream stream = c10::impl::VirtualGuardImpl(device_.type()).getStream(device_);
    graphs_.push_back(
        {device_capture_->enter(current_stream(device_)), {std::move(scratch), std::move(memory)}});
    stream_ = stream;
    used_ = true;
    if (reduces) reducer_.follow(current_stream(device_));
  }

  /// Runs `work`, which ends a pass or its step. After an exception that happens off the capture.
  template <class Work>
  void within(Work work) {
    const c10::OptionalStreamGuard guard(active() && !is_wanted() ? stream_ : std::nullopt);
    work();
  }

  /// A pass has ended, and its step if it had one.
  void end() {
    // A replay cannot do what the step before it has put off.
    if (used_ && !reducer_.channel().failed()) settle();
    if (!std::exchange(stream_, std::nullopt)) return;
    pin_.reset();
    for (Owner& owner : device_capture_->leave(current_stream(device_))) {
      graphs_.back().memory.push_back(std::move(owner));
    }
  }

 private:
  struct Graph {
    std::weak_ptr<const void> life;
    std::vector<Owner> memory;

    [[nodiscard]] bool alive() const noexcept { return !life.expired(); }
  };

  /// The reducers that only graphs need. Those that are left at exit are not destroyed, since NCCL
  /// would wait for their graphs.
  class Orphans {
   public:
    struct Entry {
      AdapterAccess reducer;
      std::vector<Graph> graphs;
    };

    static Orphans& instance() {
      static auto* const one = new Orphans();
      return *one;
    }

    void add(Entry entry) {
      const std::scoped_lock lock(mutex_);
      entries_.push_back(std::move(entry));
    }

    void free_unneeded() {
      const std::scoped_lock lock(mutex_);
      std::erase_if(entries_, [](const Entry& entry) {
        return std::ranges::none_of(entry.graphs, &Graph::alive);
      });
    }

   private:
    std::mutex mutex_;
    std::vector<Entry> entries_;
  };

  void settle() {
    Channel& channel = reducer_.channel();
    try {
      reducer_.queue_deferred_work();
      channel.device().order(channel.stream(), current_stream(device_));
    } catch (...) {
      channel.fail(std::current_exception());  // the reducer's next call throws it
    }
  }

  AdapterAccess reducer_;
  at::Device device_;
  GraphCapture* device_capture_;
  std::vector<Graph> graphs_;
  std::optional<c10::Stream> stream_;  ///< While a pass is being captured: where it began.
  Owner pin_;
  bool used_ = false;
};

}  // namespace gradsync::detail::autograd
