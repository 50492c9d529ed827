#pragma once

// Runs the threads of a kernel on the host, a warp at a time.

#include <vector_types.h>

#include <algorithm>
#include <array>
#include <functional>

#include "sim/kernel.hpp"
#include "sim/sectors.hpp"

// One kernel runs at a time.
inline uint3 blockIdx;
inline uint3 threadIdx;

namespace sim {

/// Lanes run one after another. One that needs its neighbours' values runs them from within that
/// call, so it takes no threads and no fibers, but a lane can make only one such exchange.
class Warp {
 public:
  static constexpr unsigned size = 32;
  static inline Warp* current = nullptr;

  template <class Argument>
  void run(void (*entry)(Argument), const Argument& argument, unsigned first, unsigned lanes) {
    const auto thread = [&] { entry(argument); };
    thread_ = std::cref(thread);
    current = this;
    first_ = first;
    lanes_ = lanes;
    started_ = arrived_ = 0;
    while (started_ < lanes_) {
      enter(started_++);
      entry(argument);  // not through `thread_`, which is slow in a build with no optimisation
    }
    current = nullptr;
    Sectors::end_warp();
  }

  unsigned reduce_max(unsigned mask, unsigned value) {
    const unsigned lane = threadIdx.x - first_;
    if ((arrived_ >> lane & 1U) != 0) fault("a lane makes two exchanges, which is not simulated");
    if ((mask >> lane & 1U) == 0) fault("a lane is not in its own mask");
    arrived_ |= 1U << lane;
    offers_[lane] = {mask, value};
    while ((arrived_ & mask) != mask && started_ < lanes_) {
      enter(started_++);
      thread_();
    }
    enter(lane);
    for (unsigned other = 0; other < size; ++other) {
      if ((mask >> other & 1U) == 0) continue;
      if ((arrived_ >> other & 1U) == 0 || offers_[other].mask != mask) {
        fault("a lane of a mask is absent, or has another mask");
      }
      value = std::max(value, offers_[other].value);
    }
    return value;
  }

 private:
  struct Offer {
    unsigned mask;
    unsigned value;
  };

  [[gnu::always_inline]] void enter(unsigned lane) const {
    threadIdx.x = first_ + lane;
    Sectors::lane = lane;
  }

  std::function<void()> thread_;
  unsigned first_ = 0;
  unsigned lanes_ = 0;
  unsigned started_ = 0;
  unsigned arrived_ = 0;  ///< A bit for each lane that has made its offer.
  std::array<Offer, size> offers_{};
};

template <class Argument>
void run_grid(void (*entry)(Argument), const Argument& argument, unsigned blocks,
              unsigned threads) {
  Warp warp;
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    for (unsigned first = 0; first < threads; first += Warp::size) {
      warp.run(entry, argument, first, std::min(threads - first, Warp::size));
    }
  }
}

}  // namespace sim

inline unsigned __reduce_max_sync(unsigned mask, unsigned value) {
  return sim::Warp::current->reduce_max(mask, value);
}
