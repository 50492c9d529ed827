#pragma once

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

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
    if (local_rank >= senders) return;
    for (const auto& host : ranks_of)
      cross_host_ranks.push_back(host.second[static_cast<std::size_t>(local_rank)]);
    std::sort(cross_host_ranks.begin(), cross_host_ranks.end());
  }
};

}  // namespace gradsync::detail
