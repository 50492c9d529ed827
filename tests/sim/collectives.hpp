#pragma once

// What a group of NCCL calls sends, and what it makes of the letters of all ranks.

#include <nccl.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "sim/mailbox.hpp"
#include "sim/sim.hpp"

namespace sim {

enum class Kind : std::uint8_t {
  all_reduce,
  reduce,
  reduce_scatter,
  all_gather,
  broadcast,
  send,
  receive
};

struct NcclCall {
  Kind kind;
  const void* from;
  void* to;
  std::size_t count;
  ncclDataType_t type;
  ncclRedOp_t op = ncclSum;
  int peer = 0;  ///< Or the root.
};

struct Group {
  int rank = 0;
  int size = 0;
  std::vector<NcclCall> calls;

  /// Adds what the group costs this rank.
  void count(Counts& counts) const;
  /// Checks in-place offsets, and that no call depends on another, since a group may be reordered.
  void check_addresses() const;
  /// `predecessor` names the collective that this device launched before, on any communicator.
  [[nodiscard]] Letter send(const std::string& predecessor) const;
  void receive(std::span<const std::shared_ptr<const Letter>> letters) const;
  void leave_rubbish() const;
};

}  // namespace sim
