#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "gradsync/backend/detail/gloo/library.hpp"

namespace gradsync::detail {

/// ORs words over a Gloo group in ceil(log2 N) rounds. In round k a rank sends all it has heard to
/// the rank 2^k ahead. Hearing twice from one rank does no harm to an OR, so N can be any number.
///
/// Gloo's sends and receives cannot be polled, and a wait that times out closes the connections. So
/// a worker thread waits for them.
class Dissemination {
 public:
  /// The exchange has ended when `worker` is idle again. `group` must outlive it.
  void start(GlooGroup& group, std::span<const std::uint64_t> words, Worker& worker) {
    group_ = &group;
    count_ = words.size();
    rounds_ = static_cast<std::size_t>(std::bit_width(static_cast<unsigned>(group.size() - 1)));
    const std::size_t needed = ((2 * rounds_) + 1) * words.size_bytes();
    if (rows_.bytes < needed) rows_ = GlooMemory::zeros(needed);
    std::ranges::copy(words, row(heard_before(0)).begin());
    worker.start([this] {
      try {
        exchange();
      } catch (const std::exception& error) {
        failure_ = error.what();
      }
    });
  }

  /// Once it has ended: Gloo's error, or else the result.
  [[nodiscard]] const std::optional<std::string>& failure() const noexcept { return failure_; }
  [[nodiscard]] std::span<const std::uint64_t> result() const { return row(heard_before(rounds_)); }

 private:
  // Each message has a row of its own, since Gloo may still be sending an earlier round's.
  static std::size_t heard_before(std::size_t round) noexcept { return 2 * round; }
  static std::size_t received_in(std::size_t round) noexcept { return (2 * round) + 1; }

  [[nodiscard]] std::span<std::uint64_t> row(std::size_t index) const {
    return {rows_.as<std::uint64_t>() + (index * count_), count_};
  }

  void exchange() {
    const int size = group_->size();
    const int rank = group_->rank();
    // With the length as the tag, ranks that disagree about it time out. Gloo would end the
    // process.
    const auto tag = static_cast<int>(count_);
    const std::size_t bytes = count_ * sizeof(std::uint64_t);
    const auto message_of = [&](std::size_t index) { return rows_.part(index * bytes, bytes); };
    // Gloo sends only once it knows of the receive, so all are posted first.
    for (std::size_t round = 0; round < rounds_; ++round) {
      const int behind = (rank + size - (1 << round)) % size;
      work_.push_back(group_->receive(message_of(received_in(round)), behind, tag));
    }
    for (std::size_t round = 0; round < rounds_; ++round) {
      const int ahead = (rank + (1 << round)) % size;
      work_.push_back(group_->send(message_of(heard_before(round)), ahead, tag));
      work_[round]({});
      std::ranges::transform(row(heard_before(round)), row(received_in(round)),
                             row(heard_before(round + 1)).begin(),
                             [](std::uint64_t a, std::uint64_t b) { return a | b; });
    }
    for (std::size_t round = 0; round < rounds_; ++round) work_[rounds_ + round]({});
    work_.clear();
  }

  GlooGroup* group_ = nullptr;
  std::size_t count_ = 0;
  std::size_t rounds_ = 0;
  GlooMemory rows_;
  /// The receives, then the sends. After a failure they stay, since Gloo may still complete some.
  std::vector<GlooMessage> work_;
  std::optional<std::string> failure_;
};

}  // namespace gradsync::detail
