// A backend of torch.distributed over the simulated NCCL. It uses streams as ProcessGroupNCCL does:
// an asynchronous collective runs on the backend's own, and any other on the caller's.

#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <nccl.h>

#include <atomic>
#include <cstring>
#include <string>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <utility>
#include <vector>

#include "device.hpp"

namespace sim::accelerator {
namespace {

using Tensors = std::vector<at::Tensor>;
using WorkPointer = c10::intrusive_ptr<c10d::Work>;

void check_nccl(ncclResult_t status) {
  TORCH_CHECK(status == ncclSuccess, "simulated NCCL error ", static_cast<int>(status));
}

/// Collectives that are queued on the current stream. Waiting for them blocks a stream.
class QueuedWork final : public c10d::Work {
 public:
  QueuedWork(at::Device device, Tensors outputs)
      : device_(device),
        outputs_(std::move(outputs)),
        future_(c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(),
                                                         std::vector{device})) {
    end_.record(guard().getStream(device));
    future_->markCompleted(outputs_);
  }

  bool isCompleted() override { return end_.query(); }
  void synchronize() override { end_.block(guard().getStream(device_)); }
  bool wait(std::chrono::milliseconds /*timeout*/) override {
    synchronize();
    return true;
  }
  Tensors result() override { return outputs_; }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override { return future_; }

 private:
  at::Device device_;
  Tensors outputs_;
  c10::Event end_{device_type};
  c10::intrusive_ptr<c10::ivalue::Future> future_;
};

class Collectives final : public c10d::Backend {
 public:
  Collectives(int rank, int size, const ncclUniqueId& id)
      : Backend(rank, size), stream_(guard().getStreamFromGlobalPool(guard().getDevice(), false)) {
    check_nccl(ncclCommInitRank(&comm_, size, id, rank));
    keep_running();
  }

  // NOLINTNEXTLINE(readability-const-return-type)
  [[nodiscard]] const std::string getBackendName() const override { return "sim"; }
  std::uint64_t getSequenceNumberForGroup() override { return launched_; }

  WorkPointer broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    const at::Tensor& data = tensors.at(0);
    return run(options.asyncOp, {}, tensors, [&] {
      check_nccl(ncclBroadcast(address(data), address(data), data.nbytes(), ncclUint8,
                               static_cast<int>(options.rootRank), comm_, current_stream()));
    });
  }

  WorkPointer allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    const at::Tensor& data = tensors.at(0);
    return run(options.asyncOp, {}, tensors, [&] {
      const auto type = summed_type(data, options.reduceOp);
      if (!type) return (void)data.copy_(reduced(data, options.reduceOp));
      check_nccl(ncclAllReduce(address(data), address(data), static_cast<std::size_t>(data.numel()),
                               *type, ncclSum, comm_, current_stream()));
    });
  }

  WorkPointer _allgather_base(at::Tensor& to, at::Tensor& from,
                              const c10d::AllgatherOptions& options) override {
    return run(options.asyncOp, {from}, {to}, [&] { gather_into(to, from); });
  }

  WorkPointer allgather(std::vector<Tensors>& to, Tensors& from,
                        const c10d::AllgatherOptions& options) override {
    return run(options.asyncOp, from, to.at(0), [&] {
      const at::Tensor all = gathered(from.at(0));
      std::int64_t rank = 0;
      for (const at::Tensor& one : to[0]) one.copy_(all[rank++]);
    });
  }

  WorkPointer _reduce_scatter_base(at::Tensor& to, at::Tensor& from,
                                   const c10d::ReduceScatterOptions& options) override {
    return run(options.asyncOp, {from}, {to}, [&] { scatter_into(to, from, options.reduceOp); });
  }

  WorkPointer reduce_scatter(Tensors& to, std::vector<Tensors>& from,
                             const c10d::ReduceScatterOptions& options) override {
    return run(options.asyncOp, from.at(0), to,
               [&] { scatter_into(to.at(0), at::stack(from[0]), options.reduceOp); });
  }

  WorkPointer barrier(const c10d::BarrierOptions& /*options*/) override {
    Tensors token{at::zeros({1}, at::TensorOptions(stream_.device()))};
    WorkPointer work = allreduce(token, {});
    stream_.synchronize();
    return work;
  }

 private:
  WorkPointer run(bool asynchronous, const Tensors& inputs, const Tensors& outputs,
                  const std::function<void()>& queue) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const c10::Stream callers = guard().getStream(stream_.device());
    const c10::Stream stream = asynchronous ? stream_ : callers;
    c10::Event ready(device_type);
    ready.record(callers);
    ready.block(stream);
    const c10::StreamGuard on(stream);
    ++launched_;
    queue();
    for (const at::Tensor& tensor : inputs) tensor.record_stream(stream);
    for (const at::Tensor& tensor : outputs) tensor.record_stream(stream);
    return c10::make_intrusive<QueuedWork>(stream.device(), outputs);
  }

  static void* address(const at::Tensor& tensor) {
    TORCH_CHECK(tensor.is_non_overlapping_and_dense(), "Tensors must be contiguous");
    return tensor.data_ptr();
  }

  /// None for a reduction that the simulated NCCL lacks. Those are gathered and reduced here.
  static std::optional<ncclDataType_t> summed_type(const at::Tensor& tensor,
                                                   const c10d::ReduceOp& op) {
    if (op.op_ != c10d::ReduceOp::SUM) return {};
    switch (tensor.scalar_type()) {
      case at::kFloat: return ncclFloat32;
      case at::kDouble: return ncclFloat64;
      case at::kHalf: return ncclFloat16;
      case at::kBFloat16: return ncclBfloat16;
      default: return {};
    }
  }

  void gather_into(const at::Tensor& to, const at::Tensor& from) {
    TORCH_CHECK(to.numel() == from.numel() * size_, "the output must hold an input of each rank");
    check_nccl(ncclAllGather(address(from), address(to), from.nbytes(), ncclUint8, comm_,
                             current_stream()));
  }

  at::Tensor gathered(const at::Tensor& from) {
    std::vector<std::int64_t> sizes = from.sizes().vec();
    sizes.insert(sizes.begin(), size_);
    at::Tensor all = from.new_empty(sizes);
    gather_into(all, from.contiguous());
    return all;
  }

  at::Tensor reduced(const at::Tensor& from, const c10d::ReduceOp& op) {
    switch (op.op_) {
      case c10d::ReduceOp::SUM: return gathered(from).sum(0);
      case c10d::ReduceOp::AVG: return gathered(from).mean(0);
      case c10d::ReduceOp::MAX: return gathered(from).amax(0);
      case c10d::ReduceOp::MIN: return gathered(from).amin(0);
      default: TORCH_CHECK(false, "this reduction is not simulated");
    }
  }

  void scatter_into(const at::Tensor& to, const at::Tensor& from, const c10d::ReduceOp& op) {
    TORCH_CHECK(from.numel() == to.numel() * size_, "the input must hold an output for each rank");
    const auto type = summed_type(to, op);
    if (!type) return (void)to.copy_(reduced(from, op).view({size_, -1})[rank_].view_as(to));
    check_nccl(ncclReduceScatter(address(from), address(to), static_cast<std::size_t>(to.numel()),
                                 *type, ncclSum, comm_, current_stream()));
  }

  c10::Stream stream_;
  ncclComm_t comm_ = nullptr;
  std::atomic<std::uint64_t> launched_ = 0;
};

}  // namespace

SIM_EXPORT const char* sim_unique_id() {
  thread_local ncclUniqueId id;
  check_nccl(ncclGetUniqueId(&id));
  return id.internal;
}

/// Collective: gives the process group of that name a backend for the current device.
SIM_EXPORT void sim_attach(const char* group_name, const char* unique_id) {
  ncclUniqueId id{};
  std::strncpy(id.internal, unique_id, sizeof(id.internal) - 1);
  const auto group = c10d::resolve_process_group(group_name);
  const auto backend = c10::make_intrusive<Collectives>(group->getRank(), group->getSize(), id);
  backend->setGroupUid(group_name);  // a group reads its name from one of its backends
  group->setBackend(device_type, c10d::ProcessGroup::BackendType::CUSTOM, backend);
}

}  // namespace sim::accelerator
