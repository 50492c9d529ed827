#pragma once

#include <cstddef>
#include <cstdint>
#include <gradsync/backend/threads.hpp>
#include <span>
#include <utility>

namespace support {

/// What a backend was asked to do.
struct Traffic {
  std::size_t collectives = 0;  ///< Of data.
  std::size_t data_bytes = 0;
  std::size_t control_bytes = 0;
  std::size_t allocations = 0;
  std::size_t largest_allocation = ~std::size_t{0};  ///< Larger ones fail.
};

class Counting : public gradsync::backend::Threads {
 public:
  Counting(Threads end, Traffic& traffic) : Threads(std::move(end)), traffic_(&traffic) {}

  gradsync::Buffer allocate(std::size_t bytes, gradsync::Watch& /*watch*/) {
    if (bytes > traffic_->largest_allocation) throw gradsync::ResourceError("no memory is left.");
    ++traffic_->allocations;
    return device().allocate(bytes);
  }

  void all_reduce(std::span<const gradsync::View> views, double scale, gradsync::Watch& watch) {
    ++traffic_->collectives;
    for (const gradsync::View& view : views) traffic_->data_bytes += view.bytes();
    Threads::all_reduce(views, scale, watch);
  }

  void broadcast(gradsync::View view, int root, gradsync::Watch& watch) {
    ++traffic_->collectives;
    traffic_->data_bytes += view.bytes();
    Threads::broadcast(view, root, watch);
  }

  void combine_bits(std::span<std::uint64_t> words, gradsync::Watch& watch) {
    traffic_->control_bytes += words.size_bytes();
    Threads::combine_bits(words, watch);
  }

 private:
  Traffic* traffic_;
};

}  // namespace support
