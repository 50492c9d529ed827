#pragma once

// Seeded numbers, and their sums in float64. numbers.cpp is always optimised and never
// instrumented, since its loops would be most of a sanitizer's run.

#include <cstddef>
#include <cstdint>
#include <gradsync/core/view.hpp>
#include <gradsync/device/host/loops.hpp>
#include <optional>
#include <vector>

namespace support {

using namespace gradsync;

/// SplitMix64: cheap to seed, and the same with every standard library.
class Random {
 public:
  explicit Random(std::uint64_t seed, std::uint64_t a = 0, std::uint64_t b = 0) : state_(seed) {
    state_ = next() + a;
    state_ = next() + b;
  }

  std::uint64_t next() {
    std::uint64_t z = state_ += 0x9e3779b97f4a7c15U;
    z = (z ^ (z >> 30U)) * 0xbf58476d1ce4e5b9U;
    z = (z ^ (z >> 27U)) * 0x94d049bb133111ebU;
    return z ^ (z >> 31U);
  }
  std::size_t below(std::size_t bound) { return next() % bound; }
  bool chance(std::size_t percent) { return below(100) < percent; }
  /// From -1 to 1.
  double value() { return (static_cast<double>(next() >> 11U) * 0x1p-52) - 1; }

 private:
  std::uint64_t state_;
};

/// Numbers of one dtype, as bytes and as the doubles that those bytes stand for.
struct Numbers {
  std::vector<std::byte> bytes;
  DType dtype = DType::f32;

  Numbers(std::size_t count, DType type) : bytes(count * size_of(type)), dtype(type) {}

  [[nodiscard]] std::size_t count() const { return bytes.size() / size_of(dtype); }
  [[nodiscard]] View view() { return {bytes.data(), count(), dtype}; }

  [[nodiscard]] double operator[](std::size_t i) const {
    return detail::visit_floating(dtype, [&]<class T>(T) {
      return detail::convert<double>(detail::load_at<T>(bytes.data(), i));
    });
  }
  void set(std::size_t i, double value) {
    detail::visit_floating(
        dtype, [&]<class T>(T) { detail::store_at(bytes.data(), i, detail::convert<T>(value)); });
  }
};

Numbers random_numbers(std::size_t count, DType dtype, std::uint64_t seed);

/// A sum for each element, with the sum of its terms' sizes, which bounds what rounding can do.
struct ReferenceSum {
  std::vector<double> values;
  std::vector<double> magnitudes;

  explicit ReferenceSum(std::size_t count) : values(count), magnitudes(count) {}

  void add(const Numbers& part, double scale);
  [[nodiscard]] double largest_magnitude() const;
  /// The first element of `got`, a slice that begins at `offset`, that is further off than this.
  [[nodiscard]] std::optional<std::size_t> first_wrong(const Numbers& got, std::size_t offset,
                                                       double relative, double absolute) const;
};

}  // namespace support
