#pragma once

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "gradsync/core/host_level.hpp"

namespace gradsync::detail {

inline std::string host_name() {
  std::array<char, 256> text{};
  return gethostname(text.data(), text.size() - 1) == 0 ? text.data() : "";
}

/// Which ranks share a host, as one rank sees it.
struct HostMap {
  std::vector<int> neighbours;  ///< The ranks of this host, ascending, this one included.
  int local_rank = 0;           ///< This rank's position among them.
  std::size_t hosts = 1;
  /// How many ranks of each host sum across hosts: as many as the smallest host has.
  int senders = 1;
  /// The ranks with this local rank, one from each host, ascending. Empty unless this is a sender.
  std::vector<int> cross_host_ranks;
  /// By rank. A place's `host` counts hosts in the order of its sender's `cross_host_ranks`.
  std::vector<RankPlace> places;

  HostMap() = default;

  /// `keys[r]` names the host of rank `r`.
  HostMap(std::span<const std::uint64_t> keys, int rank) {
    std::map<std::uint64_t, std::vector<int>> ranks_of;
    for (std::size_t r = 0; r < keys.size(); ++r) ranks_of[keys[r]].push_back(static_cast<int>(r));
    neighbours = ranks_of[keys[static_cast<std::size_t>(rank)]];
    local_rank = static_cast<int>(std::find(neighbours.begin(), neighbours.end(), rank) -
                                  neighbours.begin());
    hosts = ranks_of.size();
    senders = static_cast<int>(keys.size());
    for (const auto& host : ranks_of)
      senders = std::min(senders, static_cast<int>(host.second.size()));
    places.resize(keys.size());
    const auto stride = static_cast<std::size_t>(senders);
    for (std::size_t sender = 0; sender < stride; ++sender) {
      std::vector<int> group;
      group.reserve(hosts);
      for (const auto& host : ranks_of) group.push_back(host.second[sender]);
      std::sort(group.begin(), group.end());
      for (std::size_t position = 0; position < hosts; ++position) {
        const std::vector<int>& ranks = ranks_of[keys[static_cast<std::size_t>(group[position])]];
        for (std::size_t i = sender; i < ranks.size(); i += stride) {
          places[static_cast<std::size_t>(ranks[i])] = {position, static_cast<int>(sender)};
        }
      }
      if (std::cmp_equal(sender, local_rank)) cross_host_ranks = std::move(group);
    }
  }
};

}  // namespace gradsync::detail
