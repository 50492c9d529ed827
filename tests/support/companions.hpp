#pragma once

// What the property tests of the sparse reducer and of the buffer rules share. Both run on any
// backend and device, and any rank can work out what the others do.

#include <doctest/doctest.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include <gradsync/detail/comm/agreement.hpp>

#include "support/schedule.hpp"

namespace support {

/// Collective: this rank's end of a new channel.
using Connect = std::function<backend::Any()>;

/// Keeps tensors on a device until the test ends, and hashes all that is read back.
class Workbench {
 public:
  explicit Workbench(const Connect& connect) : channel_(connect(), {}) {}

  [[nodiscard]] int rank() const { return channel_.rank(); }
  [[nodiscard]] int size() const { return channel_.size(); }

  /// Memory that is not 16-byte aligned.
  View allocate(std::size_t count, DType dtype) {
    memory_.push_back(channel_.device().allocate((count + 1) * size_of(dtype)));
    return View(memory_.back().get(), 0, dtype, channel_.device().memory()).slice(1, count);
  }

  /// Leaves a kernel that writes `numbers` to `to` queued on `stream`.
  void produce(View to, const Numbers& numbers, Stream stream) {
    const View staged = allocate(to.count, to.dtype);
    channel_.device().write(staged, numbers.bytes.data(), channel_.stream());
    channel_.device().transfer({to, staged}, stream);
  }

  Numbers read(ConstView view, Stream stream) {
    Numbers numbers(view.count, view.dtype);
    channel_.device().read(numbers.bytes.data(), view, stream);
    return numbers;
  }

  /// Collective.
  bool same_on_all_ranks(const Numbers& numbers) {
    const std::string_view bytes(reinterpret_cast<const char*>(numbers.bytes.data()),
                                 numbers.bytes.size());
    const std::uint64_t mine = detail::Hash().add(bytes).value();
    return detail::gather(channel_, mine) ==
           std::vector<std::uint64_t>(static_cast<std::size_t>(size()), mine);
  }

 private:
  backend::Channel channel_;
  std::vector<Buffer> memory_;
};

/// The largest relative error of one rounding.
inline double half_ulp(DType dtype) {
  if (dtype == DType::f64) return 0x1p-53;
  if (dtype == DType::f32) return 0x1p-24;
  return dtype == DType::f16 ? 0x1p-11 : 0x1p-8;
}

/// The message of the `ErrorType` that `call` must throw.
template <class ErrorType>
std::string message_of(const std::function<void()>& call) {
  try {
    call();
  } catch (const ErrorType& error) {
    return error.what();
  }
  return "nothing was thrown";
}

}  // namespace support

#define CHECK_MENTIONS(text, words)                                         \
  do {                                                                      \
    const std::string& whole_text = (text);                                 \
    CHECK_MESSAGE(whole_text.find(words) != std::string::npos, whole_text); \
  } while (false)
