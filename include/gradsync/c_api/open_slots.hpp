#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "gradsync/c_api.h"
#include "gradsync/reducer.hpp"

namespace gradsync::detail::c {

/// Keeps the `Slot`s that a C caller has open: one at most for each parameter, so that opening one
/// allocates nothing. A ticket tells a slot from the parameter's earlier ones, and from those of
/// other reducers.
class OpenSlots {
 public:
  explicit OpenSlots(ReducerBase& reducer) : reducer_(reducer) {
    entries_.reserve(reducer.parameters().size());
    for (const Parameter& one : reducer.parameters()) entries_.push_back({one.name});
  }

  gradsync_slot open(ParamId id, Stream stream) {
    Slot slot = reducer_.slot(id, stream);
    const View view = slot.view();
    const std::scoped_lock lock(mutex_);
    Entry& entry = entries_[id];
    entry.ticket = ++tickets_;
    entry.slot.emplace(std::move(slot));  // one that is still here belongs to an abandoned step
    return {sizeof(gradsync_slot),
            view.data,
            view.count,
            static_cast<int>(view.dtype),
            entry.slot->overwrite() ? 1 : 0,
            entry.slot->late() ? 1 : 0,
            id,
            entry.ticket};
  }

  /// Throws `UsageError` unless the slot is open.
  Slot take(const gradsync_slot& shown) {
    const std::scoped_lock lock(mutex_);
    if (shown.ticket == 0 || shown.id >= entries_.size()) {
      throw UsageError("this slot was not filled in by gradsync_slot_open.");
    }
    Entry& entry = entries_[shown.id];
    if (!entry.slot || entry.ticket != shown.ticket) {
      throw UsageError(cat(quote(entry.name),
                           " has a slot that was committed, dropped or abandoned before, or that "
                           "is from another reducer."),
                       {.parameters = {entry.name}});
    }
    Slot slot = std::move(*entry.slot);
    entry.slot.reset();
    return slot;
  }

 private:
  struct Entry {
    std::string name;  ///< A copy, since the reducer of a job that has stopped has no parameters.
    std::optional<Slot> slot{};
    std::uint64_t ticket = 0;
  };

  ReducerBase& reducer_;
  std::mutex mutex_;
  std::vector<Entry> entries_;
  static inline std::atomic<std::uint64_t> tickets_ = 0;
};

}  // namespace gradsync::detail::c
