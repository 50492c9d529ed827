#pragma once

// The multi-tensor kernel: copy, zero, cast, scale and add, in any mix within one launch.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>

#include "gradsync/device/cuda/table.cuh"

namespace gradsync::detail::gpu {

enum class Operation : std::uint8_t { copy, assign, add };

struct TransferEntry {
  void* to;
  const void* from;  ///< Null for zeros, in a copy.
  double scale;
  std::uint32_t count;
  DType to_type;
  DType from_type;
  Operation operation;
};

template <class Bits>
struct CopyElement {
  GRADSYNC_DEVICE Bits operator()(Bits /*to*/, Bits from) const { return from; }
};

template <class To, class From>
struct ScaleElement {
  Wide<To, From> scale;
  bool add;
  GRADSYNC_DEVICE To operator()(To to, From from) const {
    return add ? scaled_added(to, from, scale) : scaled<To>(from, scale);
  }
};

template <class Tiles, unsigned Capacity>
struct TransferBody {
  static constexpr unsigned threads = Tiles::threads;

  Table<TransferEntry, Capacity> table;
  Gate gate;

  GRADSYNC_DEVICE void operator()(std::uint32_t tile, unsigned thread) const {
    double factor = 1;
    if (gate.squared_norm != nullptr) {
      const auto squared_norm = load<double>(gate.squared_norm);
      if (!gate_is_open({&squared_norm, gate.max_norm}, factor)) return;
    }
    const TransferEntry entry = table.find(tile);
    if (entry.operation == Operation::copy) {
      switch (entry.to_type) {
        case DType::u8: return copy<std::uint8_t>(entry, tile, thread);
        case DType::f16:
        case DType::bf16: return copy<std::uint16_t>(entry, tile, thread);
        case DType::f32:
        case DType::i32: return copy<std::uint32_t>(entry, tile, thread);
        default: return copy<std::uint64_t>(entry, tile, thread);
      }
    }
    with_floating(entry.to_type, [&](auto to) {
      with_floating(entry.from_type, [&](auto from) {
        using To = decltype(to);
        using From = decltype(from);
        const auto scale = static_cast<Wide<To, From>>(entry.scale * factor);
        run_tile<To, From>(entry, tile, thread,
                           ScaleElement<To, From>{scale, entry.operation == Operation::add});
      });
    });
  }

 private:
  template <class Bits>
  static GRADSYNC_DEVICE void copy(const TransferEntry& entry, unsigned tile, unsigned thread) {
    run_tile<Bits, Bits>(entry, tile, thread, CopyElement<Bits>{});
  }

  // The wider side moves 16 bytes an access and the narrower side as many elements, so that a warp
  // covers consecutive memory on both.
  template <class To, class From, class Element>
  static GRADSYNC_DEVICE void run_tile(const TransferEntry& entry, unsigned tile, unsigned thread,
                                       Element element) {
    constexpr unsigned width = lanes<To> < lanes<From> ? lanes<To> : lanes<From>;
    constexpr unsigned per_sweep = threads * Tiles::unroll;
    const auto* from = static_cast<const From*>(entry.from);
    auto* to = static_cast<To*>(entry.to);
    const bool add = entry.operation == Operation::add;

    unsigned begin = tile * per_sweep * width;
    const unsigned end =
        entry.count - begin < per_sweep * width ? entry.count : begin + (per_sweep * width);
    if (is_aligned(to, width * sizeof(To)) && is_aligned(from, width * sizeof(From))) {
      const unsigned whole = end - ((end - begin) % width);
      sweep<width>(to, from, begin + (thread * width), whole, add, element);
      begin = whole;
    }
    for (; begin < end; begin += per_sweep) sweep<1>(to, from, begin + thread, end, add, element);
  }

  template <unsigned Width, class To, class From, class Element>
  static GRADSYNC_DEVICE void sweep(To* to, const From* from, unsigned first, unsigned end,
                                    bool add, Element element) {
    if (first >= end) return;
    // Kept as words until they are used, so that no unpacking stalls the later loads.
    Array<Word<Width * sizeof(From)>, Tiles::unroll> sources{};
    Array<Word<Width * sizeof(To)>, Tiles::unroll> targets{};
    GRADSYNC_UNROLL
    for (unsigned u = 0; u < Tiles::unroll; ++u) {
      const unsigned at = first + (u * threads * Width);
      if (at < end && from != nullptr) sources[u] = load<Word<Width * sizeof(From)>>(from + at);
      if (at < end && add) targets[u] = load<Word<Width * sizeof(To)>>(to + at);
    }
    GRADSYNC_UNROLL
    for (unsigned u = 0; u < Tiles::unroll; ++u) {
      const unsigned at = first + (u * threads * Width);
      if (at >= end) break;
      const auto source = same_bits<Array<From, Width>>(sources[u]);
      auto target = same_bits<Array<To, Width>>(targets[u]);
      GRADSYNC_UNROLL
      for (unsigned i = 0; i < Width; ++i) target[i] = element(target[i], source[i]);
      store(to + at, target);
    }
  }
};

/// Calls `add(entry, tiles)` for each part of a transfer.
template <class Tiles, class Add>
void list_entries(const Transfer& transfer, bool clipping, const Add& add) {
  const View to = transfer.to;
  const ConstView from = transfer.from;
  const bool zeros = from.data == nullptr;
  const bool plain = from.dtype == to.dtype && transfer.scale == 1 && !transfer.add && !clipping;
  if (to.count == 0 || (zeros && transfer.add) || (plain && from.data == to.data)) return;

  Operation operation = transfer.add ? Operation::add : Operation::assign;
  if (zeros || plain) operation = Operation::copy;
  const DType from_type = zeros ? to.dtype : from.dtype;
  const std::size_t width = vector_bytes / std::max(size_of(to.dtype), size_of(from_type));
  const std::size_t tile = Tiles::threads * Tiles::unroll * width;
  const auto part = [&](std::size_t offset, std::size_t count) {
    add(TransferEntry{to.slice(offset, count).data,
                      zeros ? nullptr : from.slice(offset, count).data, transfer.scale,
                      static_cast<std::uint32_t>(count), to.dtype, from_type, operation},
        divide_up(count, tile));
  };

  // If both sides are off by the same number of elements, a short head lets the rest be aligned.
  const auto head_of = [width](const void* data, DType dtype) {
    return (width - (reinterpret_cast<std::uintptr_t>(data) / size_of(dtype) % width)) % width;
  };
  std::size_t done = head_of(to.data, to.dtype);
  if (to.count < tile || (!zeros && head_of(from.data, from_type) != done)) done = 0;
  if (done > 0) part(0, done);
  for (; done < to.count; done += Tiles::longest) {
    part(done, std::min(to.count - done, std::size_t{Tiles::longest}));
  }
}

template <class Tiles = DefaultTiling>
void launch_transfers(std::span<const Transfer> transfers, Gate gate, Stream stream) {
  const bool clipping = gate.squared_norm != nullptr && gate.max_norm > 0;
  const auto list = [&](const auto& add) {
    for (const Transfer& transfer : transfers) list_entries<Tiles>(transfer, clipping, add);
  };
  const auto run = [&](auto& body) {
    body.gate = gate;
    body.table.fill(list, [&] { launch(body, body.table.tiles(), stream); });
  };
  if (transfers.size() <= small_table && workload_of(list).entries <= small_table) {
    TransferBody<Tiles, small_table> body;
    run(body);
  } else {
    TransferBody<Tiles, large_table> body;
    run(body);
  }
}

}  // namespace gradsync::detail::gpu
