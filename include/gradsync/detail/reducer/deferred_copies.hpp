#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "gradsync/detail/comm/stream_order.hpp"
#include "gradsync/detail/reducer/storage.hpp"

namespace gradsync::detail {

/// Null data means zeros. So does a scale of zero, since zero times a NaN would reach other ranks.
inline Transfer scaled_copy(View to, ConstView from, double scale) noexcept {
  return scale == 0 || from.data == nullptr ? zeroing(to) : Transfer{to, from, scale};
}

/// When the owner of a gradient may be dropped.
enum class Release : std::uint8_t {
  after_run,  ///< Once the kernel that reads it has run.
  /// Once that kernel is queued on the gradient's own stream, which a caching allocator allows.
  /// Then a host that is far ahead of the GPU keeps no second copy of the gradients alive.
  in_stream_order,
};

/// On a GPU: gradients that `add` was given with an owner, and has not copied yet. Most are read by
/// their bucket's first kernel, which casts and scales them too. The rest are flushed into the
/// gradient memory, many to a launch.
class DeferredCopies {
 public:
  DeferredCopies(const Model& model, const Storage& gradients, Device& device, StreamOrder& streams)
      : gradients_(gradients), device_(device), streams_(streams) {
    if (model.memory() != Memory::host) entries_.resize(model.size());
    listed_.reserve(entries_.size());
    transfers_.reserve(entries_.size());
    owners_.reserve(entries_.size());
  }

  [[nodiscard]] bool possible() const noexcept { return !entries_.empty(); }
  [[nodiscard]] bool has(ParamId id) const noexcept { return possible() && entries_[id].owner; }
  [[nodiscard]] ConstView source(ParamId id) const noexcept { return entries_[id].source; }
  /// Whether the parameter has one that only `copy_on_own_stream` may read.
  [[nodiscard]] bool stays_on_its_stream(ParamId id) const noexcept {
    return has(id) && entries_[id].release == Release::in_stream_order;
  }

  /// The parameter must have none yet.
  void defer(ParamId id, ConstView source, bool add, Stream stream, Owner owner, Release release) {
    if (stream != stream_) flush();
    stream_ = stream;
    Entry& entry = entries_[id];
    if (!entry.listed) listed_.push_back(id);
    entry = {source, std::move(owner), stream, 0, release, add, true};
    bytes_ += source.bytes();
  }

  /// Flushes above 64 MiB, or above the bytes of the bucket that is filling, so that the sources
  /// can be freed. What is flushed needs a second pass, for the scale.
  void limit_bytes(std::size_t filling_bytes) {
    if (bytes_ > std::size_t{64} << 20U && bytes_ >= filling_bytes) flush();
  }

  /// Copies, on their own stream, all that no launched bucket is going to read.
  void flush() {
    transfers_.clear();
    for (const ParamId id : listed_) {
      const Entry& entry = entries_[id];
      if (is_unclaimed(entry))
        transfers_.push_back({gradients_.view(id), entry.source, 1, entry.add});
    }
    submit(stream_);
    for (const ParamId id : listed_) {
      entries_[id].listed = false;
      if (is_unclaimed(entries_[id])) release_source(entries_[id]);
    }
    listed_.clear();
    bytes_ = 0;
    hold(stream_);
  }

  /// Reserves the sources of a bucket that is being launched, so that no flush copies them.
  void claim(const Bucket& bucket) {
    for (const Piece& piece : bucket) {
      if (has(piece.id) && entries_[piece.id].add) flush();  // a bucket reads one source, not two
    }
    for (const Piece& piece : bucket) {
      if (!has(piece.id) || entries_[piece.id].unread > 0) continue;
      entries_[piece.id].unread = entries_[piece.id].source.count;
      bytes_ -= entries_[piece.id].source.bytes();
    }
  }

  /// Writes `scale` times the pieces that stay on their stream into the gradient memory, and lets
  /// the communication stream read that.
  void copy_on_own_stream(const Bucket& bucket, double scale) {
    transfers_.clear();
    Stream stream;
    for (const Piece& piece : bucket) {
      if (!stays_on_its_stream(piece.id)) continue;
      const Entry& entry = entries_[piece.id];
      if (entry.stream != stream) submit(stream);
      stream = entry.stream;
      transfers_.push_back(scaled_copy(gradients_.view(piece),
                                       entry.source.slice(piece.offset, piece.count), scale));
    }
    if (transfers_.empty()) return;
    submit(stream);
    streams_.catch_up();
  }

  /// Releases those that a bucket, queued on `stream`, was the last to read.
  void consumed(const Bucket& bucket, Stream stream) {
    for (const Piece& piece : bucket) {
      if (!has(piece.id)) continue;
      Entry& entry = entries_[piece.id];
      entry.unread -= piece.count;
      if (entry.unread == 0) release_source(entry);
    }
    hold(stream);
  }

  /// Releases all that are left, unread. `stream` must have waited for their producers.
  void discard(Stream stream) {
    for (Entry& entry : entries_) {
      if (entry.owner) release_source(entry);
      entry = {};
    }
    listed_.clear();
    bytes_ = 0;
    hold(stream);
  }

 private:
  struct Entry {
    ConstView source;
    Owner owner;
    Stream stream;
    std::size_t unread = 0;  ///< Once claimed: the elements that no bucket has read yet.
    Release release = Release::after_run;
    bool add = false;
    bool listed = false;
  };

  static bool is_unclaimed(const Entry& entry) noexcept { return entry.owner && entry.unread == 0; }

  void submit(Stream stream) {
    if (transfers_.empty()) return;
    device_.transfer(transfers_, stream);
    streams_.use(stream);
    transfers_.clear();
  }

  /// `hold` must follow.
  void release_source(Entry& entry) {
    if (entry.release == Release::after_run) owners_.push_back(std::move(entry.owner));
    entry.owner.reset();
  }

  void hold(Stream stream) {
    if (!owners_.empty()) device_.hold(owners_, stream);
    owners_.clear();
  }

  const Storage& gradients_;
  Device& device_;
  StreamOrder& streams_;
  std::vector<Entry> entries_;
  std::vector<ParamId> listed_;
  std::vector<Transfer> transfers_;
  std::vector<Owner> owners_;
  Stream stream_;
  std::size_t bytes_ = 0;  ///< Of the sources that a flush would release.
};

}  // namespace gradsync::detail
