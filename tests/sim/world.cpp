#include "sim/world.hpp"

#include <condition_variable>
#include <cstdio>
#include <cstdlib>

namespace sim {
namespace {

// Never destroyed, since static objects of the program may free device memory.
struct Shared {
  std::mutex mutex;
  std::condition_variable_any changed;
  std::unique_ptr<World> world = std::make_unique<World>();
};
Shared& shared() {
  static auto* const instance = new Shared();
  return *instance;
}

[[noreturn]] void die(const std::string& message) {
  (void)std::fprintf(stderr, "simulated CUDA: %s\n", message.c_str());
  std::abort();
}

}  // namespace

World& world() { return *shared().world; }

Call::Call() { shared().mutex.lock(); }
Call::~Call() { shared().mutex.unlock(); }
World* Call::operator->() const { return &world(); }
World& Call::operator*() const { return world(); }

void fault(const std::string& message) {
  if (!world().collects_faults) die(message);
  if (world().faults.size() < 8) world().faults.push_back(message);
}

World::World() {
  for (int device = 0; device < devices; ++device) make_stream(device);
}

cudaStream_t World::make_stream(int device) {
  CUstream_st& made = streams.emplace_back();
  made.id = streams.size() - 1;
  made.device = device;
  return &made;
}

cudaStream_t World::stream(cudaStream_t handle) {
  if (handle == nullptr || handle == cudaStreamLegacy) {
    return &streams[static_cast<std::size_t>(current_device)];
  }
  if (handle->destroyed) fault("a stream is used after it was destroyed");
  return handle;
}

cudaError_t World::enqueue(cudaStream_t stream, const char* name, Task task) {
  if (stream->capture != nullptr) {
    if (stream->capture->spoiled) return cudaErrorStreamCaptureInvalidated;
    stream->after.insert(stream->capture->nodes.size());
    stream->capture->nodes.push_back({stream, name, std::move(task)});
    return cudaSuccess;
  }
  counts[static_cast<std::size_t>(stream->device)].urgent += stream->urgent ? 1 : 0;
  stream->clock.join(awaited);
  stream->clock.advance(stream->id);
  stream->queue.push_back({{name, stream->device, stream->id, stream->clock}, task(), {}});
  tick();
  return cudaSuccess;
}

void World::wait(cudaStream_t stream, const Mark& mark) {
  stream->clock.join(mark.clock);
  stream->clock.advance(stream->id);
  stream->queue.push_back({{}, {}, mark});
  tick();
}

bool World::reached(const Mark& mark) {
  return mark.stream == nullptr || mark.stream->done >= mark.clock.at(mark.stream->id);
}

bool World::run_next(cudaStream_t stream) {
  if (stream->queue.empty() || paused[static_cast<std::size_t>(stream->device)]) return false;
  Operation& next = stream->queue.front();
  if (!reached(next.awaited)) return run_next(next.awaited.stream);
  if (next.work) {
    memory.begin(next.actor);
    const bool finished = next.work();
    memory.end();
    if (!finished) return false;
  }
  stream->queue.pop_front();
  ++stream->done;
  return true;
}

bool World::run_any() {
  const std::size_t first = random_() % streams.size();
  for (std::size_t i = 0; i < streams.size(); ++i) {
    if (run_next(&streams[(first + i) % streams.size()])) return true;
  }
  return false;
}

void World::tick() {
  if (config.schedule == Schedule::eager) {
    while (run_any()) {
    }
  } else if (config.schedule == Schedule::random) {
    while (random_() % 2 == 0 && run_any()) {
    }
  }
  shared().changed.notify_all();
}

bool World::push_towards(const Mark& mark) {
  // A collective that fails to run may still have sent its part, so each attempt is made twice.
  while (!reached(mark) && (run_next(mark.stream) || run_any() || run_any())) {
  }
  return reached(mark);
}

void World::wait_until(const std::function<bool()>& done) {
  const auto start = std::chrono::steady_clock::now();
  while (!done()) {
    if (std::chrono::steady_clock::now() - start > std::chrono::seconds(150)) die("the host hangs");
    shared().changed.wait_for(shared().mutex, std::chrono::milliseconds(1));
  }
}

void World::synchronize(const Mark& mark) {
  wait_until([&] { return push_towards(mark); });
  awaited.join(mark.clock);
  seen.join(mark.clock);
}

void World::synchronize_device() {
  std::vector<Mark> marks;
  for (CUstream_st& stream : streams) {
    if (stream.device != current_device) continue;
    if (stream.capture != nullptr) {
      stream.capture->spoiled = true;
      fault("the device is synchronised during a capture");
    }
    marks.push_back({&stream, stream.clock});
  }
  for (const Mark& mark : marks) synchronize(mark);
}

bool World::forbidden_by_capture(const char* call) {
  if (capture_mode == cudaStreamCaptureModeRelaxed) return false;
  for (CUstream_st& stream : streams) {
    cudaGraph_t graph = stream.capture;
    if (graph == nullptr || graph->mode == cudaStreamCaptureModeRelaxed) continue;
    if (graph->thread == std::this_thread::get_id() ||
        (graph->mode == cudaStreamCaptureModeGlobal && capture_mode == graph->mode)) {
      graph->spoiled = true;
      fault(call + std::string(" is called during a capture"));
      return true;
    }
  }
  return false;
}

std::vector<std::string> run(const Config& config, const std::function<void()>& body) {
  {
    const Call call;
    shared().world = std::make_unique<World>();
    call->config = config;
    call->random_.seed(config.seed);
    call->collects_faults = true;
    current_device = 0;
  }
  body();
  const Call call;
  while (call->run_any()) {
  }
  if (call->memory.blocks() + call->pinned.size() + call->handles > 0) {
    fault("memory, a stream, an event, a graph or a communicator has leaked");
  }
  call->collects_faults = false;
  return call->faults;
}

Counts counts(int device) { return Call()->counts[static_cast<std::size_t>(device)]; }

std::vector<std::string> ranges() { return Call()->ranges; }

void pause(int device, bool paused) { Call()->paused[static_cast<std::size_t>(device)] = paused; }

void load(const void* entry) {
  const Call call;
  const auto device = static_cast<std::size_t>(current_device);
  call->counts[device].syncs += call->loaded[device].insert(entry).second ? 1 : 0;
}

cudaError_t launch(cudaStream_t stream, std::function<void()> kernel) {
  const Call call;
  stream = call->stream(stream);
  if (stream->device != current_device) return cudaErrorInvalidResourceHandle;
  ++call->counts[static_cast<std::size_t>(current_device)].kernels;
  const Work work = [kernel = std::move(kernel)] {
    kernel();
    return true;
  };
  return call->enqueue(stream, "a kernel", [work] { return Work(work); });
}

void* touch(const void* address, std::size_t bytes, std::size_t alignment, bool write) {
  return world().memory.touch(address, bytes, alignment, write);
}

void note(const void* address, std::size_t bytes, bool write) {
  world().memory.note(address, bytes, write);
}

bool sizes_only() { return world().config.sizes_only; }

}  // namespace sim
