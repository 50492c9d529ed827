#pragma once

// The bodies of device/host/device.hpp, which has the contracts.

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <new>
#include <span>

#ifdef __linux__
#include <sys/mman.h>
#endif

#include "gradsync/detail/util/linkage.hpp"
#include "gradsync/device/host/device.hpp"
#include "gradsync/device/host/rounded_sums.hpp"

namespace gradsync {
namespace detail {

GRADSYNC_INLINE void run_transfer(const Transfer& transfer, double factor) {
  const auto& [to, from, scale, add] = transfer;
  if (to.count == 0) return;
  if (from.data == nullptr) {
    if (!add) std::memset(to.data, 0, to.bytes());
  } else if (!add && to.dtype == from.dtype && scale * factor == 1) {
    if (to.data != from.data) copy_bytes(to.data, from.data, to.bytes());
  } else {
    visit_floating(to.dtype, [&]<class To>(To) {
      visit_floating(transfer.from.dtype, [&]<class From>(From) {
        transfer.add ? transfer_as<To, From, true>(transfer, factor)
                     : transfer_as<To, From, false>(transfer, factor);
      });
    });
  }
}

GRADSYNC_INLINE void sum_into(const SumOperands& operands, std::size_t count, DType dtype,
                              double scale) {
  const auto narrow_scale = static_cast<float>(scale);
  switch (operands.rounding) {
    case Rounding::none: break;
    case Rounding::bf16: return run_vectorized<SumLoop<float, true>>(operands, count, narrow_scale);
    case Rounding::half_terms: return sum_as_half_blocks(operands, count, narrow_scale, false);
    case Rounding::half_blocks: return sum_as_half_blocks(operands, count, narrow_scale, true);
  }
  if (operands.refill) return run_vectorized<PairSumLoop<true>>(operands, count, narrow_scale);
  if (dtype == DType::f32 && operands.source_count == 2 && operands.targets.size() <= 2) {
    return run_vectorized<PairSumLoop<false>>(operands, count, narrow_scale);
  }
  visit_floating(dtype, [&]<class T>(T) {
    run_vectorized<SumLoop<T>>(operands, count, static_cast<Wide<T>>(scale));
  });
}

/// Scales a view in place and returns its sum of squares, a cache-sized part at a time, so that
/// memory is crossed once.
inline double scale_and_square(View view, double scale) {
  constexpr std::size_t part_length = 4096;
  double total = 0;
  for (std::size_t first = 0; first < view.count; first += part_length) {
    const View part = view.slice(first, std::min(part_length, view.count - first));
    run_transfer({part, part, scale});
    const std::size_t readable = view.count - first;
    total += visit_floating(view.dtype, [&]<class T>(T) {
      return run_vectorized<SquareLoop<T>>(static_cast<const void*>(part.data), part.count,
                                           readable);
    });
  }
  return total;
}

/// Host memory and loops. It has no state, so all threads share one.
class HostDevice final : public Device, private BlockKernels {
 public:
  using Device::transfer;

  [[nodiscard]] Memory memory() const noexcept override { return Memory::host; }

  Buffer allocate(std::size_t bytes) override {
    constexpr std::size_t huge_page = std::size_t{1} << 21U;
    const bool large = bytes >= 4 * huge_page;
    const auto alignment = std::align_val_t{large ? huge_page : 64};
    void* data = ::operator new(bytes, alignment, std::nothrow);
    if (data == nullptr) throw ResourceError(cat("could not allocate ", bytes, " bytes."));
#ifdef __linux__
    if (large) (void)madvise(data, bytes - (bytes % huge_page), MADV_HUGEPAGE);
#endif
    return {data, [alignment](void* block) { ::operator delete(block, alignment); }};
  }

  void transfer(std::span<const Transfer> transfers, Stream /*stream*/, Gate gate) override {
    double factor = 1;
    if (!gate_is_open(gate, factor)) return;
    for (const Transfer& one : transfers) run_transfer(one, factor);
  }

  void sum_rows(View to, ConstView rows, double scale, Stream /*stream*/) override {
    if (to.count == 0) return;
    sum_into({{&to.data, 1}, &rows.data, rows.count / to.count, to.bytes()}, to.count, to.dtype,
             scale);
  }

  void measure(std::span<const View> views, double scale, double* squared_norm,
               Stream /*stream*/) override {
    double total = 0;
    for (const View& view : views) total += scale_and_square(view, scale);
    *squared_norm = total;
  }

  void quantize(View blocks, View values, Stream stream) override {
    quantize_with(blocks, values, {}, stream);
  }

  void dequantize(View values, ConstView blocks, Stream /*stream*/) override {
    const std::size_t count = values.count / QuantizedBlock::size;
    if (count == 0) return;
    const std::size_t rows = blocks.bytes() / sizeof(QuantizedBlock) / count;
    run_vectorized<DequantizeLoop>(static_cast<float*>(values.data),
                                   static_cast<const QuantizedBlock*>(blocks.data), count, rows);
  }

  void order(Stream /*first*/, Stream /*then*/) override {}

  void hold(std::span<Owner> owners, Stream /*stream*/) override {
    for (Owner& owner : owners) owner.reset();
  }

  void read(void* host, ConstView from, Stream /*stream*/) override {
    if (from.count > 0) std::memcpy(host, from.data, from.bytes());
  }

  void write(View to, const void* host, Stream /*stream*/) override {
    if (to.count > 0) std::memcpy(to.data, host, to.bytes());
  }

  BlockKernels* block_kernels() noexcept override { return this; }

 private:
  void quantize_with(View blocks, View values, Feedback feedback, Stream /*stream*/) override {
    run_vectorized<QuantizeLoop>(static_cast<QuantizedBlock*>(blocks.data),
                                 static_cast<float*>(values.data),
                                 values.count / QuantizedBlock::size, feedback);
  }

  void to_halves(View blocks, ConstView values, Stream /*stream*/) override {
    encode_halves(static_cast<HalfBlock*>(blocks.data), static_cast<const float*>(values.data),
                  values.count / HalfBlock::size);
  }

  void from_halves(View values, ConstView blocks, double scale, Stream /*stream*/) override {
    const std::size_t count = values.count / HalfBlock::size;
    if (count == 0) return;
    decode_halves(static_cast<float*>(values.data), static_cast<const HalfBlock*>(blocks.data),
                  count, blocks.bytes() / sizeof(HalfBlock) / count, static_cast<float>(scale));
  }
};

}  // namespace detail

GRADSYNC_INLINE Device& host_device() {
  // Never destroyed, since a reducer in a static object may outlive it.
  static Device* const device = new detail::HostDevice();
  return *device;
}

}  // namespace gradsync
