#pragma once

#include <cstddef>
#include <utility>
#include <vector>

#include "gradsync/detail/storage.hpp"
#include "gradsync/detail/stream_order.hpp"

namespace gradsync::detail {

/// Owned hand-overs on a GPU that have not been copied yet. Most are read by their bucket's first
/// kernel, which casts and scales them too. The rest are flushed, many to a launch.
class HandOvers {
 public:
  HandOvers(const Model& model, const Storage& gradients, Device& device, StreamOrder& streams)
      : gradients_(gradients), device_(device), streams_(streams) {
    if (model.memory() != Memory::host) entries_.resize(model.size());
    listed_.reserve(entries_.size());
    transfers_.reserve(entries_.size());
    owners_.reserve(entries_.size());
  }

  [[nodiscard]] bool possible() const noexcept { return !entries_.empty(); }
  [[nodiscard]] bool has(ParamId id) const noexcept { return possible() && entries_[id].owner; }
  [[nodiscard]] ConstView source(ParamId id) const noexcept { return entries_[id].source; }
  /// The bytes that a flush would let go of.
  [[nodiscard]] std::size_t bytes() const noexcept { return bytes_; }

  /// The parameter must have none yet.
  void defer(ParamId id, ConstView source, bool add, Stream stream, Owner owner) {
    if (stream != stream_) flush();
    stream_ = stream;
    Entry& entry = entries_[id];
    if (!entry.listed) listed_.push_back(id);
    entry = {source, std::move(owner), 0, add, true};
    bytes_ += source.bytes();
  }

  /// Copies, on their own stream, all that no launched bucket is going to read.
  void flush() {
    transfers_.clear();
    for (const ParamId id : listed_) {
      Entry& entry = entries_[id];
      entry.listed = false;
      if (!entry.owner || entry.unread > 0) continue;
      transfers_.push_back({gradients_.view(id), entry.source, 1, entry.add});
      owners_.push_back(std::move(entry.owner));
    }
    listed_.clear();
    bytes_ = 0;
    if (transfers_.empty()) return;
    device_.transfer(transfers_, stream_);
    streams_.use(stream_);
    release(stream_);
  }

  /// Leaves the hand-overs of a bucket that is being launched for it to read.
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

  /// Lets go of those that a bucket, queued on `stream`, was the last to read.
  void consumed(const Bucket& bucket, Stream stream) {
    for (const Piece& piece : bucket) {
      if (!has(piece.id)) continue;
      Entry& entry = entries_[piece.id];
      entry.unread -= piece.count;
      if (entry.unread == 0) owners_.push_back(std::move(entry.owner));
    }
    release(stream);
  }

  /// Lets go of all that are left, unread. `stream` must have waited for their producers.
  void discard(Stream stream) {
    for (Entry& entry : entries_) {
      if (entry.owner) owners_.push_back(std::move(entry.owner));
      entry = {};
    }
    listed_.clear();
    bytes_ = 0;
    release(stream);
  }

 private:
  struct Entry {
    ConstView source;
    Owner owner;
    std::size_t unread = 0;  ///< Once claimed: the elements that no bucket has read yet.
    bool add = false;
    bool listed = false;
  };

  void release(Stream stream) {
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
  std::size_t bytes_ = 0;
};

}  // namespace gradsync::detail
