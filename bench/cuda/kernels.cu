// Times the multi-tensor kernel against other ways to fill a bucket. Each argument is a gradient
// set. It prints one line of tab-separated set, contender, seconds and bytes moved for each.
//
// The contenders take turns, and a time is the median of the turns. A turn is several calls back to
// back, so it includes launch costs wherever they exceed the GPU's time.

#include <algorithm>
#include <array>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <functional>
#include <sstream>
#include <string>
#include <vector>

#include "gradsync/device/cuda/device.cuh"
#ifdef __CUDACC__  // the rehearsal of tests/gpu.sh builds this file without nvcc
#include <thrust/execution_policy.h>
#include <thrust/transform.h>

#include <cub/device/device_memcpy.cuh>
#endif

namespace {

using namespace gradsync;
using detail::gpu::check;
using detail::gpu::divide_up;
using detail::gpu::native;
using detail::gpu::Tiling;

constexpr int turns = 15;
constexpr int calls_per_turn = 8;

std::vector<std::size_t> read_counts(const std::string& path) {
  std::ifstream file(path);
  std::vector<std::size_t> counts;
  for (std::string line; std::getline(file, line);) {
    std::istringstream words(line);
    std::string name;
    if (!(words >> name) || name.starts_with('#')) continue;
    counts.push_back(1);
    for (std::size_t extent = 0; words >> extent;) counts.back() *= extent;
  }
  if (counts.empty()) throw UsageError(detail::cat(detail::quote(path), " lists no tensors."));
  return counts;
}

/// Tensors as a caching allocator leaves them, and a bucket that holds them in reverse.
struct Gradients {
  Gradients(CudaDevice& device, const std::vector<std::size_t>& counts, Stream stream) {
    std::size_t padded = 0;
    for (const std::size_t count : counts) padded += divide_up(count, 128) * 128;
    for (View* view : {&pool, &bucket}) {
      memory.push_back(device.allocate(padded * sizeof(float)));
      *view = View(memory.back().get(), padded, DType::f32, Memory::cuda);
      check(cudaMemsetAsync(view->data, 0x3c, view->bytes(), native(stream)), "cudaMemsetAsync");
    }
    std::size_t filled = 0;
    for (auto count = counts.rbegin(); count != counts.rend(); ++count) {
      padded -= divide_up(*count, 128) * 128;
      const View to = bucket.slice(filled, *count);
      pack.push_back({to, pool.slice(padded, *count), 0.5});
      add.push_back({to, pool.slice(padded, *count), 0.5, true});
      add_bf16.push_back({to, pool.reinterpret(DType::bf16).slice(padded, *count), 0.5, true});
      filled += divide_up(*count, 8) * 8;
      elements += *count;
    }
  }

  std::vector<Buffer> memory;
  View pool;
  View bucket;
  std::vector<Transfer> pack;
  std::vector<Transfer> add;
  std::vector<Transfer> add_bf16;
  std::size_t elements = 0;
};

struct Contender {
  std::string name;
  std::size_t bytes_per_element;
  std::function<void()> run;
  std::vector<float> milliseconds{};
};

template <class Tiles>
Contender variant(const Gradients& set, Stream stream) {
  return {detail::cat("pack_", Tiles::threads, "x", Tiles::unroll), 8,
          [&set, stream] { detail::gpu::launch_transfers<Tiles>(set.pack, {}, stream); }};
}

#ifdef __CUDACC__
struct Halve {
  __device__ float operator()(float value) const { return value * 0.5F; }
};

Contender thrust_each(const Gradients& set, Stream stream) {
  return {"thrust_each", 8, [&set, stream] {
            for (const Transfer& one : set.pack) {
              const auto* from = static_cast<const float*>(one.from.data);
              thrust::transform(thrust::cuda::par_nosync.on(native(stream)), from,
                                from + one.to.count, static_cast<float*>(one.to.data), Halve{});
            }
          }};
}

// Its tables are on the device before the clock starts, and it does not scale.
Contender cub_batched(CudaDevice& device, Gradients& set, Stream stream) {
  const auto table = [&](auto column) {
    std::vector<decltype(column(set.pack[0]))> values;
    for (const Transfer& one : set.pack) values.push_back(column(one));
    const std::size_t bytes = values.size() * sizeof(values[0]);
    void* data = set.memory.emplace_back(device.allocate(bytes)).get();
    device.write(View(data, bytes, DType::u8, Memory::cuda), values.data(), stream);
    return static_cast<decltype(values.data())>(data);
  };
  auto* from = table([](const Transfer& one) { return const_cast<void*>(one.from.data); });
  auto* to = table([](const Transfer& one) { return one.to.data; });
  auto* sizes = table([](const Transfer& one) { return static_cast<unsigned>(one.to.bytes()); });
  const auto copy = [=, count = set.pack.size()](void* scratch, std::size_t bytes) {
    check(cub::DeviceMemcpy::Batched(scratch, bytes, from, to, sizes, count, native(stream)),
          "cub::DeviceMemcpy::Batched");
    return bytes;
  };
  const std::size_t bytes = copy(nullptr, 0);
  void* scratch = set.memory.emplace_back(device.allocate(bytes)).get();
  return {"cub_batched", 8, [=] { copy(scratch, bytes); }};
}
#endif

void race(std::vector<Contender>& contenders, Stream stream) {
  std::array<detail::gpu::Owned<cudaEvent_t>, 2> events;
  for (auto& event : events) {
    cudaEvent_t made = nullptr;
    check(cudaEventCreateWithFlags(&made, cudaEventDefault), "cudaEventCreate");
    event.reset(made);
  }
  for (int turn = 0; turn < turns; ++turn) {
    for (Contender& contender : contenders) {
      contender.run();
      check(cudaEventRecord(events[0].get(), native(stream)), "cudaEventRecord");
      for (int call = 0; call < calls_per_turn; ++call) contender.run();
      check(cudaEventRecord(events[1].get(), native(stream)), "cudaEventRecord");
      check(cudaEventSynchronize(events[1].get()), contender.name.c_str());
      check(cudaEventElapsedTime(&contender.milliseconds.emplace_back(), events[0].get(),
                                 events[1].get()),
            "cudaEventElapsedTime");
    }
  }
}

void run_set(CudaDevice& device, const std::string& path, Stream stream) {
  Gradients set(device, read_counts(path), stream);
  const auto copy = [&](void* to, const void* from, std::size_t bytes) {
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, native(stream)),
          "cudaMemcpyAsync");
  };
  std::vector<Contender> contenders{
      {"copy", 8, [&] { copy(set.bucket.data, set.pool.data, set.elements * sizeof(float)); }},
      {"pack", 8, [&] { device.transfer(set.pack, stream); }},
      {"add", 12, [&] { device.transfer(set.add, stream); }},
      {"add_bf16", 10, [&] { device.transfer(set.add_bf16, stream); }},
      {"memcpy_each", 8,
       [&] {
         for (const Transfer& one : set.pack) copy(one.to.data, one.from.data, one.to.bytes());
       }},
      variant<Tiling<128, 4>>(set, stream),
#ifdef __CUDACC__
      variant<Tiling<256, 2>>(set, stream),
      variant<Tiling<256, 8>>(set, stream),
      thrust_each(set, stream),
      cub_batched(device, set, stream),
#endif
  };
  race(contenders, stream);
  for (Contender& contender : contenders) {
    std::sort(contender.milliseconds.begin(), contender.milliseconds.end());
    std::printf("%s\t%s\t%.9f\t%zu\n", std::filesystem::path(path).stem().c_str(),
                contender.name.c_str(), contender.milliseconds[turns / 2] / 1e3 / calls_per_turn,
                set.elements * contender.bytes_per_element);
  }
}

}  // namespace

int main(int argc, char** argv) {
  try {
    if (argc < 2) throw UsageError("usage: kernel_bench GRADIENT_SET...");
    CudaDevice device;
    const auto stream = detail::gpu::make_urgent_stream();
    for (int i = 1; i < argc; ++i) run_set(device, argv[i], Stream(stream.get()));
  } catch (const std::exception& error) {
    (void)std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
