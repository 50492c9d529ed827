#include "sim/memory.hpp"

#include <iterator>
#include <tuple>

#include "sim/world.hpp"

namespace sim {

void* Memory::allocate(std::size_t bytes, int device) {
  const std::uintptr_t begin = next_;
  next_ += ((bytes / 256) + 2) * 256;  // never reused, and with a gap that shows overruns
  blocks_[begin] = {
      begin, bytes, device, std::vector(sizes_only() ? 0 : bytes, std::byte{0xff}), {}};
  return reinterpret_cast<void*>(begin);  // NOLINT(performance-no-int-to-ptr)
}

void Memory::free(const void* address) {
  const auto found = blocks_.find(reinterpret_cast<std::uintptr_t>(address));
  if (found == blocks_.end()) return fault("memory is freed twice, or was never allocated");
  const Access whole{found->first, found->first + found->second.size, true};
  if (actor_ != nullptr) judge({&whole, 1});
  recent_ = {};
  blocks_.erase(found);
}

bool Memory::holds(const void* address) const {
  const auto value = reinterpret_cast<std::uintptr_t>(address);
  return value >= first_address && value < next_;
}

Memory::Block* Memory::find(std::uintptr_t address) {
  const auto has = [address](const Block* block) {
    return block != nullptr && address - block->begin < block->size;
  };
  if (has(recent_[0])) return recent_[0];
  if (has(recent_[1])) return recent_[1];
  const auto after = blocks_.upper_bound(address);
  if (after == blocks_.begin() || !has(&std::prev(after)->second)) return nullptr;
  recent_ = {&std::prev(after)->second, recent_[0]};
  return recent_[0];
}

void* Memory::touch(const void* address, std::size_t bytes, std::size_t alignment, bool write) {
  const auto begin = reinterpret_cast<std::uintptr_t>(address);
  Block* block = record(begin, bytes, alignment, write);
  if (block == nullptr) {
    nowhere_.assign(bytes, std::byte{0xff});
    return nowhere_.data();
  }
  if (block->bytes.empty()) return zeros_.emplace_back(bytes).data();
  return block->bytes.data() + (begin - block->begin);
}

void Memory::note(const void* address, std::size_t bytes, bool write) {
  if (bytes > 0) record(reinterpret_cast<std::uintptr_t>(address), bytes, 1, write);
}

Memory::Block* Memory::record(std::uintptr_t begin, std::size_t bytes, std::size_t alignment,
                              bool write) {
  Block* block = find(begin);
  const char* wrong = nullptr;
  if (block == nullptr || begin + bytes > block->begin + block->size) {
    wrong = " touches memory that is freed, out of bounds or the host's";
  } else if (block->device != actor_->device) {
    wrong = " touches another device's memory";
  } else if (begin % alignment != 0) {
    wrong = " makes a misaligned access";
  }
  if (wrong != nullptr) {
    fault(actor_->name + std::string(wrong));
    return nullptr;
  }
  // Neighbouring threads extend the same few ranges.
  const auto last =
      touched_.rbegin() + static_cast<std::ptrdiff_t>(std::min<std::size_t>(touched_.size(), 12));
  const auto open = std::find_if(touched_.rbegin(), last, [&](const Access& access) {
    return access.write == write && access.begin <= begin && begin <= access.end;
  });
  if (open != last) {
    open->end = std::max(open->end, begin + bytes);
  } else {
    touched_.push_back({begin, begin + bytes, write});
  }
  return block;
}

void Memory::end() {
  std::sort(touched_.begin(), touched_.end(), [](const Access& a, const Access& b) {
    return std::tie(a.write, a.begin) < std::tie(b.write, b.begin);
  });
  std::size_t kept = 0;
  for (const Access& access : touched_) {
    Access& last = touched_[kept == 0 ? 0 : kept - 1];
    if (kept > 0 && access.write == last.write && access.begin <= last.end) {
      last.end = std::max(last.end, access.end);
    } else {
      touched_[kept++] = access;
    }
  }
  for (std::size_t first = 0, i = 0; i < kept; ++i) {
    const Access& access = touched_[i];
    Counts& counts = world().counts[static_cast<std::size_t>(actor_->device)];
    (access.write ? counts.bytes_written : counts.bytes_read) += access.end - access.begin;
    if (i + 1 == kept || touched_[i + 1].write != access.write ||
        find(touched_[i + 1].begin) != find(access.begin)) {
      judge({&touched_[first], i + 1 - first});
      first = i + 1;
    }
  }
  zeros_.clear();
  touched_.clear();
  actor_ = nullptr;
}

// Work runs in an order that respects the waits, so of two unordered accesses the later one finds
// the earlier one here, whichever that is.
void Memory::judge(std::span<const Access> accesses) {
  Block* block = find(accesses.front().begin);
  if (block == nullptr) return;
  std::erase_if(block->history, [&](const Access& earlier) {
    const auto next =
        std::partition_point(accesses.begin(), accesses.end(),
                             [&](const Access& one) { return one.end <= earlier.begin; });
    if (next == accesses.end() || earlier.end <= next->begin) return false;
    const Access& access = *next;
    const bool ordered = earlier.tick <= actor_->clock.at(earlier.stream);
    if (!ordered && (earlier.write || access.write)) {
      const auto describe = [](const char* name, std::size_t stream, bool write) {
        return name + std::string(write ? " writes" : " reads") + " on stream " +
               std::to_string(stream);
      };
      fault("race: " + describe(earlier.name, earlier.stream, earlier.write) + ", and " +
            describe(actor_->name, actor_->stream, access.write));
    }
    const bool covered = access.begin <= earlier.begin && earlier.end <= access.end;
    return covered && (access.write || (ordered && !earlier.write));
  });
  for (const Access& access : accesses) {
    block->history.push_back({access.begin, access.end, access.write, actor_->name, actor_->stream,
                              actor_->clock.at(actor_->stream)});
  }
}

}  // namespace sim
