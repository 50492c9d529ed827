#pragma once

#include <ATen/ops/empty.h>

#include <cstddef>
#include <exception>
#include <optional>
#include <utility>
#include <vector>

#include "gradsync/backend/c10d.hpp"

namespace gradsync::detail {

/// A `C10d` that also hears of a rank which dies before it comes to `open`. Only the connections of
/// the caller's own Gloo group can tell that. If `open` has to wait, it posts a receive there for
/// each peer, with a tag that nobody sends.
class WatchedC10d : public backend::C10d {
 public:
  /// `group` has the same ranks, and does not connect lazily. It may be null.
  WatchedC10d(C10d backend, c10::intrusive_ptr<c10d::Backend> group)
      : C10d(std::move(backend)), group_(std::move(group)) {}

  void open(Watch& watch) {
    Probe probe(std::move(group_));
    const ExtraCheck extra(watch, [&probe] { probe.check(); });
    C10d::open(watch);
  }

 private:
  class Probe {
   public:
    explicit Probe(c10::intrusive_ptr<c10d::Backend> group) : group_(std::move(group)) {}

    // The pause after a closed connection lets that rank's own notice come first.
    void check() {
      if (!group_ || Clock::now() - since_ < Seconds(0.5)) return;
      if (closed_) {
        throw Departure(*closed_,
                        "its connection in the process group has ended (Connection closed by "
                        "peer). Look at that side's log")
            .error();
      }
      receives_.resize(static_cast<std::size_t>(group_->getSize()));
      for (int peer = 0; peer < group_->getSize() && !closed_; ++peer) {
        if (peer != group_->getRank() && !connected(peer)) closed_ = peer;
      }
      since_ = Clock::now();
    }

   private:
    static constexpr int unused_tag = 0x67726164;

    // A wait that was aborted beforehand returns at once, and still throws the connection's error.
    bool connected(int peer) {
      c10::intrusive_ptr<c10d::Work>& receive = receives_[static_cast<std::size_t>(peer)];
      std::vector<at::Tensor> message{at::empty({1}, at::kByte)};
      try {
        if (!receive) receive = group_->recv(message, peer, unused_tag);
        receive->abort();
        (void)receive->wait();
        return true;
      } catch (const std::exception&) {
        return false;
      }
    }

    c10::intrusive_ptr<c10d::Backend> group_;
    std::vector<c10::intrusive_ptr<c10d::Work>> receives_;
    std::optional<int> closed_;
    Clock::time_point since_ = Clock::now();
  };

  c10::intrusive_ptr<c10d::Backend> group_;
};

}  // namespace gradsync::detail
