#pragma once

#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <gradsync/core/backend.hpp>
#include <gradsync/device/host/device.hpp>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <string_view>
#include <vector>

/// Backend: threads that pin copies of their data to a shared board. Every collective is built on
/// that one operation, `share`, which is where a transport of your own would go.
class Blackboard {
 public:
  struct Round {
    std::vector<std::byte> rows;  ///< One for each rank.
    int written = 0;
  };

  struct Board {
    std::mutex mutex;
    std::condition_variable changed;
    std::shared_ptr<Round> round;
    int gone = -1;  ///< The first rank that aborted.
    std::string reason;
  };

  Blackboard(Board& board, int rank, int size) : board_(&board), rank_(rank), size_(size) {}

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }
  static gradsync::Device& device() { return gradsync::host_device(); }

  void all_reduce(std::span<const gradsync::View> views, double scale, gradsync::Watch& watch) {
    for (const gradsync::View& view : views) {
      const auto round = share(view, watch);
      device().sum_rows(view, {round->rows.data(), view.count * size_, view.dtype}, scale, {});
    }
  }

  void broadcast(gradsync::View view, int root, gradsync::Watch& watch) {
    device().write(view, share(view, watch)->rows.data() + (root * view.bytes()), {});
  }

  void combine_bits(std::span<std::uint64_t> words, gradsync::Watch& watch) {
    const auto bytes = std::as_writable_bytes(words);
    const auto round = share({bytes.data(), bytes.size(), gradsync::DType::u8}, watch);
    for (std::size_t i = 0; i < round->rows.size(); ++i) bytes[i % bytes.size()] |= round->rows[i];
  }

  void abort(std::string_view reason) noexcept {
    const std::scoped_lock lock(board_->mutex);
    if (board_->gone >= 0) return;
    board_->gone = rank_;
    board_->reason = reason;
    board_->changed.notify_all();
  }

 private:
  /// Returns every rank's bytes, in rank order.
  std::shared_ptr<const Round> share(gradsync::ConstView mine, gradsync::Watch& watch) {
    std::unique_lock lock(board_->mutex);
    if (!board_->round || board_->round->written == size_) {
      board_->round = std::make_shared<Round>(Round{std::vector<std::byte>(mine.bytes() * size_)});
    }
    const std::shared_ptr<Round> round = board_->round;
    if (round->rows.size() != mine.bytes() * size_) {
      throw gradsync::MismatchError("the ranks are in different collectives");
    }
    device().read(round->rows.data() + (rank_ * mine.bytes()), mine, {});
    if (++round->written == size_) board_->changed.notify_all();
    while (round->written < size_) {
      if (board_->gone >= 0) {
        throw gradsync::PeerError(
            "rank " + std::to_string(board_->gone) + " left: " + board_->reason,
            {.ranks = {board_->gone}});
      }
      watch.check();  // throws at the deadline
      board_->changed.wait_for(lock, std::chrono::milliseconds(20));
    }
    return round;
  }

  Board* board_;
  int rank_;
  int size_;
};

static_assert(gradsync::CollectiveBackend<Blackboard>);
