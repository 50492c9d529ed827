#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "gradsync/adapters/torch/detail/front_end.hpp"

namespace gradsync::detail::autograd {

/// Broadcasts the buffers under the default rule before a step's first training forward, so that
/// what was written to them between steps counts as the root's.
///
/// Each rank takes part exactly once between two steps: in its first training forward, or else as
/// its step begins. So ranks may run different numbers of forwards, or none.
class ForwardBroadcast {
 public:
  /// Where this rank is.
  enum class From : std::uint8_t {
    forward,
    step,
    joined_step,
    capture,    ///< Of a CUDA graph, which leaves the broadcast out.
    elsewhere,  ///< In a wait of another reducer, which a peer cannot reach before this is done.
  };
  enum class State : std::uint8_t { done, due, running };

  ForwardBroadcast(Channel& channel, ModuleState& state, at::Device device, const FrontEnd& front)
      : channel_(channel), module_(state), device_(device), front_(front) {}

  /// All ranks must call it alike.
  void set_due(bool due) noexcept {
    if (due && channel_.size() > 1) state_ = State::due;
  }

  // Any thread may call these two.
  [[nodiscard]] State state() const noexcept { return state_; }
  /// How many have ended.
  [[nodiscard]] std::uint64_t count() const noexcept { return count_; }

  /// Collective, if it is due. `graph_lives` says that one may have saved a buffer.
  void run(From from, bool graph_lives, std::uint64_t step) {
    if (state_ != State::due) return;
    state_ = State::running;
    try {
      exchange(from, graph_lives, step);
    } catch (...) {
      state_ = State::done;
      channel_.fail(std::current_exception());
      if (ChannelControl::stops_calls(channel_)) throw;
    }
    state_ = State::done;
    ++count_;
  }

 private:
  enum Flag : std::uint8_t { wanted = 1, impossible = 2 };

  void exchange(From from, bool graph_lives, std::uint64_t step) {
    // A GPU's collectives need one order on all ranks, which a rank that is elsewhere has left.
    const bool can = from != From::capture && (from != From::elsewhere || !is_gpu(device_));
    std::vector<NamedTensor> buffers;
    if (can) buffers = front_.list_buffers(Listing::before_forward, graph_lives);

    constexpr std::size_t flags = ComparedValues::words_for(1);
    const auto ranks = static_cast<std::size_t>(channel_.size());
    words_.assign(flags + 1 + Bits::words_for(ranks), 0);
    const ComparedValues fingerprint(words_);
    const Bits has_data{std::span(words_).subspan(flags + 1)};
    fingerprint.put(0, fingerprint_of(buffers));
    words_[flags] = (from == From::forward ? wanted : 0) | (can ? 0 : impossible);
    has_data.set(static_cast<std::size_t>(channel_.rank()), from != From::joined_step);
    channel_.label(
        {"the buffers' broadcast before a training forward (to run one on this rank "
         "alone, use eval() or no_grad())",
         step});
    channel_.combine_bits(words_);
    if (words_[flags] != wanted) return;

    std::size_t root = 0;
    while (!has_data[root]) ++root;
    module_.copy_common(std::move(buffers), static_cast<int>(root), fingerprint.differ(0));
  }

  Channel& channel_;
  ModuleState& module_;
  at::Device device_;
  const FrontEnd& front_;
  std::vector<std::uint64_t> words_;
  std::atomic<State> state_ = State::done;
  std::atomic<std::uint64_t> count_ = 0;
};

}  // namespace gradsync::detail::autograd
