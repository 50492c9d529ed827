#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "gradsync/channel.hpp"
#include "gradsync/elastic/detail/transition.hpp"

namespace gradsync::detail::elastic {

/// Sends state from a generation's source. Every member makes the same calls, but only a
/// newcomer's memory is written to, so a source that dies halfway harms no survivor.
class StateTransfer {
 public:
  StateTransfer(Channel& channel, const Setup& setup) : channel_(channel), setup_(setup) {
    channel_.label({"the transfer of the job's state"});
  }

  /// The source's bytes, on every member.
  std::vector<std::byte> share(std::vector<std::byte> bytes) {
    std::uint64_t size = bytes.size();
    channel_.broadcast({&size, sizeof(size), DType::u8}, setup_.source);
    bytes.resize(size);
    for_each_chunk({bytes.data(), size, DType::u8},
                   [&](View chunk) { channel_.broadcast(chunk, setup_.source); });
    return bytes;
  }

  /// Copies the source's values to the newcomers. The other members' `values` need only a size.
  /// `device` reads and writes memory that is not the host's, on `stream`.
  void copy(View values, Device* device = nullptr, Stream stream = {}) {
    const bool takes_part = setup_.is_source || setup_.is_newcomer;
    const bool direct = takes_part && values.memory == Memory::host;
    if (!direct) scratch_.resize(std::max(scratch_.size(), std::min(values.bytes(), chunk_bytes)));
    for (std::size_t done = 0; done < values.bytes(); done += chunk_bytes) {
      const std::size_t count = std::min(chunk_bytes, values.bytes() - done);
      const View own = takes_part ? values.reinterpret(DType::u8).slice(done, count) : View();
      if (!direct && setup_.is_source) device->read(scratch_.data(), own, stream);
      channel_.broadcast(direct ? own : View(scratch_.data(), count, DType::u8), setup_.source);
      if (!direct && setup_.is_newcomer) device->write(own, scratch_.data(), stream);
    }
  }

 private:
  /// Each has a deadline of its own.
  static constexpr std::size_t chunk_bytes = std::size_t{16} << 20U;

  template <class Visit>
  static void for_each_chunk(View bytes, Visit visit) {
    for (std::size_t done = 0; done < bytes.count; done += chunk_bytes)
      visit(bytes.slice(done, std::min(chunk_bytes, bytes.count - done)));
  }

  Channel& channel_;
  Setup setup_;
  std::vector<std::byte> scratch_;
};

}  // namespace gradsync::detail::elastic
