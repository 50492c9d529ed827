// The rules of PyTorch's caching allocator, and the graphs that own some of its memory.
//
// No address is reused. Instead a block is written to by an imagined previous user and next user on
// its stream, so the simulator reports a race wherever a real reuse could cause one.

#include <cstring>
#include <deque>
#include <map>
#include <set>
#include <utility>
#include <vector>

#include "runtime.hpp"
#include "sim/world.hpp"

namespace sim::accelerator {

struct Graph {
  cudaStream_t origin = nullptr;
  cudaGraphExec_t executable = nullptr;
  std::vector<void*> released{};
};

namespace {

struct Block {
  std::size_t bytes = 0;
  cudaStream_t stream = nullptr;
  std::set<cudaStream_t> users{};
  Graph* graph = nullptr;
};

struct Retired {
  void* address = nullptr;
  Actor next_user;
  std::vector<Mark> marks;
};

/// The world's lock guards it. Never destroyed, since tensors may outlive static objects.
struct Heap {
  std::map<const void*, Block> blocks;
  std::deque<Retired> retired;
  Graph* capturing = nullptr;
};
Heap& heap() {
  static auto* const one = new Heap();
  return *one;
}

/// Within queued work: takes an imagined user's bytes out of the count.
void uncount(const Block& block) {
  world().counts[static_cast<std::size_t>(block.stream->device)].bytes_written -= block.bytes;
}

bool try_to_free(const Retired& block) {
  if (!std::ranges::all_of(block.marks, World::reached)) return false;
  world().memory.begin(block.next_user);
  world().memory.free(block.address);
  world().memory.end();
  return true;
}

void retire(void* address) {
  Block block = std::move(heap().blocks.extract(address).mapped());
  Retired retired{address,
                  {"the memory's next user", block.stream->device, block.stream->id, world().seen},
                  {}};
  block.users.insert(block.stream);
  for (cudaStream_t stream : block.users) {
    retired.marks.push_back({stream, stream->clock});
    retired.next_user.clock.join(stream->clock);
  }
  auto& queue = heap().retired;
  queue.push_back(std::move(retired));
  while (!queue.empty() && try_to_free(queue.front())) queue.pop_front();
}

/// Later work of the same graph may reuse the block. Only the origin is sure to be captured still.
void reuse_in_graph(void* address, const Block& block) {
  if (block.graph != heap().capturing || block.stream != block.graph->origin) return;
  if (!block.users.empty()) return;
  const Work overwrite = [address, block] {
    uncount(block);
    if (sizes_only()) {
      note(address, block.bytes, true);
    } else {
      std::memset(touch(address, block.bytes, 1, true), 0xff, block.bytes);
    }
    return true;
  };
  (void)world().enqueue(block.stream, "the memory's next user",
                        [overwrite] { return Work(overwrite); });
}

}  // namespace

void* allocate(std::size_t bytes, cudaStream_t stream) {
  const Call call;
  stream = call->stream(stream);
  void* address = call->memory.allocate(bytes, stream->device);
  Block& block = heap().blocks[address] = {bytes, stream};
  if (stream->capture != nullptr) {
    block.graph = heap().capturing;
    return address;
  }
  const Actor previous{"the memory's previous user", stream->device, stream->id, stream->clock};
  call->memory.begin(previous);
  note(address, bytes, true);
  uncount(block);
  call->memory.end();
  return address;
}

void release(void* address) {
  if (address == nullptr) return;
  const Call call;
  const Block& block = heap().blocks.at(address);
  if (block.graph == nullptr) return retire(address);
  reuse_in_graph(address, block);
  block.graph->released.push_back(address);
}

void record_stream(const void* address, cudaStream_t stream) {
  const Call call;
  Block& block = heap().blocks.at(address);
  if (call->stream(stream) != block.stream) block.users.insert(call->stream(stream));
}

/// Judges each release whose streams have got that far.
SIM_EXPORT void sim_judge_releases() {
  const Call call;
  std::erase_if(heap().retired, try_to_free);
}

/// Null if the stream cannot be captured.
SIM_EXPORT Graph* sim_begin_capture(std::int64_t stream_id) {
  cudaStream_t stream = stream_with(stream_id);
  if (cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal) != cudaSuccess) return nullptr;
  const Call call;
  return heap().capturing = new Graph{stream};
}

SIM_EXPORT int sim_end_capture(Graph* graph) {
  {
    const Call call;
    heap().capturing = nullptr;
  }
  cudaGraph_t captured = nullptr;
  cudaError_t status = cudaStreamEndCapture(graph->origin, &captured);
  if (status != cudaSuccess) return status;
  status = cudaGraphInstantiate(&graph->executable, captured, 0);
  (void)cudaGraphDestroy(captured);
  return status;
}

SIM_EXPORT int sim_replay(Graph* graph, std::int64_t stream_id) {
  if (graph->executable == nullptr) return cudaErrorInvalidValue;
  return cudaGraphLaunch(graph->executable, stream_with(stream_id));
}

SIM_EXPORT void sim_destroy_graph(Graph* graph) {
  if (graph->executable != nullptr) (void)cudaGraphExecDestroy(graph->executable);
  const Call call;
  for (auto& [address, block] : heap().blocks) {
    if (block.graph != graph) continue;
    block.graph = nullptr;
    // A graph's memory goes back to the driver, which waits for the whole device.
    for (CUstream_st& stream : call->streams) block.users.insert(&stream);
  }
  for (void* address : graph->released) retire(address);
  delete graph;
}

}  // namespace sim::accelerator
