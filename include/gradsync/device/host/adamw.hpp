#pragma once

// AdamW on the host, in one pass over memory.

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <type_traits>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

#include "gradsync/device/adamw.hpp"
#include "gradsync/device/host/loops.hpp"

namespace gradsync::detail {

/// Compilers do not vectorise `std::sqrt` unless the user passes -fno-math-errno.
template <class W>
GRADSYNC_HOST_INLINE void square_roots(W* roots, const W* squares, std::size_t count) {
  std::size_t i = 0;
#ifdef __x86_64__
  if constexpr (std::is_same_v<W, float>) {
    for (; i + 4 <= count; i += 4) _mm_storeu_ps(roots + i, _mm_sqrt_ps(_mm_loadu_ps(squares + i)));
  }
#endif
  for (; i < count; ++i) roots[i] = std::sqrt(squares[i]);
}

template <class Value, class Gradient>
struct AdamWLoop {
  using W = Wide<Value>;
  static constexpr std::size_t length = 64;

  struct Arrays {
    const void* gradient;
    void* weights;
    void* values;
    W* mean;
    W* square;
  };

  GRADSYNC_HOST_INLINE static void run(Arrays arrays, std::size_t count, AdamWStep<W> step) {
    std::size_t first = 0;
    for (; first + length <= count; first += length) {
      const std::size_t ahead = std::min(first + (lead<W> / 2), count - length);
      prefetch<Gradient, length>(arrays.gradient, ahead);
      prefetch<W, length>(arrays.mean, ahead);
      prefetch<W, length>(arrays.square, ahead);
      prefetch<W, length>(arrays.weights, ahead);
      if constexpr (sizeof(Value) == 2) prefetch<Value, length>(arrays.values, ahead);
      block<length>(arrays, first, step);
    }
    for (; first < count; ++first) block<1>(arrays, first, step);
  }

  template <std::size_t Count>
  GRADSYNC_HOST_INLINE static void block(const Arrays& arrays, std::size_t first,
                                         const AdamWStep<W>& step) {
    W* mean = arrays.mean + first;
    W* square = arrays.square + first;
    GRADSYNC_INDEPENDENT
    for (std::size_t k = 0; k < Count; ++k) {
      step.advance_moments(load_at<Gradient>(arrays.gradient, first + k), mean[k], square[k]);
    }
    W roots[Count];  // NOLINT(modernize-avoid-c-arrays): std::array's members may not inline here
    square_roots(roots, square, Count);
    GRADSYNC_INDEPENDENT
    for (std::size_t k = 0; k < Count; ++k) {
      const W weight = load_at<W>(arrays.weights, first + k);
      if constexpr (sizeof(Value) == 2) {
        auto value = load_at<Value>(arrays.values, first + k);
        store_at(arrays.weights, first + k, step.new_master(weight, value, mean[k], roots[k]));
        store_at(arrays.values, first + k, value);
      } else {
        store_at(arrays.weights, first + k, step.new_weight(weight, mean[k], roots[k]));
      }
    }
  }
};

inline void run_adamw(const ShardUpdate& shard, const AdamWOptions& settings,
                      const UpdateContext& context) {
  visit_adamw_types(
      value_type(shard), shard.gradient.dtype, [&]<class Value, class Gradient>(Value, Gradient) {
        using Loop = AdamWLoop<Value, Gradient>;
        using W = Loop::W;
        const typename Loop::Arrays arrays{shard.gradient.data, shard.weights.data,
                                           shard.values.data, static_cast<W*>(shard.state[0].data),
                                           static_cast<W*>(shard.state[1].data)};
        const AdamWStep<W> step(settings, context.options, *context.squared_norm,
                                *shard.device_step);
        // The types that hosts seldom train in are compiled once, to save compile time.
        if constexpr (std::is_same_v<Value, float> || std::is_same_v<Value, BFloat16>) {
          run_vectorized<Loop>(arrays, shard.weights.count, step);
        } else {
          run_portable<Loop>(arrays, shard.weights.count, step);
        }
      });
}

}  // namespace gradsync::detail
