#pragma once

// The kernel that brings master weights up to date, for an update rule that is not fused.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>

#include "gradsync/device/cuda/table.cuh"
#include "gradsync/device/master_weights.hpp"

namespace gradsync::detail::gpu {

struct RefreshEntry {
  float* masters;
  const void* values;
  std::uint32_t count;
  DType dtype;
};

struct RefreshBody {
  static constexpr unsigned threads = DefaultTiling::threads;
  static constexpr unsigned tile_length = threads * lanes<float>;

  Table<RefreshEntry, small_table> table;

  GRADSYNC_DEVICE void operator()(std::uint32_t tile, unsigned thread) const {
    const RefreshEntry entry = table.find(tile);
    const unsigned at = (tile * tile_length) + (thread * lanes<float>);
    if (at >= entry.count) return;
    entry.dtype == DType::f16 ? refresh<Half>(entry, at) : refresh<BFloat16>(entry, at);
  }

 private:
  template <class Value>
  static GRADSYNC_DEVICE void refresh(const RefreshEntry& entry, unsigned at) {
    const unsigned left = entry.count - at;
    auto masters = load_some(entry.masters + at, left);
    const auto values =
        load_some<Value, lanes<float>>(static_cast<const Value*>(entry.values) + at, left);
    GRADSYNC_UNROLL
    for (unsigned i = 0; i < lanes<float>; ++i) masters[i] = current_weight(masters[i], values[i]);
    store_some(entry.masters + at, left, masters);
  }
};

inline void launch_refresh(std::span<const Transfer> pairs, Stream stream) {
  const auto list = [&](const auto& add) {
    for (const Transfer& pair : pairs) {
      for (std::size_t done = 0; done < pair.to.count; done += DefaultTiling::longest) {
        const std::size_t count = std::min(pair.to.count - done, DefaultTiling::longest);
        add(RefreshEntry{static_cast<float*>(pair.to.data) + done,
                         pair.from.slice(done, count).data, static_cast<std::uint32_t>(count),
                         pair.from.dtype},
            divide_up(count, RefreshBody::tile_length));
      }
    }
  };
  RefreshBody body;
  body.table.fill(list, [&] { launch(body, body.table.tiles(), stream); });
}

}  // namespace gradsync::detail::gpu
