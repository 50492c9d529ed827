#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <memory>
#include <mutex>
#include <span>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include "gradsync/backend/detail/local/barrier.hpp"
#include "gradsync/backend/detail/local/peer_collectives.hpp"
#include "gradsync/core/backend.hpp"
#include "gradsync/core/parameter.hpp"
#include "gradsync/device/host/device.hpp"

namespace gradsync {
namespace detail {

/// What the threads of one channel share.
struct ThreadChannel {
  /// The collective that a rank is in.
  struct alignas(64) Call {
    std::span<const View> views;
    std::uint64_t signature = 0;
  };

  explicit ThreadChannel(std::size_t size) : local_ranks(size), calls(size) {}

  BarrierState shared{};
  std::vector<BarrierRankState> local_ranks;
  std::vector<Call> calls;
  std::atomic<int> working = 0;  ///< Ranks that are touching their peers' memory.

  std::mutex mutex;
  std::vector<std::shared_ptr<ThreadChannel>> duplicates;
};

/// Joins its threads when it is destroyed. libc++ has no `std::jthread` before version 20.
struct JoiningThreads {
  ~JoiningThreads() {
    for (std::thread& thread : all) thread.join();
  }
  std::vector<std::thread> all;
};

}  // namespace detail

namespace backend {

/// Ranks that are threads of one process, and sum straight from each other's memory. An end that is
/// destroyed tells its peers, so that they do not wait for the deadline.
class Threads {
 public:
  /// A group of one rank.
  Threads() : Threads(std::make_shared<detail::ThreadChannel>(1), 0) {}

  /// The ends of a new group, by rank. Give each to a thread.
  static std::vector<Threads> group(int size) {
    if (size < 1 || size > limits::ranks) {
      throw UsageError(
          detail::cat("a group needs 1 to ", limits::ranks, " ranks, not ", size, "."));
    }
    const auto channel = std::make_shared<detail::ThreadChannel>(static_cast<std::size_t>(size));
    std::vector<Threads> ends;
    ends.reserve(static_cast<std::size_t>(size));
    for (int rank = 0; rank < size; ++rank) ends.push_back(Threads(channel, rank));
    return ends;
  }

  Threads(Threads&&) noexcept = default;
  Threads& operator=(Threads&&) = delete;
  ~Threads() {
    if (channel_) abort("its end of the group was destroyed");
  }

  /// An end of a new, private channel with the same ranks, for another reducer. It does not block:
  /// the ranks' n-th duplicates belong together.
  [[nodiscard]] Threads duplicate() {
    if (!channel_) throw UsageError("duplicate a Threads backend before moving it into a reducer.");
    const std::scoped_lock lock(channel_->mutex);
    auto& made = channel_->duplicates;
    if (duplicated_ == made.size()) {
      made.push_back(std::make_shared<detail::ThreadChannel>(channel_->local_ranks.size()));
    }
    return {made[duplicated_++], rank_};
  }

  /// These two also work after the end was moved into a reducer.
  [[nodiscard]] int rank() const noexcept { return rank_; }
  [[nodiscard]] int size() const noexcept { return size_; }
  [[nodiscard]] static Device& device() { return host_device(); }

  void open(Watch& /*watch*/) const {
    if (!channel_)
      throw UsageError("this Threads backend is in use. Give each reducer a duplicate.");
  }

  void all_reduce(std::span<const View> views, double scale, Watch& watch) {
    collective(1, views, watch, [&](auto peer) { collectives_.all_reduce(peer, views, scale); });
  }

  void reduce_scatter(View view, Bounds bounds, double scale, Watch& watch) {
    collective(2, {&view, 1}, watch,
               [&](auto peer) { collectives_.reduce_scatter(peer, view, bounds, scale); });
  }

  void all_gather(View view, Bounds bounds, Watch& watch) {
    collective(3, {&view, 1}, watch,
               [&](auto peer) { collectives_.all_gather(peer, view, bounds); });
  }

  void all_to_all(ConstView send, Bounds bounds, View receive, Watch& watch) {
    const View shown(const_cast<void*>(send.data), send.count, send.dtype);  // peers only read it
    collective(4, {&shown, 1}, watch,
               [&](auto peer) { collectives_.all_to_all(peer, send, bounds, receive); });
  }

  void broadcast(View view, int root, Watch& watch) {
    collective(5, {&view, 1}, watch, [&](auto peer) { collectives_.broadcast(peer, view, root); });
  }

  void combine_bits(std::span<std::uint64_t> words, Watch& watch) {
    const View view(words.data(), words.size(), DType::i64);
    collective(6, {&view, 1}, watch, [&](auto peer) { collectives_.combine_bits(peer, view); });
  }

  void abort(std::string_view reason) noexcept {
    if (channel_) barrier_.abort(rank_, reason);
  }

  std::vector<int> roll_call() { return barrier_.roll_call(); }

 private:
  Threads(std::shared_ptr<detail::ThreadChannel> channel, int rank)
      : channel_(std::move(channel)),
        rank_(rank),
        size_(static_cast<int>(channel_->local_ranks.size())),
        barrier_(channel_->shared, channel_->local_ranks, rank),
        collectives_(rank, size_) {}

  template <class Work>
  void collective(std::uint64_t kind, std::span<const View> views, Watch& watch, Work work) {
    barrier_.throw_if_closed();
    for (const View& view : views) {
      kind = (kind * 0x100000001b3U) ^ ((view.count * 8) + static_cast<std::uint64_t>(view.dtype));
    }
    auto& calls = channel_->calls;
    calls[static_cast<std::size_t>(rank_)] = {views, kind};
    try {
      barrier_.wait(watch);
      // This rank counts itself before it checks the barrier, and a failing rank closes the barrier
      // before it reads the count. So one of the two sees the other.
      const Working working(channel_->working);
      barrier_.throw_if_closed();
      require_same_call(kind);
      work([&](int r, std::size_t i) { return calls[static_cast<std::size_t>(r)].views[i].data; });
    } catch (...) {
      leave();
    }
    try {
      barrier_.wait(watch);
    } catch (...) {
      leave();
    }
  }

  void require_same_call(std::uint64_t signature) const {
    for (const auto& call : channel_->calls) {
      if (call.signature != signature) {
        detail::throw_different_collectives();
      }
    }
  }

  // Rethrows, once no peer can touch this rank's memory. A peer that is at work needs no other rank
  // to complete its part, so this wait is short.
  [[noreturn]] void leave() {
    try {
      throw;
    } catch (const TimeoutError&) {
      (void)barrier_.roll_call();
    } catch (const std::exception& error) {
      abort(error.what());
    } catch (...) {
      abort("an exception was thrown in a wait");
    }
    while (!barrier_.closed() || channel_->working.load() > 0) std::this_thread::yield();
    throw;
  }

  struct Working {
    explicit Working(std::atomic<int>& workers) : count(workers) { ++count; }
    Working(const Working&) = delete;
    ~Working() { --count; }
    std::atomic<int>& count;
  };

  std::shared_ptr<detail::ThreadChannel> channel_;
  int rank_;
  int size_;
  std::size_t duplicated_ = 0;
  detail::Barrier barrier_;
  detail::PeerCollectives collectives_;
};

static_assert(SlicingBackend<Threads>);

}  // namespace backend

/// Calls `rank_main(backend::Threads)` on `ranks` threads, and waits for all of them. If any throw,
/// it rethrows the lowest rank's exception, preferring a cause to the `PeerError`s that it led to.
template <class RankMain>
void run_threads(int ranks, RankMain rank_main) {
  std::vector<std::exception_ptr> causes(static_cast<std::size_t>(std::max(ranks, 0)));
  std::vector<std::exception_ptr> effects(causes.size());
  {
    detail::JoiningThreads threads;
    // Destroyed first: if a thread cannot be started, the others learn that its rank is gone.
    std::vector<backend::Threads> ends = backend::Threads::group(ranks);
    threads.all.reserve(ends.size());
    for (std::size_t r = 0; r < ends.size(); ++r) {
      threads.all.emplace_back([&, r, end = std::move(ends[r])]() mutable {
        try {
          rank_main(backend::Threads(std::move(end)));
        } catch (const PeerError&) {
          effects[r] = std::current_exception();
        } catch (...) {
          causes[r] = std::current_exception();
        }
      });
    }
  }
  for (const auto* errors : {&causes, &effects}) {
    for (const std::exception_ptr& error : *errors) {
      if (error) std::rethrow_exception(error);
    }
  }
}

}  // namespace gradsync
