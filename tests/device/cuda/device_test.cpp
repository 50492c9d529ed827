#include <cmath>
#include <limits>

#include "support/gpu.hpp"

namespace gpu {
namespace {

double measured(CudaDevice& device, const std::vector<View>& views, double scale) {
  const Tensor result(1, DType::f64);
  device.measure(views, scale, static_cast<double*>(result.view.data), {});
  return values_of(result.view)[0];
}

TEST_CASE("measuring scales in place and sums the squares, over many views of every dtype") {
  once([] {
    CudaDevice device;
    std::vector<Tensor> tensors;
    std::vector<Values> expected;
    std::vector<View> views;
    long double sum = 0;
    for (const DType dtype : floating) {
      Values values = random_values(10000, dtype, 5);
      const View all = tensors.emplace_back(values, dtype).view;
      for (std::size_t i = 0; i < 60; ++i) views.push_back(all.slice(i * 10, i % 10));
      views.push_back(all.slice(601, 9000));
      for (std::size_t i = 0; i < values.size(); ++i) {
        if (i < 600 ? i % 10 >= i / 10 % 10 : i < 601 || i >= 9601) continue;
        values[i] *= 4;
        sum += static_cast<long double>(values[i]) * values[i];
      }
      expected.push_back(values);
    }
    CHECK(measured(device, views, 4) == doctest::Approx(static_cast<double>(sum)).epsilon(1e-13));
    for (std::size_t i = 0; i < tensors.size(); ++i)
      CHECK((values_of(tensors[i].view) == expected[i]));
    CHECK(measured(device, {}, 1) == 0);
  });
}

TEST_CASE("the norm has the same bits at any alignment, and shows a non-finite element") {
  once([] {
    CudaDevice device;
    const Values values = random_values(5003, DType::f32, 6);
    const Tensor aligned(values, DType::f32);
    const Tensor room(5004, DType::f32);
    const View shifted = room.view.slice(1, 5003);
    upload(shifted, encode(values, DType::f32));
    CHECK(measured(device, {aligned.view}, 1) == measured(device, {shifted}, 1));

    fill(shifted.slice(5002, 1), 3e38);
    CHECK(std::isfinite(measured(device, {shifted}, 1)));
    CHECK(std::isinf(measured(device, {shifted}, 2)));
    fill(shifted.slice(17, 1), std::nan(""));
    CHECK(std::isnan(measured(device, {shifted}, 1)));
  });
}

TEST_CASE("measuring covers a tensor of more tiles than it has blocks") {
  once([] {
    CudaDevice device;
    const Tensor data((detail::gpu::MeasureBody::most_blocks * 2048) + 5, DType::f64);
    ok(cudaMemsetAsync(data.view.data, 0, data.view.bytes(), nullptr));
    fill(data.view.slice(0, 1), 3);
    fill(data.view.slice(data.view.count - 1, 1), 4);
    CHECK(measured(device, {data.view}, 1) == 25);
  });
}

TEST_CASE("measuring on two streams at once gives each its own norm") {
  on_each_schedule([] {
    CudaDevice device;
    const Queue first;
    const Queue second;
    const Tensor ones(Values(100, 1), DType::f32);
    const Tensor twos(Values(100, 2), DType::f32);
    const Tensor norms(2, DType::f64);
    device.measure({&ones.view, 1}, 1, static_cast<double*>(norms.view.data), first);
    device.measure({&twos.view, 1}, 1, static_cast<double*>(norms.view.slice(1, 1).data), second);
    finish(first);
    CHECK((values_of(norms.view, second) == Values{100, 400}));
  });
}

TEST_CASE("an error that the caller has dealt with is not taken for one of measuring") {
  once([] {
    const auto run_out_of_memory = [] {
      void* data = nullptr;
      CHECK(cudaMalloc(&data, std::size_t{1} << 46U) == cudaErrorMemoryAllocation);
    };
    run_out_of_memory();
    CudaDevice device;
    const Tensor ones(Values(9, 1), DType::f32);
    run_out_of_memory();
    CHECK(measured(device, {ones.view}, 1) == 9);
  });
}

TEST_CASE("rows are added in order in a wide type, and rounded once") {
  once([] {
    CudaDevice device;
    for (const DType dtype : floating) {
      for (const std::size_t count : {1, 7, 2048, 2061}) {
        const Values values = random_values(5 * count, dtype, count);
        const Tensor rows(values, dtype);
        const Tensor sums(count, dtype);
        device.sum_rows(sums.view, rows.view, 0.25, {});
        Values expected(count);
        for (std::size_t i = 0; i < values.size(); ++i) {
          double& sum = expected[i % count];
          sum = dtype == DType::f64 ? sum + values[i] : static_cast<float>(sum + values[i]);
        }
        for (double& sum : expected) sum *= 0.25;
        CHECK((bytes_of(sums.view) == encode(expected, dtype)));
      }
    }
  });
}

TEST_CASE("quantizing leaves the rounding error, and dequantizing adds rows") {
  once([] {
    CudaDevice device;
    constexpr std::size_t blocks = 130;
    constexpr std::size_t count = blocks * 64;
    Values values = random_values(2 * count, DType::f32, 8);
    std::fill_n(values.begin() + 64, 64, 0);
    values[128] = std::numeric_limits<double>::infinity();
    const Tensor errors(values, DType::f32);
    const Tensor encoded(2 * blocks * sizeof(QuantizedBlock), DType::u8);
    const Tensor sums(count, DType::f32);
    device.quantize(encoded.view, errors.view, {});
    device.dequantize(sums.view, encoded.view, {});

    const Values error = values_of(errors.view);
    const Values sum = values_of(sums.view);
    std::size_t wrong = 0;
    for (std::size_t i = 0; i < count; ++i) {
      const double lost = values[i] + values[count + i] - error[i] - error[count + i] - sum[i];
      const bool right = i / 64 == 2 ? std::isnan(sum[i])
                                     : std::abs(lost) < 1e-6 && std::abs(error[i]) < 1.001 / 127;
      wrong += right ? 0 : 1;
    }
    CHECK(wrong == 0);
  });
}

TEST_CASE("held memory outlives the work that reads it, and is then released") {
  on_each_schedule([] {
    const Queue producer;
    const Queue reader;
    const Tensor sum(Values(50, 0), DType::f32);
    std::vector<std::weak_ptr<const void>> watched;
    {
      CudaDevice device;
      for (int i = 0; i < 150; ++i) {
        Temporary part(50, DType::f32, 1, producer);
        watched.emplace_back(part.owner);
        device.order(producer, reader);
        device.transfer(Transfer{sum.view, part.view, 1, true}, reader);
        if (i == 140) finish(reader);
        device.hold({&part.owner, 1}, reader);
      }
      CHECK(watched[139].expired());
    }
    CHECK(watched.back().expired());
    CHECK((values_of(sum.view, reader) == Values(50, 150)));
  });
}

TEST_CASE("memory of a caching allocator is neither used nor given back while others work on it") {
  on_each_schedule([] {
    const Queue callers;
    const Queue ours;
    CudaDevice device({}, [&](std::size_t bytes) {
      const Temporary last_use(bytes, DType::u8, 0, callers);
      return Buffer(last_use.owner, last_use.view.data);
    });
    const Tensor copy(4, DType::f32);
    {
      const Buffer memory = device.allocate(16);
      const View view(memory.get(), 4, DType::f32, Memory::cuda);
      fill(view, 2, ours);
      device.transfer(Transfer{copy.view, view}, ours);
    }
    CHECK((values_of(copy.view, ours) == Values(4, 2)));
  });
}

TEST_CASE("stream-ordered memory is taken and dropped with no wait, and may outlive its makers") {
  on_each_schedule([] {
    const Tensor sum(Values(50, 0), DType::f32);
    Buffer last;
    {
      const Queue queue;
      CudaDevice device;
#ifdef GRADSYNC_SIMULATED
      const std::size_t syncs = sim::counts(0).syncs;
#endif
      for (int i = 0; i < 20; ++i) {
        Buffer memory = device.allocate_async(200, queue);
        const View view(memory.get(), 50, DType::f32, Memory::cuda);
        fill(view, i, queue);
        device.transfer(Transfer{sum.view, view, 1, true}, queue);
        Owner owner = std::move(memory);
        device.hold({&owner, 1}, queue);
      }
      CHECK(device.allocate_async(0, queue) != nullptr);
      last = device.allocate_async(200, queue);
#ifdef GRADSYNC_SIMULATED
      CHECK(sim::counts(0).syncs == syncs);
#endif
      finish(queue);
    }
    CHECK((values_of(sum.view) == Values(50, 190)));
    const View view(last.get(), 50, DType::f32, Memory::cuda);
    fill(view, 3);
    CHECK((values_of(view) == Values(50, 3)));
  });
}

TEST_CASE("stream-ordered memory comes from the caller's allocators, and failures are typed") {
  once([] {
    const Queue queue;
    std::vector<std::size_t> plain;
    std::vector<Stream> ordered;
    const auto allocator = [&](std::size_t bytes) {
      plain.push_back(bytes);
      return Tensor(bytes, DType::u8).memory;
    };
    CudaDevice with_one({}, allocator);
    CHECK(with_one.allocate_async(24, queue) != nullptr);
    CHECK(plain.back() == 24);

    CudaDevice with_both({}, allocator, [&](std::size_t bytes, Stream stream) {
      if (bytes > 100) throw std::runtime_error("pool is full");
      ordered.push_back(stream);
      return bytes == 99 ? nullptr : Tensor(bytes, DType::u8).memory;
    });
    CHECK(with_both.allocate_async(32, queue) != nullptr);
    CHECK((ordered == std::vector<Stream>{queue}));
    CHECK(plain.back() != 32);
    check_throws<ResourceError>("pool is full", [&] { with_both.allocate_async(101, queue); });
    check_throws<ResourceError>("returned no memory", [&] { with_both.allocate_async(99, queue); });
  });
}

TEST_CASE("a device works from a thread on which another one is current, and leaves it so") {
  once([] {
    const int last = device_count() - 1;
    CudaDevice device(last);
    const Buffer memory = device.allocate(4);
    const View view(memory.get(), 1, DType::f32, Memory::cuda);
    float value = 3;
    device.write(view, &value, {});
    device.transfer(Transfer{view, view, 2}, {});
    device.read(&value, view, {});
    CHECK(value == 6);
    int current = -1;
    ok(cudaGetDevice(&current));
    CHECK(current == 0);
  });
}

TEST_CASE("a missing GPU, too much memory and a bad allocator are typed errors") {
  once([] {
    check_throws<UsageError>("there is no GPU 99", [] { CudaDevice device(99); });
    CudaDevice device;
    check_throws<ResourceError>("allocating 70368744177664 bytes on GPU 0",
                                [&] { device.allocate(std::size_t{1} << 46U); });
    CHECK(device.allocate(8) != nullptr);
    check_throws<ResourceError>("returned no memory",
                                [] { CudaDevice empty(0, [](std::size_t) { return Buffer(); }); });
    check_throws<ResourceError>("pool is full", [] {
      CudaDevice full(0, [](std::size_t) -> Buffer { throw std::runtime_error("pool is full"); });
    });
  });
}

TEST_CASE("CUDA's 16-bit types have dtypes") {
  CHECK(View(static_cast<__half*>(nullptr), 0, Memory::cuda).dtype == DType::f16);
  CHECK(View(static_cast<__nv_bfloat16*>(nullptr), 0, Memory::cuda).dtype == DType::bf16);
}

}  // namespace
}  // namespace gpu
