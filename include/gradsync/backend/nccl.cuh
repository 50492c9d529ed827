#pragma once

#include <nccl.h>

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "gradsync/backend/detail/nccl/connection.cuh"
#include "gradsync/core/backend.hpp"

namespace gradsync {

/// The resources of a `backend::Nccl`.
struct NcclOptions {
  /// The GPU. If empty, the calling thread's current one, or that of the caller's communicator.
  std::optional<int> device{};
  /// The stream for collectives, which must outlive the backend and not be `cudaStreamPerThread`.
  /// If empty, a new high-priority one.
  std::optional<Stream> stream{};
  /// Where device memory comes from. If empty, `cudaMalloc`.
  CudaAllocator allocator{};
  /// Take buckets from `ncclMemAlloc` and register them with NCCL. The same on every rank.
  bool register_buffers = false;
  /// For the backend's communicator: CTA limits, the network and so on. Start from
  /// `NCCL_CONFIG_INITIALIZER`. The constructor copies the strings, and `blocking` is ignored.
  std::optional<ncclConfig_t> config{};
  /// Where the memory for late gradients and sparse rows comes from. See `CudaDevice`.
  CudaStreamAllocator stream_allocator{};
};

namespace backend {

/// GPUs, one for each rank, over a private NCCL communicator. Collectives are queued on `stream()`.
/// A thread aborts the communicator when one passes the deadline or fails, so that the caller's own
/// waits on the GPU end too; the next call then throws. No constructor is collective.
class Nccl {
 public:
  /// Over a host backend, which carries the set-up, the step record and the news of failures.
  template <class Host>
    requires(!std::same_as<Host, Nccl> && CollectiveBackend<Host>)
  explicit Nccl(Host host, NcclOptions options = {})
      : Nccl(over_host(Any(std::move(host))), std::move(options)) {}

  /// Over the caller's callback. Errors cannot name a missing rank.
  explicit Nccl(NcclBootstrap bootstrap, NcclOptions options = {})
      : Nccl(over_callback(std::move(bootstrap)), std::move(options)) {}

  /// Over the ranks of the caller's communicator, which `open` splits to pass an id and does not
  /// use again. The host waits for the GPU once a step, and errors cannot name a missing rank.
  explicit Nccl(ncclComm_t communicator, NcclOptions options = {})
      : Nccl(over_communicator(communicator), on_its_device(communicator, std::move(options))) {}

  [[nodiscard]] int rank() const noexcept { return connection_->rank(); }
  [[nodiscard]] int size() const noexcept { return connection_->size(); }
  [[nodiscard]] CudaDevice& device() const noexcept { return connection_->device(); }
  [[nodiscard]] Stream stream() const noexcept { return connection_->stream(); }

  /// NCCL chooses its algorithms and does not tell. This is what its rings would have sent.
  [[nodiscard]] std::size_t total_bytes_sent() const noexcept { return bytes_sent_; }

  void open(Watch& watch) { connection_->open(watch); }

  Buffer allocate(std::size_t bytes, Watch& watch) {
    return registered_ ? connection_->allocate_registered(bytes, watch) : device().allocate(bytes);
  }

  void all_reduce(std::span<const View> views, double scale, Watch& watch) {
    prescale(views, scale);
    calls_.clear();
    for (const View& view : views) {
      if (view.count > 0) calls_.push_back(Call::in_place(Call::all_reduce, view));
    }
    queue("ncclAllReduce", watch);
  }

  void reduce_scatter(View view, Bounds bounds, double scale, Watch& watch) {
    prescale({&view, 1}, scale);
    calls_.clear();
    if (are_equal(bounds)) {
      const View own = slice_of(view, bounds, rank());
      calls_.push_back({Call::reduce_scatter, view.data, own.data, own.count, view.dtype});
    } else {
      for_each_slice(view, bounds, [&](int owner, View slice) {
        calls_.push_back(Call::in_place(Call::reduce, slice, owner));
      });
    }
    queue("ncclReduceScatter", watch);
  }

  void all_gather(View view, Bounds bounds, Watch& watch) {
    calls_.clear();
    if (are_equal(bounds)) {
      const View own = slice_of(view, bounds, rank());
      calls_.push_back({Call::all_gather, own.data, view.data, own.count, view.dtype});
    } else {
      for_each_slice(view, bounds, [&](int owner, View slice) {
        calls_.push_back(Call::in_place(Call::broadcast, slice, owner));
      });
    }
    queue("ncclAllGather", watch);
  }

  void all_to_all(ConstView send, Bounds bounds, View receive, Watch& watch) {
    calls_.clear();
    for_each_slice(send, bounds, [&](int owner, ConstView slice) {
      calls_.push_back({Call::send, slice.data, nullptr, slice.count, send.dtype, owner});
    });
    const std::size_t count = slice_of(send, bounds, rank()).count;
    for (int peer = 0; peer < size() && count > 0; ++peer) {
      const View row = receive.slice(static_cast<std::size_t>(peer) * count, count);
      calls_.push_back({Call::receive, nullptr, row.data, count, send.dtype, peer});
    }
    queue("ncclSend and ncclRecv", watch);
  }

  void broadcast(View view, int root, Watch& watch) {
    if (view.count == 0) return;
    calls_.assign(1, Call::in_place(Call::broadcast, view, root));
    queue("ncclBroadcast", watch);
  }

  void combine_bits(std::span<std::uint64_t> words, Watch& watch) {
    connection_->combine_bits(words, watch);
  }

  void check(Watch& watch) {
    connection_->check(watch);
    connection_->release_finished();
  }

  void drain(Watch& watch) { connection_->drain(watch); }
  std::vector<int> roll_call() { return connection_->roll_call(); }

  void abort(std::string_view reason) noexcept {
    if (connection_) connection_->abort(reason);
  }

 private:
  using Call = detail::gpu::NcclCall;
  using Peers = detail::gpu::Peers;

  Nccl(Peers peers, NcclOptions options)
      : connection_(std::make_unique<detail::gpu::Connection>(
            std::move(peers), options.device, options.stream, std::move(options.allocator),
            std::move(options.stream_allocator), detail::gpu::NcclConfig(options.config))),
        registered_(options.register_buffers) {}

  static Peers over_host(Any host) {
    if (host.device().memory() != Memory::host) {
      throw UsageError("the backend under NCCL must work on host memory, as Threads and Mpi do.");
    }
    const NcclBootstrap ranks{host.rank(), host.size()};
    return {ranks, std::move(host)};
  }

  static Peers over_callback(NcclBootstrap bootstrap) {
    if (bootstrap.rank < 0 || bootstrap.rank >= bootstrap.size) {
      throw UsageError(
          detail::cat("there is no rank ", bootstrap.rank, " in a group of ", bootstrap.size, "."));
    }
    if (bootstrap.size > 1 && !bootstrap.share_id && !bootstrap.combine_bits) {
      throw UsageError("an NcclBootstrap of several ranks needs share_id or combine_bits.");
    }
    return {std::move(bootstrap)};
  }

  static Peers over_communicator(ncclComm_t communicator) {
    if (communicator == nullptr) throw UsageError("the NCCL communicator is null.");
    Peers peers;
    peers.communicator = communicator;
    require(ncclCommUserRank(communicator, &peers.bootstrap.rank));
    require(ncclCommCount(communicator, &peers.bootstrap.size));
    return peers;
  }

  static NcclOptions on_its_device(ncclComm_t communicator, NcclOptions options) {
    if (communicator == nullptr) throw UsageError("the NCCL communicator is null.");
    int device = 0;
    require(ncclCommCuDevice(communicator, &device));
    if (options.device.value_or(device) != device) {
      throw UsageError(detail::cat("the NCCL communicator is on GPU ", device,
                                   ", but NcclOptions::device is ", *options.device, "."));
    }
    options.device = device;
    return options;
  }

  static void require(ncclResult_t result) { detail::gpu::check(result, "an NCCL call"); }

  static bool are_equal(Bounds bounds) noexcept {
    for (std::size_t r = 1; r < bounds.size(); ++r) {
      if (bounds[r] != r * bounds[1]) return false;
    }
    return bounds[1] > 0;
  }

  template <class Void, class Visit>
  void for_each_slice(BasicView<Void> view, Bounds bounds, const Visit& visit) const {
    for (int owner = 0; owner < size(); ++owner) {
      const auto slice = slice_of(view, bounds, owner);
      if (slice.count > 0) visit(owner, slice);
    }
  }

  void queue(const char* name, Watch& watch) {
    connection_->queue(name, watch, calls_);
    for (const Call& call : calls_) bytes_sent_ += call.bytes_sent(rank(), size());
  }

  // Before the sum, so that 16-bit values cannot overflow, and not by ncclAvg, whose factor is
  // rounded to the wire's type.
  void prescale(std::span<const View> views, double scale) {
    if (scale == 1) return;
    scaling_.clear();
    for (const View& view : views) scaling_.push_back({view, view, scale});
    device().transfer(scaling_, stream());
  }

  std::unique_ptr<detail::gpu::Connection> connection_;
  bool registered_;
  std::vector<Transfer> scaling_;
  std::vector<Call> calls_;
  std::size_t bytes_sent_ = 0;
};

static_assert(SlicingBackend<Nccl>);

}  // namespace backend
}  // namespace gradsync
