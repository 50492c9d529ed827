#pragma once

// Device memory, and the check that every pair of conflicting accesses to it is ordered.

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "sim/kernel.hpp"

namespace sim {

/// A vector clock: how many operations of each stream are known to come earlier.
struct Clock {
  std::vector<std::uint64_t> ticks;

  [[nodiscard]] std::uint64_t at(std::size_t stream) const {
    return stream < ticks.size() ? ticks[stream] : 0;
  }
  std::uint64_t advance(std::size_t stream) {
    ticks.resize(std::max(ticks.size(), stream + 1));
    return ++ticks[stream];
  }
  void join(const Clock& other) {
    ticks.resize(std::max(ticks.size(), other.ticks.size()));
    for (std::size_t i = 0; i < other.ticks.size(); ++i)
      ticks[i] = std::max(ticks[i], other.ticks[i]);
  }
};

/// One operation, as memory sees it.
struct Actor {
  const char* name = "";
  int device = 0;
  std::size_t stream = 0;
  Clock clock;
};

class Memory {
 public:
  /// Fresh memory has every bit set, which is a NaN in each floating-point type.
  void* allocate(std::size_t bytes, int device);
  void free(const void* address);
  [[nodiscard]] bool holds(const void* address) const;
  [[nodiscard]] std::size_t blocks() const { return blocks_.size(); }

  /// The accesses of one operation lie between `begin` and `end`, which judges them.
  void begin(const Actor& actor) { actor_ = &actor; }
  void* touch(const void* address, std::size_t bytes, std::size_t alignment, bool write);
  void note(const void* address, std::size_t bytes, bool write);
  void end();

 private:
  struct Access {
    std::uintptr_t begin = 0;
    std::uintptr_t end = 0;
    bool write = false;
    const char* name = "";
    std::size_t stream = 0;
    std::uint64_t tick = 0;
  };
  struct Block {
    std::uintptr_t begin = 0;
    std::size_t size = 0;
    int device = 0;
    std::vector<std::byte> bytes;  ///< Empty if only sizes are simulated.
    std::vector<Access> history;
  };

  Block* find(std::uintptr_t address);
  /// Notes an access and returns its block, or null after a fault.
  Block* record(std::uintptr_t begin, std::size_t bytes, std::size_t alignment, bool write);
  /// The accesses are of one kind and in one block. They ascend and do not overlap.
  void judge(std::span<const Access> accesses);

  std::map<std::uintptr_t, Block> blocks_;
  std::uintptr_t next_ = first_address;
  static constexpr std::uintptr_t first_address = std::uintptr_t{0xdd} << 48U;

  const Actor* actor_ = nullptr;
  std::vector<Access> touched_;
  std::array<Block*, 2> recent_{};
  std::vector<std::byte> nowhere_;
  std::vector<std::vector<std::byte>> zeros_;  ///< What `touch` has lent to this operation.
};

}  // namespace sim
