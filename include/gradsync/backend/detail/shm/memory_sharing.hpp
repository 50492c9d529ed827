#pragma once

// The collective steps by which the ranks of each host come to map each other's memory.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <system_error>
#include <vector>

#include "gradsync/backend/detail/shm/host_group.hpp"
#include "gradsync/backend/detail/shm/memory_file.hpp"

namespace gradsync::detail {

/// Every rank's `mine`, one after the other.
template <class Backend>
std::vector<std::uint64_t> gather_rows(Backend& backend, const std::vector<std::uint64_t>& mine,
                                       Watch& watch) {
  std::vector<std::uint64_t> all(mine.size() * static_cast<std::size_t>(backend.size()));
  std::copy(mine.begin(), mine.end(), &all[mine.size() * static_cast<std::size_t>(backend.rank())]);
  backend.combine_bits(all, watch);
  return all;
}

/// Either the mappings, or, on every rank alike, why some rank has none.
struct Sharing {
  Mappings mappings;
  std::string refusal;
};

/// Runs `attempt` on every rank. Returns where and why it failed, or nothing.
template <class Backend, class Attempt>
std::string attempt_everywhere(Backend& backend, const char* what, Watch& watch, Attempt attempt) {
  std::uint64_t code = 0;
  try {
    attempt();
  } catch (const std::system_error& error) {
    code = static_cast<std::uint64_t>(error.code().value());
  }
  std::vector<int> failed;
  const std::vector<std::uint64_t> codes = gather_rows(backend, {code}, watch);
  for (std::size_t r = 0; r < codes.size(); ++r) {
    if (codes[r] != 0) failed.push_back(static_cast<int>(r));
  }
  if (failed.empty()) return {};
  const auto first = static_cast<int>(codes[static_cast<std::size_t>(failed[0])]);
  return cat(rank_list(failed), " could not ", what, " (", std::generic_category().message(first),
             ")");
}

/// Each rank makes `bytes` of zeros, which may be none, and maps those of all its neighbours.
/// `after_fork` is for the rank's own.
template <class Backend>
Sharing share_memory(Backend& backend, std::span<const int> neighbours, std::size_t bytes,
                     AfterFork after_fork, Watch& watch) {
  Sharing result;
  std::optional<MemoryFile> file;
  result.refusal = attempt_everywhere(backend, "create shared memory", watch, [&] {
    if (bytes > 0) file.emplace(bytes, neighbours.size());
  });
  if (!result.refusal.empty()) return result;

  const MemoryFile::Address mine = file ? file->address() : MemoryFile::Address{};
  const std::vector<std::uint64_t> addresses =
      gather_rows(backend, {mine.process, mine.descriptor, mine.token, mine.bytes}, watch);
  // The file stays open until every neighbour has said how this went.
  result.refusal = attempt_everywhere(backend, "map the memory of a rank on its host", watch, [&] {
    for (const int rank : neighbours) {
      const std::uint64_t* row = &addresses[4 * static_cast<std::size_t>(rank)];
      if (row[3] == 0) {
        result.mappings.emplace_back();
      } else if (rank == backend.rank()) {
        result.mappings.push_back(file->map(after_fork));
      } else {
        result.mappings.push_back(MemoryFile({row[0], row[1], row[2], row[3]}).map());
      }
    }
  });
  if (!result.refusal.empty()) result.mappings.clear();
  return result;
}

}  // namespace gradsync::detail
