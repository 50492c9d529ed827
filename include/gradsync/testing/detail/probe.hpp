#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

#include "gradsync/backend/any.hpp"
#include "gradsync/detail/util/hash.hpp"
#include "gradsync/device/host/device.hpp"

namespace gradsync::detail {

using Numbers = std::vector<double>;

/// Writes floating-point device memory from the host.
inline void put(Device& device, Stream stream, View to, const Numbers& numbers) {
  std::vector<std::uint64_t> bytes((to.bytes() / 8) + 1);
  host_device().transfer({{bytes.data(), to.count, to.dtype}, numbers}, {});
  device.write(to, bytes.data(), stream);
}

/// Reads floating-point device memory. Distinct values stay distinct.
inline Numbers get(Device& device, Stream stream, ConstView from) {
  std::vector<std::uint64_t> bytes((from.bytes() / 8) + 1);
  device.read(bytes.data(), from, stream);
  Numbers numbers(from.count);
  host_device().transfer({numbers, {bytes.data(), from.count, from.dtype}}, {});
  return numbers;
}

inline Hash& add_numbers(Hash& hash, const Numbers& numbers) noexcept {
  return hash.add({reinterpret_cast<const char*>(numbers.data()), numbers.size() * sizeof(double)});
}

/// Collective.
inline bool same_on_all_ranks(backend::Any& backend, Watch& watch, std::uint64_t value) {
  std::array<std::uint64_t, 2> both{value, ~value};
  watch.restart();
  backend.combine_bits(both, watch);
  return (both[0] & both[1]) == 0;
}

}  // namespace gradsync::detail
