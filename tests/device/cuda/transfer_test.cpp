#include <cmath>
#include <limits>

#include "support/gpu.hpp"

namespace gpu {
namespace {

struct Span {
  std::size_t to_shift;
  std::size_t from_shift;
  std::size_t count;
};

// Runs all spans in one call, apart from each other in two tensors, and compares every byte of the
// target, gaps included. Each scale leaves one rounding, so fused multiply-adds change nothing.
void check_transfers(CudaDevice& device, DType to_type, DType from_type, bool add,
                     const std::vector<Span>& spans) {
  const double scale = add ? -0.5 : 1.0 / 3;
  const bool wide = to_type == DType::f64 || from_type == DType::f64;
  const auto room = [](const Span& span) { return ((span.count / 16) + 2) * 16; };
  std::size_t total = 0;
  for (const Span& span : spans) total += room(span);
  const Values source = random_values(total, from_type, 1);
  Values expected = random_values(total, to_type, 2);
  const Tensor from(source, from_type);
  const Tensor to(expected, to_type);

  std::vector<Transfer> transfers;
  std::size_t base = 0;
  for (const Span& span : spans) {
    transfers.push_back({to.view.slice(base + span.to_shift, span.count),
                         from.view.slice(base + span.from_shift, span.count), scale, add});
    for (std::size_t i = 0; i < span.count; ++i) {
      double& target = expected[base + span.to_shift + i];
      const double old = add ? target : -0.0;
      const double value = source[base + span.from_shift + i];
      target =
          wide ? old + (value * scale)
               : static_cast<float>(old) + (static_cast<float>(value) * static_cast<float>(scale));
    }
    base += room(span);
  }
  device.transfer(transfers, {});
  INFO(std::string(name_of(from_type)), " to ", std::string(name_of(to_type)), ", add ", add);
  CHECK((bytes_of(to.view) == encode(expected, to_type)));
  CHECK((values_of(from.view) == source));
}

TEST_CASE("transfers are right for every dtype pair, misalignment and tail length") {
  once([] {
    CudaDevice device;
    for (const DType to : floating) {
      for (const DType from : floating) {
        const std::size_t width = 16 / std::max(size_of(to), size_of(from));
        const std::size_t tile = 1024 * width;
        std::vector<Span> spans{{0, 0, tile - 1}, {0, 0, tile},     {0, 0, (2 * tile) + 1},
                                {1, 1, tile + 3}, {1, 0, tile + 1}, {0, 1, tile}};
        for (std::size_t shifts = 0; shifts < width * width; ++shifts) {
          for (std::size_t count = 0; count < 2 * width; count += shifts % 9 == 0 ? 1 : 5) {
            spans.push_back({shifts / width, shifts % width, count});
          }
        }
        check_transfers(device, to, from, false, spans);
        check_transfers(device, to, from, true, spans);
      }
    }
  });
}

TEST_CASE("more tensors than one launch holds are all transferred") {
  once([] {
    CudaDevice device;
    for (const std::size_t tensors : {64, 65, 896, 1800}) {
      check_transfers(device, DType::f32, DType::bf16, true, std::vector<Span>(tensors, {0, 0, 5}));
    }
  });
}

TEST_CASE("a plain copy keeps every bit, and no source means zeros") {
  once([] {
    CudaDevice device;
    for (const DType dtype :
         {DType::u8, DType::f16, DType::bf16, DType::f32, DType::i32, DType::f64, DType::i64}) {
      const std::size_t size = size_of(dtype);
      const std::size_t count = (16384 / size) + 37;
      Bytes source((count + 3) * size);  // random bytes include NaNs with payloads
      std::mt19937 random(3);
      for (auto& byte : source) byte = static_cast<std::uint8_t>(random() | 0x70U);
      const Tensor from(count + 3, dtype);
      const Tensor to(count + 3, dtype);
      upload(from.view, source);
      for (const std::size_t shift : {0, 1, 2}) {
        Bytes expected(source.size(), 9);
        upload(to.view, expected);
        device.transfer(Transfer{to.view.slice(shift, count), from.view.slice(shift % 2, count)},
                        {});
        std::memcpy(&expected[shift * size], &source[shift % 2 * size], count * size);
        CHECK((bytes_of(to.view) == expected));

        device.transfer(Transfer{to.view.slice(shift + 1, count - 2), {}}, {});
        std::memset(&expected[(shift + 1) * size], 0, (count - 2) * size);
        CHECK((bytes_of(to.view) == expected));
      }
    }
  });
}

TEST_CASE("one call mixes dtypes, scales, zeros and transfers in place") {
  once([] {
    CudaDevice device;
    const Tensor half(Values(9, 3), DType::f16);
    const Tensor sum(Values(9, 1), DType::f32);
    const Tensor wide(Values(5000, 6), DType::f64);
    const Tensor kept(Values(3, 7), DType::bf16);
    const Tensor zeroed(Values(3, 7), DType::bf16);
    const std::vector<Transfer> transfers{{sum.view, half.view, 2, true},
                                          {wide.view, wide.view, 0.25},
                                          {kept.view, {}, 5, true},
                                          {zeroed.view, {}, -5}};
    device.transfer(transfers, {});
    CHECK((values_of(sum.view) == Values(9, 7)));
    CHECK((values_of(wide.view) == Values(5000, 1.5)));
    CHECK((values_of(kept.view) == Values(3, 7)));
    CHECK((bytes_of(zeroed.view) == Bytes(6, 0)));
  });
}

TEST_CASE("a tensor that is too long for one entry is split") {
  once([] {
    const Values source = random_values(1000, DType::f32, 4);
    const Tensor from(source, DType::f32);
    const Tensor to(Values(1000, 0), DType::f32);
    using Short = detail::gpu::Tiling<4, 2, 96>;
    std::size_t next = 1;
    std::size_t longest = 0;
    detail::gpu::list_entries<Short>(
        {to.view.slice(1, 999), from.view.slice(1, 999)}, false,
        [&](const detail::gpu::TransferEntry& entry, std::size_t tiles) {
          CHECK(entry.to == to.view.slice(next, 0).data);
          CHECK(entry.from == from.view.slice(next, 0).data);
          CHECK(tiles == (entry.count + 31) / 32);
          if (next > 1) CHECK(next % 4 == 0);  // the head has aligned the rest
          next += entry.count;
          longest = std::max<std::size_t>(longest, entry.count);
        });
    CHECK(next == 1000);
    CHECK(longest == 96);
  });
}

TEST_CASE("a gate lets transfers through by a norm on the device") {
  once([] {
    CudaDevice device;
    const auto after = [&](double squared_norm, double max_norm, double scale) {
      const Tensor norm(Values{squared_norm}, DType::f64);
      const Tensor values(Values(11, 8), DType::f32);
      const Transfer transfer{values.view, values.view, scale};
      device.transfer({&transfer, 1}, {}, {static_cast<double*>(norm.view.data), max_norm});
      return values_of(values.view).back();
    };
    CHECK(after(16, 0, 2) == 16);
    CHECK(after(16, 1, 1) == 2);
    CHECK(after(16, 1, 2) == 4);
    CHECK(after(16, 4, 2) == 8);
    CHECK(after(std::numeric_limits<double>::infinity(), 1, 2) == 8);
    CHECK(after(std::nan(""), 0, 2) == 8);
  });
}

}  // namespace
}  // namespace gpu
