// NCCL's communicators, groups and failures. A group is one operation on its stream, and involves
// every rank.

#include <nccl.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <optional>

#include "sim/collectives.hpp"
#include "sim/nccl_faults.hpp"
#include "sim/world.hpp"

using sim::Call;
using sim::Kind;

struct ncclComm {
  std::string name;
  int rank = 0;
  int size = 0;
  int device = sim::current_device;
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  bool freed = false;
  std::shared_ptr<bool> aborted = std::make_shared<bool>(false);  ///< A split may share it.
  int blocked_calls = 0;
  ncclResult_t error = ncclSuccess;
  std::uint64_t launched = 0;
  std::uint64_t completed = 0;
  int children = 0;
  std::function<bool()>
      pending{};  ///< A call that returned `ncclInProgress`; true once it is done.
  std::map<const void*, std::size_t> registered{};

  [[nodiscard]] std::string letter(std::uint64_t number, int from) const {
    return name + "-" + std::to_string(number) + "-" + std::to_string(from);
  }
};

namespace {

struct Network {
  sim::Mailbox mailbox;
  std::deque<ncclComm> communicators;
  std::array<std::string, sim::devices> last_launch;
  std::array<std::optional<bool>, sim::devices> break_hangs;
  std::array<bool, sim::devices> blocks_next{};
  sim::NcclLibrary library;
};

Network& network() {
  auto& slot = sim::world().network;
  if (!slot) slot = std::make_shared<Network>();
  return *static_cast<Network*>(slot.get());
}

bool all_have_posted(const ncclComm& comm, std::uint64_t number) {
  for (int rank = 0; rank < comm.size; ++rank) {
    if (!network().mailbox.has(comm.letter(number, rank))) return false;
  }
  return true;
}

bool usable(ncclComm_t comm) {
  if (comm->freed) sim::fault("a communicator is used after it was destroyed or aborted");
  if (comm->pending) sim::fault("a communicator is used while a call is in progress");
  return !comm->freed && !comm->pending;
}

// An abort ends a call that waits, which then reads the communicator on its way out.
ncclResult_t complete(ncclComm_t comm, std::function<bool()> done) {
  if (comm->config.blocking == 0) {
    comm->pending = std::move(done);
    return ncclInProgress;
  }
  ++comm->blocked_calls;
  sim::world().wait_until([&] { return *comm->aborted || done(); });
  --comm->blocked_calls;
  return *comm->aborted ? ncclInternalError : ncclSuccess;
}

ncclComm_t join(std::string name, int rank, int size, const ncclConfig_t* config) {
  ncclComm& comm = network().communicators.emplace_back(std::move(name), rank, size);
  if (config != nullptr) comm.config = *config;
  const char* variable = std::getenv("NCCL_COMM_BLOCKING");
  if (variable != nullptr) comm.config.blocking = std::stoi(variable);
  comm.config.blocking = network().library.comm_blocking.value_or(comm.config.blocking);
  ++sim::world().handles;
  ++sim::world().counts[static_cast<std::size_t>(comm.device)].communicators;
  network().last_launch[static_cast<std::size_t>(comm.device)].clear();
  network().mailbox.post(comm.letter(0, rank), {});
  return &comm;
}

sim::Work start(ncclComm_t comm, const sim::Group& group) {
  const auto device = static_cast<std::size_t>(comm->device);
  const std::uint64_t number = ++comm->launched;
  const std::string predecessor =
      std::exchange(network().last_launch[device], comm->letter(number, 0));
  return [=, posted = false, hangs = true]() mutable {
    sim::Mailbox& mailbox = network().mailbox;
    if (comm->completed + 1 < number) return false;
    if (const auto broken = std::exchange(network().break_hangs[device], std::nullopt)) {
      comm->error = ncclRemoteError;
      hangs = *broken;
    }
    if (*comm->aborted || !hangs) {
      group.leave_rubbish();
    } else {
      if (comm->error != ncclSuccess) return false;
      if (!std::exchange(posted, true)) {
        mailbox.post(comm->letter(number, comm->rank), group.send(predecessor));
      }
      if (!all_have_posted(*comm, number)) return false;
      std::vector<std::shared_ptr<const sim::Letter>> letters;
      letters.reserve(static_cast<std::size_t>(comm->size));
      for (int rank = 0; rank < comm->size; ++rank) {
        letters.push_back(mailbox.read(comm->letter(number, rank)));
      }
      group.receive(letters);
      mailbox.discard(comm->letter(number - 1, comm->rank));  // every rank is past it
    }
    comm->completed = number;
    return true;
  };
}

struct OpenGroup {
  int depth = 0;
  ncclComm_t comm = nullptr;
  cudaStream_t stream = nullptr;
  std::vector<sim::NcclCall> calls;
  std::vector<ncclComm_t> aborted;  ///< To be freed when the group ends.
};
thread_local OpenGroup open_group;

ncclResult_t release(ncclComm_t comm) {
  if (comm->freed) sim::fault("a communicator is freed twice");
  if (comm->blocked_calls > 0) sim::fault("a communicator is freed while a call blocks in it");
  comm->freed = true;
  comm->pending = nullptr;
  const auto device = static_cast<std::size_t>(comm->device);
  sim::world().wait_until([&] { return !sim::world().paused[device]; });
  --sim::world().counts[device].communicators;
  --sim::world().handles;
  return ncclSuccess;
}

ncclResult_t flush() {
  const OpenGroup closed = std::exchange(open_group, {});
  for (ncclComm_t aborted : closed.aborted) release(aborted);
  ncclComm_t comm = closed.comm;
  if (closed.calls.empty()) return ncclSuccess;
  if (!usable(comm)) return ncclInvalidUsage;
  if (comm->error != ncclSuccess) return comm->error;
  const sim::Group group{comm->rank, comm->size, closed.calls};
  group.check_addresses();
  sim::Counts& counts = sim::world().counts[static_cast<std::size_t>(comm->device)];
  group.count(counts);
  for (const sim::NcclCall& call : group.calls) {
    auto block = comm->registered.upper_bound(call.to);
    if (block == comm->registered.begin()) continue;
    --block;
    counts.registered += call.to < static_cast<const char*>(block->first) + block->second ? 1 : 0;
  }
  const auto enqueue = [=] {
    sim::world().enqueue(closed.stream, "a collective", [=] { return start(comm, group); });
    return true;
  };
  const bool blocking = comm->config.blocking != 0;
  counts.threads += blocking ? 0 : 1;
  if (std::exchange(network().blocks_next[static_cast<std::size_t>(comm->device)], false)) {
    return complete(comm, [] { return false; });
  }
  if (blocking || !sim::world().config.in_progress) {
    enqueue();
    return ncclSuccess;
  }
  return complete(comm, [=, polls = 0]() mutable { return ++polls == 3 && enqueue(); });
}

ncclResult_t add(ncclComm_t comm, cudaStream_t stream, const sim::NcclCall& nccl_call) {
  const Call call;
  stream = call->stream(stream);
  if (stream->device != comm->device || nccl_call.peer < 0 || nccl_call.peer >= comm->size) {
    return ncclInvalidArgument;
  }
  if (open_group.comm != nullptr && (open_group.comm != comm || open_group.stream != stream)) {
    sim::fault("groups over several communicators or streams are not simulated");
  }
  open_group.comm = comm;
  open_group.stream = stream;
  if (nccl_call.count > 0) open_group.calls.push_back(nccl_call);
  return open_group.depth == 0 ? flush() : ncclSuccess;
}

}  // namespace

void sim::break_link(int device, bool hangs) {
  const Call call;
  network().break_hangs[static_cast<std::size_t>(device)] = hangs;
}

void sim::load_nccl(const NcclLibrary& library) {
  const Call call;
  network().library = library;
}

void sim::block_next_group(int device) {
  const Call call;
  network().blocks_next[static_cast<std::size_t>(device)] = true;
}

std::vector<ncclConfig_t> sim::nccl_configs(int device) {
  const Call call;
  std::vector<ncclConfig_t> configs;
  for (const ncclComm& comm : network().communicators) {
    if (comm.device == device && !comm.freed) configs.push_back(comm.config);
  }
  return configs;
}

ncclResult_t ncclGetVersion(int* version) {
  const Call call;
  *version = network().library.version;
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t result) {
  return result == ncclRemoteError ? "remote error" : "an error of the simulated NCCL";
}
const char* ncclGetLastError(ncclComm_t /*comm*/) { return ""; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  const Call call;
  static int made = 0;
  *id = {};
  (void)std::snprintf(id->internal, sizeof(id->internal), "%d.%d", getpid(), ++made);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* result, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  const Call call;
  for (const ncclComm& other : network().communicators) {
    if (other.name == id.internal && other.device == sim::current_device) return ncclInvalidUsage;
  }
  ncclComm_t comm = join(id.internal, rank, size, config);
  std::atomic_ref(*result).store(comm);  // before it waits, so that another thread can abort
  return complete(comm, [comm] { return all_have_posted(*comm, 0); });
}

ncclResult_t ncclCommInitRank(ncclComm_t* result, int size, ncclUniqueId id, int rank) {
  return ncclCommInitRankConfig(result, size, id, rank, nullptr);
}

ncclResult_t ncclCommSplit(ncclComm_t parent, int color, int key, ncclComm_t* result,
                           ncclConfig_t* config) {
  const Call call;
  if (!usable(parent) || color != 0 || key != parent->rank) return ncclInvalidUsage;
  *result = nullptr;
  ncclComm_t child = join(parent->name + "." + std::to_string(++parent->children), parent->rank,
                          parent->size, config == nullptr ? &parent->config : config);
  if (parent->config.splitShare == 1) child->aborted = parent->aborted;
  return complete(parent, [=] {
    if (all_have_posted(*child, 0)) *result = child;
    return *result != nullptr;
  });
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  const Call call;
  if (comm->freed) sim::fault("a communicator is polled after it was destroyed or aborted");
  if (comm->pending && comm->pending()) comm->pending = nullptr;
  *state = comm->pending ? ncclInProgress : comm->error;
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  const Call call;
  if (!usable(comm)) return ncclInvalidUsage;
  return complete(comm, [comm] { return comm->completed == comm->launched; });
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  const Call call;
  if (comm->completed < comm->launched) sim::fault("a communicator is destroyed in mid-collective");
  return release(comm);
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  const Call call;
  *comm->aborted = true;
  if (open_group.depth == 0 || network().library.version < NCCL_VERSION(2, 22, 0)) {
    return release(comm);
  }
  open_group.aborted.push_back(comm);
  return ncclSuccess;
}

ncclResult_t ncclCommCount(ncclComm_t comm, int* count) {
  *count = comm->size;
  return ncclSuccess;
}

ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) {
  *rank = comm->rank;
  return ncclSuccess;
}

ncclResult_t ncclCommCuDevice(ncclComm_t comm, int* device) {
  *device = comm->device;
  return ncclSuccess;
}

ncclResult_t ncclMemAlloc(void** address, size_t bytes) {
  return cudaMalloc(address, bytes) == cudaSuccess ? ncclSuccess : ncclUnhandledCudaError;
}

ncclResult_t ncclMemFree(void* address) {
  return cudaFree(address) == cudaSuccess ? ncclSuccess : ncclUnhandledCudaError;
}

ncclResult_t ncclCommRegister(ncclComm_t comm, void* address, size_t bytes, void** handle) {
  const Call call;
  if (!usable(comm)) return ncclInvalidUsage;
  comm->registered[address] = bytes;
  *handle = address;
  return ncclSuccess;
}

ncclResult_t ncclCommDeregister(ncclComm_t comm, void* handle) {
  const Call call;
  return usable(comm) && comm->registered.erase(handle) == 1 ? ncclSuccess : ncclInvalidUsage;
}

ncclResult_t ncclGroupStart() {
  ++open_group.depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  const Call call;
  return --open_group.depth == 0 ? flush() : ncclSuccess;
}

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return add(comm, stream, {Kind::all_reduce, from, to, count, type, op});
}

ncclResult_t ncclReduce(const void* from, void* to, size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
  return add(comm, stream, {Kind::reduce, from, to, count, type, op, root});
}

ncclResult_t ncclReduceScatter(const void* from, void* to, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return add(comm, stream, {Kind::reduce_scatter, from, to, count, type, op});
}

ncclResult_t ncclAllGather(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  return add(comm, stream, {Kind::all_gather, from, to, count, type});
}

ncclResult_t ncclBroadcast(const void* from, void* to, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  return add(comm, stream, {Kind::broadcast, from, to, count, type, ncclSum, root});
}

ncclResult_t ncclSend(const void* from, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return add(comm, stream, {Kind::send, from, nullptr, count, type, ncclSum, peer});
}

ncclResult_t ncclRecv(void* to, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return add(comm, stream, {Kind::receive, nullptr, to, count, type, ncclSum, peer});
}
