// The CUDA runtime's devices, memory, streams and events.

#include <nvtx3/nvToolsExt.h>

#include <cstdlib>
#include <cstring>
#include <utility>

#include "sim/world.hpp"

using sim::Call;

struct CUevent_st {
  int device = sim::current_device;
  sim::Mark mark;
  std::chrono::steady_clock::time_point recorded;
  // If it was last recorded in a capture:
  cudaGraph_t capture = nullptr;
  std::size_t nodes = 0;
  std::set<std::size_t> after;
};

namespace {

sim::Counts& own_counts() {
  return sim::world().counts[static_cast<std::size_t>(sim::current_device)];
}

cudaError_t misuse_of_capture(cudaGraph_t graph, const char* what) {
  if (graph != nullptr) graph->spoiled = true;
  sim::fault(what);
  return cudaErrorStreamCaptureUnsupported;
}

cudaError_t queue_once(cudaStream_t stream, const char* name, std::function<void()> action) {
  const sim::Work work = [action = std::move(action)] {
    action();
    return true;
  };
  return sim::world().enqueue(sim::world().stream(stream), name,
                              [work] { return sim::Work(work); });
}

cudaError_t wait_for_stream(cudaStream_t stream) {
  stream = sim::world().stream(stream);
  if (stream->capture != nullptr) {
    return misuse_of_capture(stream->capture, "the host waits for a stream that is being captured");
  }
  if (sim::world().forbidden_by_capture("a wait for a stream"))
    return cudaErrorStreamCaptureUnsupported;
  ++own_counts().syncs;
  sim::world().synchronize({stream, stream->clock});
  return cudaSuccess;
}

bool is_too_much(std::size_t bytes) { return bytes > std::size_t{1} << 30U && !sim::sizes_only(); }

thread_local std::vector<std::string> open_ranges;
thread_local cudaError_t last_error = cudaSuccess;  // only a failed allocation sets it

}  // namespace

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }
const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorMemoryAllocation ? "out of memory" : "an error of the simulated runtime";
}

cudaError_t cudaGetDeviceCount(int* count) {
  const char* fewer = std::getenv("GRADSYNC_SIM_DEVICES");
  *count = fewer == nullptr ? sim::devices : std::clamp(std::stoi(fewer), 1, sim::devices);
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = sim::current_device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= sim::devices) return cudaErrorInvalidDevice;
  sim::current_device = device;
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  const Call call;
  ++own_counts().syncs;
  call->synchronize_device();
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* /*attributes*/, const void* entry) {
  sim::load(entry);
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** address, size_t bytes) {
  const Call call;
  if (call->forbidden_by_capture("cudaMalloc")) return cudaErrorStreamCaptureUnsupported;
  if (is_too_much(bytes)) return last_error = cudaErrorMemoryAllocation;
  ++own_counts().allocations;
  *address = call->memory.allocate(bytes, sim::current_device);
  return cudaSuccess;
}

cudaError_t cudaFree(void* address) {
  const Call call;
  if (call->forbidden_by_capture("cudaFree")) return cudaErrorStreamCaptureUnsupported;
  ++own_counts().syncs;
  call->synchronize_device();
  if (address != nullptr) call->memory.free(address);
  return cudaSuccess;
}

cudaError_t cudaMallocAsync(void** address, size_t bytes, cudaStream_t stream) {
  const Call call;
  if (is_too_much(bytes)) return last_error = cudaErrorMemoryAllocation;
  *address = call->memory.allocate(bytes, call->stream(stream)->device);
  return cudaSuccess;
}

// Like a caching allocator, it waits for no other stream.
cudaError_t cudaFreeAsync(void* address, cudaStream_t stream) {
  const Call call;
  return queue_once(stream, "a free", [address, seen = call->seen, on = call->stream(stream)] {
    sim::Actor actor = on->queue.front().actor;
    actor.clock.join(seen);
    sim::world().memory.begin(actor);
    sim::world().memory.free(address);
    sim::world().memory.end();
  });
}

cudaError_t cudaMallocHost(void** address, size_t bytes) {
  const Call call;
  ++own_counts().allocations;
  *address = std::malloc(bytes);
  call->pinned.insert(*address);
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* address) {
  const Call call;
  call->synchronize_device();
  call->pinned.erase(address);
  std::free(address);
  return cudaSuccess;
}

cudaError_t cudaHostRegister(void* address, size_t /*bytes*/, unsigned /*flags*/) {
  const Call call;
  if (call->forbidden_by_capture("cudaHostRegister")) return cudaErrorStreamCaptureUnsupported;
  call->pinned.insert(address);
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* address) {
  return Call()->pinned.erase(address) == 1 ? cudaSuccess : cudaErrorHostMemoryNotRegistered;
}

cudaError_t cudaHostGetDevicePointer(void** result, void* address, unsigned /*flags*/) {
  *result = address;
  return Call()->pinned.contains(address) ? cudaSuccess : cudaErrorInvalidValue;
}

cudaError_t cudaMemsetAsync(void* address, int value, size_t bytes, cudaStream_t stream) {
  const Call call;
  if (bytes == 0) return cudaSuccess;
  ++own_counts().copies;
  return queue_once(stream, "a memset", [=] {
    if (sim::sizes_only()) return sim::note(address, bytes, true);
    std::memset(sim::touch(address, bytes, 1, true), value, bytes);
  });
}

// Pageable memory is read at the call, and a copy into it blocks. Pinned memory is not and does
// not.
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind /*kind*/,
                            cudaStream_t stream) {
  const Call call;
  if (bytes == 0) return cudaSuccess;
  ++own_counts().copies;
  const bool to_device = call->memory.holds(to);
  const bool from_device = call->memory.holds(from);
  std::string staged;
  const bool moves_nothing = to_device && sim::sizes_only();
  if (!moves_nothing && !from_device && !call->pinned.contains(from)) {
    staged.assign(static_cast<const char*>(from), bytes);
  }
  const cudaError_t status = queue_once(stream, "a memcpy", [=, staged = std::move(staged)] {
    if (moves_nothing) {
      if (from_device) sim::note(from, bytes, false);
      return sim::note(to, bytes, true);
    }
    const void* source = staged.empty() ? from : staged.data();
    if (from_device) source = sim::touch(from, bytes, 1, false);
    std::memmove(to_device ? sim::touch(to, bytes, 1, true) : to, source, bytes);
  });
  return status != cudaSuccess || to_device || call->pinned.contains(to) ? status
                                                                         : wait_for_stream(stream);
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  const cudaError_t status = cudaMemcpyAsync(to, from, bytes, kind, nullptr);
  return status == cudaSuccess ? cudaStreamSynchronize(nullptr) : status;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned /*flags*/) {
  const Call call;
  ++own_counts().allocations;
  ++call->handles;
  *stream = call->make_stream(sim::current_device);
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int priority) {
  const cudaError_t status = cudaStreamCreateWithFlags(stream, flags);
  (*stream)->urgent = priority < 0;
  return status;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  const Call call;
  call->stream(stream)->destroyed = true;
  --call->handles;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  const Call call;
  return wait_for_stream(stream);
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  const Call call;
  ++own_counts().allocations;
  ++call->handles;
  *event = new CUevent_st();
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  --Call()->handles;
  delete event;
  return cudaSuccess;
}

void sim::fail_next_event(int device) {
  Call()->failing_event.at(static_cast<std::size_t>(device)) = true;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  const Call call;
  stream = call->stream(stream);
  if (stream->device != event->device) return cudaErrorInvalidResourceHandle;
  if (std::exchange(call->failing_event.at(static_cast<std::size_t>(event->device)), false))
    return cudaErrorUnknown;
  event->mark = {stream, stream->clock};
  event->recorded = std::chrono::steady_clock::now();
  event->capture = stream->capture;
  event->nodes = stream->capture != nullptr ? stream->capture->nodes.size() : 0;
  event->after = stream->after;
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  const Call call;
  cudaStream_t then = call->stream(stream);
  cudaStream_t first = event->mark.stream;
  if (first == nullptr || (call->config.drop_wait && call->config.drop_wait(first, then))) {
    return cudaSuccess;
  }
  if (event->capture == nullptr && then->capture == nullptr) {
    call->wait(then, event->mark);
    return cudaSuccess;
  }
  if (event->capture == nullptr || first->capture != event->capture ||
      (then->capture != nullptr && then->capture != event->capture) || stream == nullptr) {
    return misuse_of_capture(then->capture, "a wait crosses the border of a capture");
  }
  then->capture = event->capture;
  then->after.insert(event->after.begin(), event->after.end());
  then->capture->nodes.push_back({then, "", {}, first, event->nodes});
  return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  const Call call;
  if (event->capture != nullptr) return misuse_of_capture(nullptr, "a captured event is queried");
  if (call->forbidden_by_capture("cudaEventQuery")) return cudaErrorStreamCaptureUnsupported;
  if (call->config.drop_queries) return cudaSuccess;
  call->tick();
  if (std::chrono::steady_clock::now() - event->recorded > std::chrono::milliseconds(2)) {
    call->push_towards(event->mark);
  }
  if (!sim::World::reached(event->mark)) return cudaErrorNotReady;
  call->seen.join(event->mark.clock);
  return cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  const Call call;
  if (event->capture != nullptr) return misuse_of_capture(nullptr, "a captured event is awaited");
  ++own_counts().syncs;
  call->synchronize(sim::Mark(event->mark));
  return cudaSuccess;
}

// The time between the two calls that recorded them, which says nothing about a GPU.
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  *milliseconds = std::chrono::duration<float, std::milli>(end->recorded - start->recorded).count();
  return cudaSuccess;
}

int nvtxRangePushA(const char* name) {
  const sim::Inside inside;
  open_ranges.emplace_back(name);
  return 0;
}

int nvtxRangePop() {
  const Call call;
  if (open_ranges.empty()) {
    sim::fault("an NVTX range is closed that is not open");
    return -1;
  }
  if (call->ranges.size() < 1000) call->ranges.push_back(open_ranges.back());
  open_ranges.pop_back();
  return 0;
}
