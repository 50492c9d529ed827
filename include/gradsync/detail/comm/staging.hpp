#pragma once

#include <algorithm>
#include <cstddef>
#include <span>
#include <utility>
#include <vector>

#include "gradsync/channel.hpp"

namespace gradsync::detail {

/// Passes tensors of any number and size through a fixed scratch buffer, many to a collective.
class Staging {
 public:
  explicit Staging(Channel& channel) : channel_(channel) {}

  /// Queues one tensor. `scale * from` goes in, and the result is stored in `to`, or added to it.
  /// Null data means that zeros go in, or that the result is not wanted. `collective(view)` is
  /// called whenever the scratch is full, or the dtype changes.
  template <class Collective>
  void pass(View scratch, const Transfer& tensor, Collective collective) {
    if (tensor.to.dtype != filled_.dtype) flush(collective);
    const View room = scratch.reinterpret(tensor.to.dtype);
    for (std::size_t done = 0; done < tensor.to.count;) {
      if (filled_.count == room.count) flush(collective);
      const std::size_t count = std::min(tensor.to.count - done, room.count - filled_.count);
      const View part = room.slice(filled_.count, count);
      in_.push_back(tensor.from.data == nullptr || tensor.scale == 0
                        ? zeroing(part)
                        : Transfer{part, tensor.from.slice(done, count), tensor.scale});
      if (tensor.to.data != nullptr) {
        out_.push_back({tensor.to.slice(done, count), part, 1, tensor.add});
      }
      filled_ = room.slice(0, filled_.count + count);
      done += count;
    }
  }

  /// Collective: copies the root's `tensors` into the other ranks'.
  void broadcast(View scratch, std::span<const View> tensors, int root) {
    const auto send = [&](View view) { channel_.broadcast(view, root); };
    for (const View& view : tensors) {
      Transfer tensor{view, view};
      if (channel_.rank() == root) {
        tensor.to.data = nullptr;
      } else {
        tensor.from.data = nullptr;
      }
      pass(scratch, tensor, send);
    }
    flush(send);
  }

  /// Runs what is queued.
  template <class Collective>
  void flush(Collective collective) {
    if (filled_.count == 0) return;
    channel_.device().transfer(in_, channel_.stream());
    collective(std::exchange(filled_, filled_.slice(0, 0)));
    if (!out_.empty()) channel_.device().transfer(out_, channel_.stream());
    in_.clear();
    out_.clear();
  }

 private:
  Channel& channel_;
  std::vector<Transfer> in_;
  std::vector<Transfer> out_;
  View filled_;
};

}  // namespace gradsync::detail
