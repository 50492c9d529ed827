#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "gradsync/channel.hpp"

namespace gradsync::detail::autograd {

/// A reducer's channel as a backend, for a `SparseReducer` that runs only between the reducer's
/// steps. That spares a second set of connections, and on a GPU a second communicator.
class BorrowedChannel {
 public:
  explicit BorrowedChannel(Channel& channel) noexcept : channel_(&channel) {}

  [[nodiscard]] int rank() const noexcept { return channel_->rank(); }
  [[nodiscard]] int size() const noexcept { return channel_->size(); }
  [[nodiscard]] Device& device() const noexcept { return channel_->device(); }
  [[nodiscard]] Stream stream() const noexcept { return channel_->stream(); }

  // The lender's own watch has the deadline.
  Buffer allocate(std::size_t bytes, Watch& /*watch*/) { return channel_->allocate(bytes); }
  void all_reduce(std::span<const View> views, double scale, Watch& /*watch*/) {
    channel_->all_reduce(views, scale);
  }
  void broadcast(View view, int root, Watch& /*watch*/) { channel_->broadcast(view, root); }
  void combine_bits(std::span<std::uint64_t> words, Watch& /*watch*/) {
    channel_->combine_bits(words);
  }
  void check(Watch& /*watch*/) { channel_->check(); }
  void drain(Watch& /*watch*/) { channel_->drain(); }
  /// The lender tells the peers when the error reaches it.
  static void abort(std::string_view /*reason*/) noexcept {}

 private:
  Channel* channel_;
};

static_assert(CollectiveBackend<BorrowedChannel>);

}  // namespace gradsync::detail::autograd
