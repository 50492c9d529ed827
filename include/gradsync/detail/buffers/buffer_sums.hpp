#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <span>
#include <vector>

#include "gradsync/core/module_buffer.hpp"
#include "gradsync/core/report.hpp"
#include "gradsync/detail/buffers/limbs.hpp"
#include "gradsync/detail/comm/agreement.hpp"
#include "gradsync/detail/util/bits.hpp"

namespace gradsync::detail {

/// The root of broadcasts after a step. If every rank has joined, rank 0.
inline int first_rank_with_data(const StepReport& step, int ranks) {
  int root = 0;
  while (std::binary_search(step.joined.begin(), step.joined.end(), root)) ++root;
  return root % ranks;
}

/// The rules `mean` and `sum_of_changes`, for all buffers in one fp64 all-reduce on the channel's
/// stream. In fp64 the mean of equal fp32 values is that value, so an idle buffer does not creep.
///
/// For a sum of changes the root gives its value and the others their changes. So the ranks end
/// with the same bits even if they began with different ones.
class BufferSums {
 public:
  /// Collective. It borrows `buffers`, whose storage may change between calls.
  BufferSums(Channel& channel, std::span<const ModuleBuffer> buffers) : channel_(channel) {
    std::size_t integers = 0;
    for (const ModuleBuffer& buffer : buffers) {
      if (!is_summed(buffer) || is_floating(buffer.values.dtype)) continue;
      integers_.push_back({&buffer, 2 * integers, packed_bytes_});
      integers += buffer.values.count;
      packed_bytes_ += round_up(buffer.values.bytes(), 8);
    }
    count_ = 2 * integers;
    std::size_t kept_bytes = packed_bytes_;
    for (const ModuleBuffer& buffer : buffers) {
      if (!is_summed(buffer) || !is_floating(buffer.values.dtype)) continue;
      floats_.push_back({&buffer, count_, kept_bytes});
      count_ += buffer.values.count;
      if (tracks_changes(buffer)) kept_bytes += round_up(buffer.values.bytes(), 16);
    }
    if (count_ == 0) return;
    sums_ = allocate_together(channel, count_ * sizeof(double));
    run_or_throw_on_all(channel, [&] {
      kept_ = channel.device().allocate(kept_bytes);
      limbs_.resize(integers);
      now_.resize(packed_bytes_);
      before_.resize(packed_bytes_);
    });
    if (packed_bytes_ > 0) device().transfer(zeroing(packed()), channel_.stream());
  }

  /// Changes count from the present values on.
  void remember() {
    transfer_each(floats_, tracks_changes,
                  [&](const Entry& entry) { return Transfer{kept(entry), entry.values()}; });
    read_integers(before_);
  }

  /// Collective.
  void reduce(int root) {
    if (count_ == 0) return;
    const bool is_root = channel_.rank() == root;
    send_integers(is_root);
    // A power of two rounds nothing, and keeps the sum for a mean of fp64 values in range.
    const auto room = static_cast<double>(std::bit_ceil(static_cast<unsigned>(channel_.size())));
    transfer_each(floats_, is_summed, [&](const Entry& entry) {
      return Transfer{sum(entry), entry.values(), tracks_changes(*entry.buffer) ? 1 : 1 / room};
    });
    if (!is_root) {
      transfer_each(floats_, tracks_changes, [&](const Entry& entry) {
        return Transfer{sum(entry), kept(entry), -1, true};
      });
    }
    const View all = sums();
    channel_.all_reduce({&all, 1}, 1);
    receive_integers();
    transfer_each(floats_, is_summed, [&](const Entry& entry) {
      const double scale = tracks_changes(*entry.buffer) ? 1 : room / channel_.size();
      return Transfer{entry.values(), sum(entry), scale};
    });
    transfer_each(floats_, tracks_changes,
                  [&](const Entry& entry) { return Transfer{kept(entry), entry.values()}; });
  }

 private:
  struct Entry {
    const ModuleBuffer* buffer;
    std::size_t position;  ///< In the sums, in elements.
    std::size_t offset;    ///< In the kept memory, in bytes.

    [[nodiscard]] View values() const noexcept { return buffer->values; }
  };

  static bool tracks_changes(const ModuleBuffer& buffer) noexcept {
    return buffer.rule == BufferRule::sum_of_changes;
  }
  static bool is_summed(const ModuleBuffer& buffer) noexcept {
    return buffer.values.count > 0 && (buffer.rule == BufferRule::mean || tracks_changes(buffer));
  }

  [[nodiscard]] Device& device() const noexcept { return channel_.device(); }
  [[nodiscard]] View sums() const noexcept {
    return {sums_.get(), count_, DType::f64, device().memory()};
  }
  [[nodiscard]] View sum(const Entry& entry) const noexcept {
    return sums().slice(entry.position, entry.values().count);
  }
  [[nodiscard]] View packed() const noexcept {
    return {kept_.get(), packed_bytes_, DType::u8, device().memory()};
  }
  [[nodiscard]] View kept(const Entry& entry) const noexcept {
    return {static_cast<std::byte*>(kept_.get()) + entry.offset, entry.values().count,
            entry.values().dtype, device().memory()};
  }

  template <class Make>
  void transfer_each(const std::vector<Entry>& entries, bool (*wanted)(const ModuleBuffer&),
                     Make make) {
    transfers_.clear();
    for (const Entry& entry : entries) {
      if (wanted(*entry.buffer)) transfers_.push_back(make(entry));
    }
    if (!transfers_.empty()) device().transfer(transfers_, channel_.stream());
  }

  /// Calls `visit(buffer, offset in bytes, limbs)` for each integer element.
  template <class Visit>
  void for_each_integer(Visit visit) {
    for (const auto& [buffer, position, offset] : integers_) {
      for (std::size_t i = 0; i < buffer->values.count; ++i) {
        visit(*buffer, offset + (i * size_of(buffer->values.dtype)), limbs_[(position / 2) + i]);
      }
    }
  }

  // Each copy to or from the host follows a drain, which unlike the copy has a deadline.
  void read_integers(std::vector<std::byte>& host) {
    if (integers_.empty()) return;
    transfer_each(integers_, is_summed,
                  [&](const Entry& entry) { return Transfer{kept(entry), entry.values()}; });
    channel_.drain();
    device().read(host.data(), packed(), channel_.stream());
  }

  void send_integers(bool is_root) {
    if (integers_.empty()) return;
    read_integers(now_);
    for_each_integer([&](const ModuleBuffer& buffer, std::size_t at, Limbs& limbs) {
      std::uint64_t bits = load_integer(&now_[at], buffer.values.dtype);
      if (tracks_changes(buffer) && !is_root)
        bits -= load_integer(&before_[at], buffer.values.dtype);
      limbs = Limbs::of(bits);
    });
    device().write(sums().slice(0, 2 * limbs_.size()), limbs_.data(), channel_.stream());
  }

  void receive_integers() {
    if (integers_.empty()) return;
    channel_.drain();
    device().read(limbs_.data(), sums().slice(0, 2 * limbs_.size()), channel_.stream());
    const auto ranks = static_cast<std::uint64_t>(channel_.size());
    for_each_integer([&](const ModuleBuffer& buffer, std::size_t at, const Limbs& limbs) {
      store_integer(&before_[at], buffer.values.dtype,
                    tracks_changes(buffer) ? limbs.sum(ranks) : limbs.mean(ranks));
    });
    device().write(packed(), before_.data(), channel_.stream());
    transfer_each(integers_, is_summed,
                  [&](const Entry& entry) { return Transfer{entry.values(), kept(entry)}; });
  }

  Channel& channel_;
  std::vector<Entry> integers_;
  std::vector<Entry> floats_;
  std::size_t count_ = 0;
  std::size_t packed_bytes_ = 0;
  Buffer sums_;  ///< The integers' limbs, then the floats.
  Buffer kept_;  ///< The integers, packed for the host, then the floats' last common values.
  std::vector<Limbs> limbs_;
  std::vector<std::byte> now_;
  std::vector<std::byte> before_;
  std::vector<Transfer> transfers_;
};

}  // namespace gradsync::detail
