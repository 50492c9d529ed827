#include <cmath>

#include "support/small_model.hpp"

using namespace support;

namespace {

/// Has only the members that a device must have.
struct LeastDevice : Device {
  [[nodiscard]] Memory memory() const noexcept override { return Memory::host; }
  Buffer allocate(std::size_t bytes) override { return host->allocate(bytes); }
  void transfer(std::span<const Transfer> transfers, Stream stream, Gate gate) override {
    host->transfer(transfers, stream, gate);
  }
  void sum_rows(View to, ConstView rows, double scale, Stream stream) override {
    host->sum_rows(to, rows, scale, stream);
  }
  void measure(std::span<const View> views, double scale, double* norm, Stream stream) override {
    host->measure(views, scale, norm, stream);
  }
  void order(Stream /*first*/, Stream /*then*/) override {}
  void hold(std::span<Owner> owners, Stream stream) override { host->hold(owners, stream); }
  void read(void* to, ConstView from, Stream stream) override { host->read(to, from, stream); }
  void write(View to, const void* from, Stream stream) override { host->write(to, from, stream); }

  Device* host = &host_device();
};

struct OnLeastDevice : Threads {
  static Device& device() {
    static LeastDevice one;
    return one;
  }
};

/// A user's GPU, whose memory happens to be the host's.
struct OwnGpu final : LeastDevice {
  [[nodiscard]] Memory memory() const noexcept override { return Memory::cuda; }
  void quantize(View blocks, View values, Stream stream) override {
    host->quantize(blocks, values, stream);
  }
  void dequantize(View values, ConstView blocks, Stream stream) override {
    host->dequantize(values, blocks, stream);
  }
};

struct OnOwnGpu : Threads {
  static Device& device() {
    static OwnGpu one;
    return one;
  }
};

/// Three ranks on such a GPU. Calls `check(step, result, mean)` for each rank's part of a gradient
/// whose element `i` is `element(step, rank, i)`.
void on_own_gpu(
    const std::function<precision::Any()>& policy, int steps,
    const std::function<float(int, int, std::size_t)>& element,
    const std::function<void(int, std::span<const float>, const std::vector<double>&)>& check) {
  for (const bool sharded : {false, true}) {
    run_threads(3, [&](Threads end) {
      std::vector<float> values(600);
      Reducer reducer(
          letters(1, 600), backend::Any(OnOwnGpu{std::move(end)}), {},
          sharded ? bucketing::Any(bucketing::Sharded{bucketing::BySize{}, bucketing::even_shards})
                  : bucketing::Any(),
          policy());
      const Shard shard = reducer.shard(0);
      for (int step = 0; step < steps; ++step) {
        for (std::size_t i = 0; i < values.size(); ++i)
          values[i] = element(step, reducer.rank(), i);
        reducer.add(0, ConstView(values.data(), values.size(), DType::f32, Memory::cuda));
        reducer.finish();
        std::vector<double> mean(shard.count);
        for (std::size_t i = 0; i < 3 * mean.size(); ++i) {
          mean[i / 3] += element(step, static_cast<int>(i % 3), shard.offset + (i / 3)) / 3.0;
        }
        check(step, {static_cast<const float*>(reducer.gradient(0).data), shard.count}, mean);
        reducer.clear();
      }
    });
  }
}

float from_one_to_two(int rank, std::size_t i) {
  return 1 + std::abs(std::sin(static_cast<float>((3 * i) + static_cast<std::size_t>(rank))));
}

}  // namespace

TEST_CASE("a device needs quantize only for the int8 wire") {
  Reducer plain(letters(1), OnLeastDevice(), {}, one_each, precision::Native{wire::Bf16{}});
  give(plain, 0, 3);
  plain.finish();
  CHECK(value_of(plain, 0) == 3);

  Reducer int8(letters(1), OnLeastDevice(), {}, one_each, precision::Native{wire::Int8{}});
  expect_error<UsageError>([&] { plain_step(int8); }, {"int8", "quantize"});
}

TEST_CASE("on a user's own GPU, the fp16 wire flushes no small gradient") {
  on_own_gpu([] { return precision::Native{wire::Fp16{}}; }, 1,
             [](int, int rank, std::size_t i) {
               return from_one_to_two(rank, i) * (i < 320 ? 1e-20F : 1e6F);
             },
             [](int, auto result, const auto& mean) {
               for (std::size_t i = 0; i < mean.size(); ++i)
                 CHECK(std::abs((result[i] / mean[i]) - 1) < 0x1p-10);
             });
}

TEST_CASE("on a user's own GPU, the int8 wire drops a spike's residual, and feeds back any other") {
  const auto int8 = [] { return precision::Native{wire::Int8{}}; };
  // A spike on one rank, twice. After the second, that rank has zeros.
  on_own_gpu(
      int8, 5,
      [](int step, int rank, std::size_t i) {
        constexpr std::array sizes{1e4F, 1.0F, 1e4F, 0.0F, 1.0F};
        return 1e-20F * from_one_to_two(rank, i) * (rank == 1 ? sizes.at(step) : 1);
      },
      [](int, auto result, const auto& mean) {
        for (std::size_t i = 0; i < mean.size(); ++i)
          CHECK(std::abs((result[i] / mean[i]) - 1) < 0.05);
      });
  // Each odd element is a tenth of a code, so only feedback can send it.
  static thread_local double total = 0;
  on_own_gpu(
      int8, 100, [](int, int, std::size_t i) { return i % 2 == 0 ? 127.0F : 0.1F; },
      [](int step, auto result, const auto&) {
        total = (step == 0 ? 0 : total) + result[1];
        if (step == 99) CHECK(std::abs(total - 10) < 1.01);
      });
}
