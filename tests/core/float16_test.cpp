#include <cmath>

#include "support/small_model.hpp"

using namespace support;

namespace {

/// From the definition of the format, with `fraction` bits after the point.
double decode(unsigned bits, int fraction) {
  const int exponent = static_cast<int>(bits >> static_cast<unsigned>(fraction));
  const int bias = (1 << (14 - fraction)) - 1;
  const double digits = bits & ((1U << static_cast<unsigned>(fraction)) - 1);
  if (exponent == 0) return std::ldexp(digits, 1 - bias - fraction);
  return std::ldexp(digits + std::ldexp(1, fraction), exponent - bias - fraction);
}

template <class T>
void check_every_value(int fraction, unsigned infinity) {
  int wrong = 0;
  for (unsigned bits = 0; bits < infinity; ++bits) {
    const auto exact = static_cast<float>(decode(bits, fraction));
    const auto tie = static_cast<float>((decode(bits, fraction) + decode(bits + 1, fraction)) / 2);
    wrong += T(exact).bits != bits || static_cast<float>(T(exact)) != exact;
    wrong += T(-exact).bits != (bits | 0x8000U) || static_cast<float>(T(-exact)) != -exact;
    wrong += T(tie).bits != bits + (bits % 2);
    wrong += T(std::nextafter(tie, 0.0F)).bits != bits;
    wrong += T(std::nextafter(tie, INFINITY)).bits != bits + 1;
  }
  CHECK(wrong == 0);
  CHECK(std::isinf(static_cast<float>(T(INFINITY))));
  CHECK(std::isnan(static_cast<float>(T(detail::same_bits<float>(0x7f800001U)))));
  CHECK(std::isnan(static_cast<float>(T(detail::same_bits<float>(0xffffffffU)))));
}

}  // namespace

TEST_CASE("every 16-bit value converts exactly, and every tie rounds to even") {
  check_every_value<Half>(10, 0x7c00);
  check_every_value<BFloat16>(7, 0x7f80);
}
