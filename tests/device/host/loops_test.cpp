#include <cmath>
#include <cstring>

#include "support/schedule.hpp"
#include "support/small_model.hpp"

using namespace support;

// ctest runs this suite once for each instruction set.
TEST_SUITE_BEGIN("loops");

namespace {

constexpr std::array floating{DType::f32, DType::f64, DType::f16, DType::bf16};

/// A copy at an odd address, between guard bytes.
class Misplaced {
 public:
  explicit Misplaced(const Numbers& numbers)
      : numbers_(numbers), bytes_(numbers.bytes.size() + 67, guard) {
    std::copy(numbers.bytes.begin(), numbers.bytes.end(), bytes_.begin() + 3);
  }
  View view() { return {&bytes_[3], numbers_.count(), numbers_.dtype}; }
  const Numbers& read() {
    std::copy_n(bytes_.begin() + 3, numbers_.bytes.size(), numbers_.bytes.begin());
    CHECK((bytes_[2] == guard && bytes_[3 + numbers_.bytes.size()] == guard));
    return numbers_;
  }

 private:
  static constexpr std::byte guard{0x5a};
  Numbers numbers_;
  std::vector<std::byte> bytes_;
};

}  // namespace

TEST_CASE("a transfer is right for every dtype pair, tail length and odd address") {
  for (const DType to : floating) {
    for (const DType from : floating) {
      for (const std::size_t count : {0, 1, 31, 32, 33, 200}) {
        for (const bool add : {false, true}) {
          const Numbers source = random_numbers(count, from, 1);
          const Numbers before = random_numbers(count, to, 2);
          Misplaced in(source);
          Misplaced out(before);
          host_device().transfer({out.view(), in.view(), 0.25, add}, {});
          Numbers want(count, to);
          for (std::size_t i = 0; i < count; ++i) {
            want.set(i, (source[i] * 0.25) + (add ? before[i] : 0));
          }
          CHECK(out.read().bytes == want.bytes);
        }
      }
    }
  }
}

TEST_CASE("a copy that bypasses the cache keeps every byte, and stays within its target") {
  for (const std::size_t extra : {0, 1, 15, 16, 17}) {
    const Numbers source = random_numbers((detail::streaming_bytes / 4) + extra, DType::f32, extra);
    Misplaced in(source);
    Misplaced out(Numbers(source.count(), DType::f32));
    host_device().transfer({out.view(), in.view()}, {});
    CHECK(out.read().bytes == source.bytes);
  }
}

#ifdef __x86_64__
TEST_CASE("each way to copy whole lines is right, whichever this processor prefers") {
  if (detail::best_isa() == detail::Isa::portable) return;
  const Numbers source = random_numbers(100, DType::f32, 5);
  for (const auto copy : {detail::stream_lines, detail::fetch_lines}) {
    alignas(64) std::array<std::byte, 320> got{};
    std::array<std::byte, 320> want{};
    copy(got.data() + 64, source.bytes.data() + 3, 3);
    std::copy_n(source.bytes.begin() + 3, 192, want.begin() + 64);
    CHECK(got == want);
  }
}
#endif

TEST_CASE("rows are added in order in a wide type, and rounded once") {
  for (const DType dtype : floating) {
    for (const std::size_t count : {1, 32, 75, 1100}) {
      const Numbers rows = random_numbers(5 * count, dtype, 3);
      Misplaced in(rows);
      Misplaced out(Numbers(count, dtype));
      host_device().sum_rows(out.view(), in.view(), 0.5, {});
      Numbers want(count, dtype);
      for (std::size_t i = 0; i < count; ++i) {
        double sum = 0;
        for (std::size_t r = 0; r < 5; ++r) {
          sum += rows[(r * count) + i];
          if (dtype != DType::f64) sum = static_cast<float>(sum);
        }
        want.set(i, sum / 2);
      }
      CHECK(out.read().bytes == want.bytes);
    }
  }
}

TEST_CASE("measuring scales in place, and sees a non-finite element anywhere") {
  for (const DType dtype : floating) {
    Numbers numbers = random_numbers(9001, dtype, 4);
    double want = 0;
    for (std::size_t i = 0; i < numbers.count(); ++i) want += 4 * numbers[i] * numbers[i];
    const double last = numbers[9000];
    const View view = numbers.view();
    double got = 0;
    host_device().measure({&view, 1}, 2, &got, {});
    CHECK(got == doctest::Approx(want).epsilon(1e-12));
    CHECK(numbers[9000] == 2 * last);
    numbers.set(4500, INFINITY);
    host_device().measure({&view, 1}, 1, &got, {});
    CHECK(std::isinf(got));
  }
}

TEST_CASE("8-bit blocks lose at most half a code, and keep what they lose") {
  std::vector<float> values(4 * QuantizedBlock::size);
  Random random(5);
  for (std::size_t i = 0; i < 128; ++i)
    values[i] = static_cast<float>(random.value() * (i < 64 ? 1 : 1e-20));
  values[255] = NAN;
  std::vector<float> errors = values;
  std::vector<float> decoded(values.size());
  std::vector<QuantizedBlock> blocks(4);
  const View bytes(blocks.data(), 4 * sizeof(QuantizedBlock), DType::u8);
  host_device().quantize(bytes, errors, {});
  host_device().dequantize(decoded, bytes, {});
  for (std::size_t i = 0; i < 192; ++i) {
    CHECK(std::abs(errors[i]) <= (i < 64 ? 1 : 1e-20) / 253.9);
    CHECK(values[i] - decoded[i] == errors[i]);
  }
  CHECK(std::isnan(decoded[192]));
}

TEST_SUITE_END();
