#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <numeric>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "gradsync/backend/detail/processes/job.hpp"
#include "gradsync/backend/detail/shm/staged_collectives.hpp"

namespace gradsync::detail {

/// The backend inside `backend::Processes`, on memory that the ranks inherit from their parent. It
/// carries the set-up, and everything if the ranks cannot map each other's memory.
class StagedChannel {
 public:
  StagedChannel(ProcessJob& job, int rank) : job_(&job), rank_(rank), size_(job.size()) {}

  [[nodiscard]] int rank() const noexcept { return rank_; }
  [[nodiscard]] int size() const noexcept { return size_; }
  [[nodiscard]] static Device& device() { return host_device(); }

  void open(Watch& /*watch*/) {
    if (!job_) throw UsageError("this Processes backend is in use. Give each reducer a duplicate.");
    const auto ranks = static_cast<std::size_t>(size_);
    std::vector<int> everyone(ranks);
    std::iota(everyone.begin(), everyone.end(), 0);
    group_ = std::make_unique<HostGroup>(job_->next_region(HostGroup::control_bytes(ranks)),
                                         everyone, rank_, PeerProcesses());
    staged_ = std::make_unique<StagedCollectives>(*group_);
  }

  void all_reduce(std::span<const View> views, double scale, Watch& watch) {
    const auto ended = ended_ranks(watch);
    staged_->all_reduce(group_->sign(1, views).call, views, scale, watch);
  }

  void reduce_scatter(View view, Bounds bounds, double scale, Watch& watch) {
    const auto ended = ended_ranks(watch);
    staged_->reduce_scatter(sign(2, view, bounds), view, bounds, scale, watch);
  }

  void all_to_all(ConstView send, Bounds bounds, View receive, Watch& watch) {
    const auto ended = ended_ranks(watch);
    staged_->all_to_all(sign(3, send, bounds), send, bounds, receive, watch);
  }

  void all_gather(View view, Bounds bounds, Watch& watch) {
    const auto ended = ended_ranks(watch);
    staged_->all_gather(sign(4, view, bounds), view, bounds, watch);
  }

  void broadcast(View view, int root, Watch& watch) {
    const auto ended = ended_ranks(watch);
    staged_->broadcast(sign(5 + static_cast<std::uint64_t>(root), view, {}), view, root, watch);
  }

  void combine_bits(std::span<std::uint64_t> words, Watch& watch) {
    const auto ended = ended_ranks(watch);
    staged_->combine_bits(words, watch);
  }

  void abort(std::string_view reason) noexcept {
    if (group_) group_->barrier().abort(rank_, reason);
  }
  void abort(const Departure& departure) noexcept {
    if (group_) group_->barrier().abort(departure.rank, departure.reason);
  }

  std::vector<int> roll_call() {
    return group_ ? group_->barrier().roll_call() : std::vector<int>();
  }

 private:
  struct Unowned {
    void operator()(ProcessJob* /*job*/) const noexcept {}
  };

  [[nodiscard]] std::uint64_t sign(std::uint64_t operation, ConstView view, Bounds bounds) const {
    const View bytes(nullptr, view.bytes(), DType::u8);
    return group_->sign(operation, {&bytes, 1}, bounds).call;
  }

  /// While the result lives, a wait ends if the parent has seen a rank's process end. That rank has
  /// passed all the barriers that it will, and closing the barrier fails only later ones.
  [[nodiscard]] ExtraCheck ended_ranks(Watch& watch) {
    return {watch, [this] {
              if (const auto rank = job_->first_ended())
                group_->barrier().abort(*rank, Departure::process_ended);
            }};
  }

  /// A move leaves it null. The job lasts as long as the process.
  std::unique_ptr<ProcessJob, Unowned> job_;
  int rank_;
  int size_;
  std::unique_ptr<HostGroup> group_;
  std::unique_ptr<StagedCollectives> staged_;
};

}  // namespace gradsync::detail
