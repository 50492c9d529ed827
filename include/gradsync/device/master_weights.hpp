#pragma once

// Master weights follow the 16-bit values that the caller sees. So loading a model, a broadcast or
// clamping a weight needs no call to the optimizer.

#include <cstdint>
#include <span>

#include "gradsync/device/element.hpp"

namespace gradsync::detail {

/// `master` if it rounds to `value`. Otherwise the caller has changed `value`, which then counts.
template <class Value>
GRADSYNC_ELEMENT float current_weight(float master, Value value) {
  return same_bits<float>(choose(Value(master).bits == value.bits, same_bits<std::uint32_t>(master),
                                 same_bits<std::uint32_t>(static_cast<float>(value))));
}

/// What gradsync's own GPU device has beside the calls of `Device`.
class MasterWeightKernels {
 public:
  /// Each fp32 `to` becomes `current_weight(to, from)`.
  virtual void refresh_masters(std::span<const Transfer> pairs, Stream stream) = 0;

 protected:
  ~MasterWeightKernels() = default;
};

}  // namespace gradsync::detail
