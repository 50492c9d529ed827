#include "support/numbers.hpp"

#include <algorithm>
#include <cmath>

namespace support {

// Flattened, or the linker could choose a test's instrumented copy of an inline function.
[[gnu::flatten]] Numbers random_numbers(std::size_t count, DType dtype, std::uint64_t seed) {
  Numbers numbers(count, dtype);
  Random random(seed);
  for (std::size_t i = 0; i < count; ++i) numbers.set(i, random.value());
  return numbers;
}

[[gnu::flatten]] void ReferenceSum::add(const Numbers& part, double scale) {
  for (std::size_t i = 0; i < values.size(); ++i) {
    const double term = part[i] * scale;
    values[i] += term;
    magnitudes[i] += std::abs(term);
  }
}

[[gnu::flatten]] double ReferenceSum::largest_magnitude() const {
  return magnitudes.empty() ? 0 : *std::max_element(magnitudes.begin(), magnitudes.end());
}

[[gnu::flatten]] std::optional<std::size_t> ReferenceSum::first_wrong(const Numbers& got,
                                                                      std::size_t offset,
                                                                      double relative,
                                                                      double absolute) const {
  for (std::size_t i = 0, count = got.count(); i < count; ++i) {
    const double bound = (relative * magnitudes.at(offset + i)) + absolute;
    const bool close = std::abs(got[i] - values[offset + i]) <= bound;  // false for a NaN
    if (!close) return i;
  }
  return std::nullopt;
}

}  // namespace support
