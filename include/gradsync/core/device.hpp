#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "gradsync/core/block_kernels.hpp"
#include "gradsync/core/errors.hpp"
#include "gradsync/core/graph_capture.hpp"
#include "gradsync/core/row_sums.hpp"
#include "gradsync/core/view.hpp"

namespace gradsync {

/// `to = scale * from`, or with `add`, `to += scale * from`: computed in fp32, or in fp64 if either
/// side is fp64. The counts are equal. Null `from.data` means zeros. `from` is `to` or is apart
/// from it. A plain copy (one dtype, scale 1, no `add`) keeps every bit, and it and zeroing are the
/// only transfers that integers have.
struct Transfer {
  View to;
  ConstView from;
  double scale = 1;
  bool add = false;
};

/// The transfer that fills `to` with zeros.
inline Transfer zeroing(View to) noexcept {
  return {to, ConstView(nullptr, to.count, to.dtype, to.memory)};
}

/// Makes transfers depend on a squared norm in device memory, so that the host need not read it.
struct Gate {
  /// If set, nothing is written unless this value is finite.
  const double* squared_norm = nullptr;
  /// If positive, nothing is written unless the norm exceeds it, and each scale is multiplied by
  /// `max_norm / norm`.
  double max_norm = 0;
};

/// 64 values on the 8-bit wire: element `i` is `scale * codes[i]`. A block that held a non-finite
/// value has a NaN scale.
struct QuantizedBlock {
  static constexpr std::size_t size = 64;
  float scale;
  std::int8_t codes[size];  // NOLINT(modernize-avoid-c-arrays): used in CUDA kernels
};

/// The memory and kernels of one device, as backends and wires use them. On the host each call is
/// complete when it returns, and may come from any thread. On a GPU it is queued on `stream`, and
/// calls come from one thread at a time. Only `allocate`, `allocate_async`, `read` and `write` may
/// block or allocate in a steady step.
class Device {
 public:
  Device() = default;
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  virtual ~Device() = default;

  [[nodiscard]] virtual Memory memory() const noexcept = 0;

  /// Uninitialised memory, aligned to 64 bytes. It may outlive the device. Throws `ResourceError`.
  virtual Buffer allocate(std::size_t bytes) = 0;

  /// Like `allocate`, for work that is queued on `stream` from now on, or is ordered after that.
  /// Neither taking nor dropping it needs to wait for the device, so drop it only when no queued
  /// work can touch it: pass it to `hold`. It may outlive the device and the stream.
  virtual Buffer allocate_async(std::size_t bytes, Stream /*stream*/) { return allocate(bytes); }

  /// Runs transfers whose targets do not overlap, in as few launches as it can.
  virtual void transfer(std::span<const Transfer> transfers, Stream stream, Gate gate) = 0;
  void transfer(std::span<const Transfer> transfers, Stream stream) {
    transfer(transfers, stream, Gate{});
  }
  void transfer(const Transfer& one, Stream stream) { transfer({&one, 1}, stream, Gate{}); }

  /// `to = scale * (row 0 + row 1 + ...)`, added in that order in fp32 (fp64 for fp64) and rounded
  /// once. `rows` holds a whole number of rows of `to.count` elements, of the dtype of `to`.
  virtual void sum_rows(View to, ConstView rows, double scale, Stream stream) = 0;

  /// Multiplies the views by `scale` unless it is 1, and stores the sum of the squares of the
  /// results in device memory, added in fp64 in an order that depends only on the views' sizes.
  virtual void measure(std::span<const View> views, double scale, double* squared_norm,
                       Stream stream) = 0;

  /// Encodes fp32 `values` (whole blocks) into the bytes of `blocks`, and leaves the rounding error
  /// in `values`. Only the int8 wire needs this and the next, which by default throw `UsageError`.
  virtual void quantize(View /*blocks*/, View /*values*/, Stream /*stream*/) { refuse_int8(); }

  /// Decodes and adds rows of blocks, in order, into fp32 `values`, which has the length of one
  /// row.
  virtual void dequantize(View /*values*/, ConstView /*blocks*/, Stream /*stream*/) {
    refuse_int8();
  }

  /// Makes work queued on `then` from now on wait for all that is queued on `first`.
  virtual void order(Stream first, Stream then) = 0;

  /// Takes the owners, and drops them some time after all that is queued on `stream` has run.
  virtual void hold(std::span<Owner> owners, Stream stream) = 0;

  /// Copies to or from host memory after all that is queued on `stream`, and waits for the copy.
  virtual void read(void* host, ConstView from, Stream stream) = 0;
  virtual void write(View to, const void* host, Stream stream) = 0;

  /// Opens and closes a named range for the device's profiler, on the calling thread.
  virtual void begin_range(const char* /*name*/) noexcept {}
  virtual void end_range() noexcept {}

  /// Kernels for sparse rows, made at set-up. With none, such rows are added by `transfer`.
  virtual std::unique_ptr<RowSums> make_row_sums(Stream /*stream*/) { return nullptr; }

  /// With none, a framework cannot capture a step in a graph.
  virtual GraphCapture* graph_capture() noexcept { return nullptr; }

  /// For gradsync's own devices. Another device for host memory gets the host's, and on another
  /// GPU the wires use the calls above.
  virtual detail::BlockKernels* block_kernels() noexcept { return nullptr; }

 private:
  [[noreturn]] static void refuse_int8() {
    throw UsageError("the int8 wire needs a device that implements quantize and dequantize.");
  }
};

}  // namespace gradsync
