#include <cmath>
#include <limits>

#include "support/gpu.hpp"

namespace gpu {
namespace {

TEST_CASE("the int8 kernel gives the host loop's bits, wherever in a block the largest value is") {
  once([] {
    CudaDevice device;
    constexpr std::size_t blocks = 71;  // the last warp is half empty
    Values values = random_values(blocks * 64, DType::f32, 11);
    for (std::size_t i = 0; i < 64; ++i)
      values[(i * 64) + i] = (i % 2 == 0 ? 3.0 : -5.0) * static_cast<double>(i + 1);
    values[(64 * 64) + 63] = std::nan("");
    values[(66 * 64) + 17] = -std::numeric_limits<double>::infinity();
    std::fill_n(&values[std::size_t{67} * 64], 64, 0x1p-125);
    std::fill_n(&values[std::size_t{69} * 64], 64, 0);

    std::vector<float> errors(values.begin(), values.end());
    std::vector<QuantizedBlock> expected(blocks);
    host_device().quantize({expected.data(), blocks * sizeof(QuantizedBlock), DType::u8}, errors,
                           {});
    CHECK(expected[1].scale == 10.0F / 127);
    CHECK(expected[1].codes[1] == -127);

    for (const std::size_t shift : {0, 1}) {
      const Tensor room(values.size() + 1, DType::f32);
      const View view = room.view.slice(shift, values.size());
      upload(view, encode(values, DType::f32));
      const Tensor encoded(blocks * sizeof(QuantizedBlock), DType::u8);
      device.quantize(encoded.view, view, {});
      CHECK(std::memcmp(bytes_of(encoded.view).data(), expected.data(), encoded.view.count) == 0);
      CHECK(std::memcmp(bytes_of(view).data(), errors.data(), view.bytes()) == 0);
    }
  });
}

TEST_CASE("the kernels for feedback and for scaled fp16 give the host loops' bits") {
  once([] {
    CudaDevice device;
    detail::BlockKernels& kernels = *device.block_kernels();
    detail::BlockKernels& host = *host_device().block_kernels();
    constexpr std::size_t blocks = 22;
    Values values = random_values(blocks * 64, DType::f32, 13);
    Values errors = random_values(blocks * 64, DType::f32, 14);
    for (std::size_t i = 0; i < values.size(); ++i) {
      const int exponent = (10 * static_cast<int>(i / 64)) - 110;
      values[i] = i / 64 == 9 ? 0 : std::ldexp(values[i], exponent);
      errors[i] = std::ldexp(errors[i], exponent - 5);  // about half are dropped
    }
    const auto same = [](const Tensor& tensor, ConstView expected) {
      return std::memcmp(bytes_of(tensor.view).data(), expected.data, expected.bytes()) == 0;
    };
    std::vector<float> on_host(values.begin(), values.end());
    const Tensor on_device(values, DType::f32);

    Bytes halves(blocks * sizeof(detail::HalfBlock));
    const Tensor device_halves(halves.size(), DType::u8);
    host.to_halves(halves, on_host, {});
    kernels.to_halves(device_halves.view, on_device.view, {});
    CHECK(same(device_halves, halves));
    std::vector<float> sums(values.size() / 2);
    const Tensor device_sums(sums.size(), DType::f32);
    host.from_halves(sums, halves, 0.3, {});
    kernels.from_halves(device_sums.view, device_halves.view, 0.3, {});
    CHECK(same(device_sums, sums));

    Bytes codes(blocks * sizeof(QuantizedBlock));
    const Tensor device_codes(codes.size(), DType::u8);
    const std::vector<float> residual(errors.begin(), errors.end());
    const Tensor device_residual(errors, DType::f32);
    host.quantize_with(codes, on_host, {residual.data(), 3, 5}, {});
    kernels.quantize_with(device_codes.view, on_device.view,
                          {device_residual.view.as<float>().data(), 3, 5}, {});
    CHECK(same(device_codes, codes));
    CHECK(same(on_device, on_host));
  });
}

#ifdef GRADSYNC_SIMULATED
TEST_CASE("the warps of the int8 kernels ask for few more sectors than their bytes fill") {
  once([] {
    CudaDevice device;
    constexpr std::size_t blocks = 256;
    const Tensor values(random_values(blocks * 64, DType::f32, 12), DType::f32);
    const Tensor encoded(blocks * sizeof(QuantizedBlock), DType::u8);
    const auto excess = [](std::size_t bytes, const std::function<void()>& kernel) {
      const sim::Sectors sectors;
      kernel();
      finish();
      return static_cast<double>(sectors.count() * sim::Sectors::bytes) /
             static_cast<double>(bytes);
    };
    const double encoding = excess((2 * values.view.bytes()) + encoded.view.bytes(),
                                   [&] { device.quantize(encoded.view, values.view, {}); });
    const double decoding = excess(values.view.bytes() + encoded.view.bytes(),
                                   [&] { device.dequantize(values.view, encoded.view, {}); });
    // A block of 68 bytes straddles sectors, and its scale is a request of its own.
    CHECK(encoding >= 1);
    CHECK(encoding < 1.1);
    CHECK(decoding >= 1);
    CHECK(decoding < 1.15);
  });
}
#endif

}  // namespace
}  // namespace gpu
