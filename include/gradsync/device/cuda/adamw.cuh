#pragma once

// AdamW on many shards in one launch. It reads the norm and the step counts from device memory.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>

#include "gradsync/device/adamw.hpp"
#include "gradsync/device/cuda/table.cuh"

namespace gradsync::detail::gpu {

struct AdamWEntry {
  const void* gradient;
  void* weights;
  void* values;  ///< Null unless `weights` are master weights.
  void* mean;
  void* square;
  const double* step;
  AdamWOptions settings;
  std::uint32_t count;
  DType value_type;
  DType gradient_type;
};

struct AdamWBody {
  static constexpr unsigned threads = DefaultTiling::threads;
  /// A thread works out the step's constants once for this many elements.
  static constexpr unsigned tile_length = threads * 32;

  Table<AdamWEntry, 128> table;
  UpdateOptions options;
  const double* squared_norm;

  GRADSYNC_DEVICE void operator()(std::uint32_t tile, unsigned thread) const {
    const AdamWEntry& entry = table.find(tile);
    visit_adamw_types(entry.value_type, entry.gradient_type, [&](auto value, auto gradient) {
      run_tile<decltype(value), decltype(gradient)>(entry, tile * tile_length, thread);
    });
  }

 private:
  template <class Value, class Gradient>
  GRADSYNC_DEVICE void run_tile(const AdamWEntry& entry, unsigned begin, unsigned thread) const {
    using W = Wide<Value>;
    constexpr unsigned width = lanes<W>;
    const unsigned end = entry.count - begin < tile_length ? entry.count : begin + tile_length;
    unsigned at = begin + (thread * width);
    if (at >= end) return;
    const auto squared = load<double>(squared_norm);
    if (!is_finite(squared)) return;
    const AdamWStep<W> step(entry.settings, options, squared, load<double>(entry.step));
    for (; at < end; at += threads * width) update<Value, Gradient>(entry, at, end - at, step);
  }

  /// The elements of one 16-byte access to the weights, of which `left` exist.
  template <class Value, class Gradient, class W>
  static GRADSYNC_DEVICE void update(const AdamWEntry& entry, unsigned at, unsigned left,
                                     const AdamWStep<W>& step) {
    constexpr unsigned width = lanes<W>;
    constexpr bool has_master = sizeof(Value) == 2;
    const auto gradient =
        load_some<Gradient, width>(static_cast<const Gradient*>(entry.gradient) + at, left);
    auto mean = load_some(static_cast<W*>(entry.mean) + at, left);
    auto square = load_some(static_cast<W*>(entry.square) + at, left);
    auto weights = load_some(static_cast<W*>(entry.weights) + at, left);
    [[maybe_unused]] Array<Value, width> values{};
    if constexpr (has_master) {
      values = load_some<Value, width>(static_cast<Value*>(entry.values) + at, left);
    }
    GRADSYNC_UNROLL
    for (unsigned i = 0; i < width; ++i) {
      step.advance_moments(gradient[i], mean[i], square[i]);
      const W root = std::sqrt(square[i]);
      if constexpr (has_master) {
        weights[i] = step.new_master(weights[i], values[i], mean[i], root);
      } else {
        weights[i] = step.new_weight(weights[i], mean[i], root);
      }
    }
    store_some(static_cast<W*>(entry.mean) + at, left, mean);
    store_some(static_cast<W*>(entry.square) + at, left, square);
    store_some(static_cast<W*>(entry.weights) + at, left, weights);
    if constexpr (has_master) store_some(static_cast<Value*>(entry.values) + at, left, values);
  }
};

/// `settings` is by parameter id.
inline void launch_adamw(std::span<const ShardUpdate> shards,
                         std::span<const AdamWOptions> settings, const UpdateContext& context) {
  const auto list = [&](const auto& add) {
    for (const ShardUpdate& shard : shards) {
      for (std::size_t done = 0; done < shard.weights.count; done += DefaultTiling::longest) {
        const std::size_t count = std::min(shard.weights.count - done, DefaultTiling::longest);
        const auto part = [&](auto view) {
          return view.data == nullptr ? nullptr : view.slice(done, count).data;
        };
        add(AdamWEntry{part(shard.gradient), part(shard.weights), part(shard.values),
                       part(shard.state[0]), part(shard.state[1]), shard.device_step,
                       settings[shard.id], static_cast<std::uint32_t>(count), value_type(shard),
                       shard.gradient.dtype},
            divide_up(count, AdamWBody::tile_length));
      }
    }
  };
  AdamWBody body;
  body.options = context.options;
  body.squared_norm = context.squared_norm;
  body.table.fill(list, [&] { launch(body, body.table.tiles(), context.stream); });
}

}  // namespace gradsync::detail::gpu
