#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "gradsync/backend/any.hpp"
#include "gradsync/backend/detail/nccl/bit_staging.hpp"
#include "gradsync/backend/detail/nccl/late_releases.hpp"
#include "gradsync/backend/detail/nccl/monitor.hpp"
#include "gradsync/backend/nccl/bootstrap.hpp"
#include "gradsync/device/cuda/device.cuh"

namespace gradsync::detail::gpu {

/// How a rank reaches the others before it has a communicator: by exactly one of these.
struct Peers {
  NcclBootstrap bootstrap{};
  std::optional<backend::Any> host{};
  ncclComm_t communicator = nullptr;
};

/// A rank's stream, communicator and control channel, from set-up to failure or close.
class Connection {
 public:
  Connection(Peers peers, std::optional<int> device, std::optional<Stream> stream,
             CudaAllocator allocator, CudaStreamAllocator stream_allocator, NcclConfig config)
      : peers_(std::move(peers)),
        device_(device, std::move(allocator), std::move(stream_allocator)),
        communicator_(std::make_shared<Communicator>(device_.index(), std::move(config))) {
    const OnDevice on(device_.index());
    if (stream == Stream(cudaStreamPerThread)) {
      throw UsageError(
          "NcclOptions::stream cannot be cudaStreamPerThread, since collectives are launched from "
          "another thread. Create a stream, or leave the option empty.");
    }
    if (!stream) own_stream_ = make_urgent_stream();
    stream_ = stream.value_or(Stream(own_stream_.get()));
  }

  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;

  ~Connection() {
    const OnDevice on(device_.index());
    const bool healthy = monitor_ && !monitor_->failed();
    monitor_.reset();
    peers_.host.reset();  // which tells the peers that wait for this rank
    if (healthy) communicator_->close();
    communicator_->abort();
    // NCCL frees it only when the host's other ranks free theirs, which may be much later.
    communicator_->await_release(std::min(patience_, time_to_unblock));
    if (!communicator_->released()) LateReleases::add(communicator_, patience_);
  }

  [[nodiscard]] int rank() const noexcept { return peers_.bootstrap.rank; }
  [[nodiscard]] int size() const noexcept { return peers_.bootstrap.size; }
  [[nodiscard]] CudaDevice& device() noexcept { return device_; }
  [[nodiscard]] Stream stream() const noexcept { return stream_; }

  void open(Watch& watch) {
    const OnDevice on(device_.index());
    patience_ = std::min(patience_, watch.options().deadline);
    if (peers_.host) peers_.host->open(watch);
    if (!has_host_channel()) {
      staging_.emplace(device_);
      uncaptured_stream_ = make_urgent_stream();
    }
    const ncclUniqueId id = agree_on_id(watch);
    watch.restart();
    communicator_->create(id, rank(), size(), watch);
    peers_.bootstrap.share_id = nullptr;
    monitor_.emplace(*communicator_, device_.capture_.signals(), device_.index(), watch.options());
    monitor_->watch_processes(
        PeerProcesses::gather(rank(), size(), [&](auto words) { combine_bits(words, watch); }));
    warm_up(watch);
  }

  /// Queues `calls` as one group, under the deadline.
  void queue(const char* name, Watch& watch, std::span<const NcclCall> calls) {
    check(watch);
    const OnDevice on(device_.index());
    require_capture(capturing());
    launch(name, stream_, watch, calls);
    if (capturing()) {
      captured_ = true;
    } else {
      monitor_->track(watch.activity(), stream_);
    }
  }

  void combine_bits(std::span<std::uint64_t> words, Watch& watch) {
    check(watch);
    const OnDevice on(device_.index());
    if (!capturing()) require_capture(false);
    if (has_host_channel()) {
      // A replay queues collectives that `queue` does not see.
      if (captured_ && !capturing()) monitor_->track(watch.activity(), stream_);
      combine_on_host(words, watch);
      check(watch);
    } else {
      for (std::size_t done = 0; done < words.size(); done += BitStaging::most_words) {
        combine_on_device(
            words.subspan(done, std::min(words.size() - done, +BitStaging::most_words)), watch);
      }
    }
  }

  void check(Watch& watch) {
    if (!monitor_) throw UsageError("open the NCCL backend before using it");
    monitor_->throw_if_failed(watch);
  }

  void drain(Watch& watch) {
    check(watch);
    if (capturing()) return;  // all that is not captured has run
    const OnDevice on(device_.index());
    require_capture(false);
    await(stream_, watch);
    release_finished();
  }

  void release_finished() {
    const OnDevice on(device_.index());
    device_.release_finished();
  }

  Buffer allocate_registered(std::size_t bytes, Watch& watch) {
    check(watch);
    device_.refuse_in_capture("allocate memory. Run the same step once before capturing it");
    const OnDevice on(device_.index());
    bytes = std::max<std::size_t>(bytes, 1);
    void* data = nullptr;
    if (const ncclResult_t result = ncclMemAlloc(&data, bytes); result != ncclSuccess) {
      throw ResourceError(cat(nccl_message(result, "ncclMemAlloc"), ", for ", bytes, " bytes."));
    }
    Buffer memory(data, [](void* block) { (void)ncclMemFree(block); });
    void* registration = communicator_->register_memory(data, bytes, watch);
    return device_.adopt({data, [memory = std::move(memory), registration, patience = patience_,
                                 weak = std::weak_ptr(communicator_)](void* /*data*/) mutable {
                            if (const auto communicator = weak.lock()) {
                              communicator->deregister(registration, patience);
                            }
                            memory.reset();
                          }});
  }

  std::vector<int> roll_call() {
    return peers_.host ? peers_.host->roll_call() : std::vector<int>();
  }

  void abort(std::string_view reason) noexcept {
    // The notice goes first, so that peers hear the cause before NCCL reports a broken connection.
    if (peers_.host) {
      const std::optional<Departure> gone = monitor_ ? monitor_->departure() : std::nullopt;
      gone ? pass_on(*peers_.host, *gone) : peers_.host->abort(reason);
    }
    abort_communicator();
  }

 private:
  static constexpr Seconds time_to_unblock{2};

  void abort_communicator() noexcept {
    device_.capture_.signals().refuse();
    if (monitor_) monitor_->abort();
    communicator_->abort();
    communicator_->await_call(time_to_unblock);
  }

  [[nodiscard]] bool capturing() const noexcept { return device_.capture_.active(); }

  [[nodiscard]] bool has_host_channel() const noexcept {
    return peers_.host || peers_.bootstrap.combine_bits;
  }

  // NCCL cannot free a communicator that is in a graph, so none may get into one that is not ours.
  void require_capture(bool expected) const {
    if (is_capturing(stream_) != expected) {
      throw UsageError(
          "a step can only be captured in a CUDA graph by gradsync::StepGraph, or through the "
          "PyTorch adapter");
    }
  }

  /// Ends a wait on the host that outlasts a rank's process.
  ExtraCheck watching_processes(Watch& watch) {
    return {watch, [this, start = Clock::now()] {
              if (monitor_ && Clock::now() - start > Seconds(0.1)) monitor_->check_processes(start);
            }};
  }

  void combine_on_host(std::span<std::uint64_t> words, Watch& watch) {
    if (peers_.host) {
      peers_.host->combine_bits(words, watch);
    } else {
      const ExtraCheck processes = watching_processes(watch);
      peers_.bootstrap.combine_bits(words, watch);
    }
  }

  void launch(const char* name, Stream stream, Watch& watch, std::span<const NcclCall> calls) {
    try {
      const ExtraCheck processes = watching_processes(watch);
      communicator_->group(name, calls, stream, watch);
    } catch (const BackendError&) {
      monitor_->throw_if_failed(watch);
      monitor_->blame_ended_process();
      throw;
    } catch (const Error&) {
      monitor_->throw_if_failed(watch);  // the cause, if the monitor took the communicator away
      throw;
    }
  }

  void await(Stream stream, Watch& watch) {
    const Activity activity = watch.activity();
    poll(watch, [&] {
      const bool idle = monitor_->idle(watch);
      check(watch);
      return idle;
    });
    watch.blame(activity);
    // What is left waits for no other rank.
    const RelaxedCaptureMode relaxed;
    gpu::check(cudaStreamSynchronize(native(stream)), "work on the GPU");
  }

  void combine_on_device(std::span<std::uint64_t> words, Watch& watch) {
    const RelaxedCaptureMode relaxed;
    // The record of a step that is being captured is needed now, so it stays out of the graph.
    const Stream stream = capturing() ? Stream(uncaptured_stream_.get()) : stream_;
    const View bytes = staging_->upload(words, stream);
    launch("ncclAllReduce", stream, watch,
           std::array{NcclCall::in_place(NcclCall::all_reduce_max, bytes)});
    monitor_->track(watch.activity(), stream);
    staging_->download(bytes, stream);
    await(stream, watch);
    staging_->unpack(words);
  }

  ncclUniqueId agree_on_id(Watch& watch) {
    ncclUniqueId id{};
    if (rank() == 0) gpu::check(ncclGetUniqueId(&id), "ncclGetUniqueId");
    if (has_host_channel() || peers_.communicator != nullptr) {
      std::array<std::uint64_t, sizeof(id) / 8> words{};
      std::memcpy(words.data(), &id, sizeof(id));
      has_host_channel() ? combine_on_host(words, watch) : combine_over_split(words, watch);
      std::memcpy(&id, words.data(), sizeof(id));
    } else if (size() > 1) {
      peers_.bootstrap.share_id(id, watch);
    }
    return id;
  }

  // A split may share its abort flag with the caller's communicator, so it only carries the id of
  // ours. The caller's own cannot carry it: a kernel that waited there for a missing rank could
  // not be ended, whereas a split waits for the ranks on the host.
  void combine_over_split(std::span<std::uint64_t> words, Watch& watch) {
    Communicator split(device_.index());
    split.split(peers_.communicator, rank(), watch);
    watch.restart();
    try {
      const View bytes = staging_->upload(words, stream_);
      split.group("ncclAllReduce", std::array{NcclCall::in_place(NcclCall::all_reduce_max, bytes)},
                  stream_, watch);
      staging_->download(bytes, stream_);
      const Owned<cudaEvent_t> done = make_event();
      gpu::check(cudaEventRecord(done.get(), native(stream_)), "cudaEventRecord");
      poll(watch, [&] {
        const bool happened = has_happened(done.get());
        gpu::check(split.state(), "ncclAllReduce");
        return happened;
      });
      gpu::check(cudaStreamSynchronize(native(stream_)), "work on the GPU");
    } catch (...) {
      split.abort();
      split.await_release(time_to_unblock);
      watch.warn(
          "set-up failed just after ncclCommSplit, and the split was aborted. If your communicator "
          "has splitShare (NCCL_COMM_SPLIT_SHARE_RESOURCES), that has aborted it too.");
      throw;
    }
    staging_->unpack(words);
    split.close();  // it frees memory, which must not wait behind a later collective
    poll(watch, [&] { return split.released(); });
    split.await_release(patience_);
  }

  // NCCL connects ranks at the first use of an algorithm, and holds up the host meanwhile. A small
  // and a large sum move that out of the first backward pass.
  void warm_up(Watch& watch) {
    constexpr std::size_t large = std::size_t{1} << 18U;
    const Buffer memory = device_.allocate(large * sizeof(float));
    device_.transfer(Transfer{View(memory.get(), large, DType::f32, Memory::cuda), {}}, stream_);
    try {
      for (const std::size_t count : {std::size_t{8}, large}) {
        watch.restart();
        const View sum(memory.get(), count, DType::f32, Memory::cuda);
        queue("ncclAllReduce", watch, std::array{NcclCall::in_place(NcclCall::all_reduce, sum)});
      }
      drain(watch);
    } catch (...) {
      abort_communicator();  // freeing the memory waits for the kernels
      throw;
    }
  }

  Peers peers_;
  CudaDevice device_;
  std::shared_ptr<Communicator> communicator_;
  Owned<cudaStream_t> own_stream_;
  Owned<cudaStream_t> uncaptured_stream_;
  Stream stream_;
  std::optional<BitStaging> staging_;
  std::optional<Monitor> monitor_;
  Seconds patience_{30};  ///< For freeing the communicator.
  bool captured_ = false;
};

}  // namespace gradsync::detail::gpu
