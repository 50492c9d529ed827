#pragma once

// Collectives on the parameters' values. All run on the communication stream.

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include <string>
#include <vector>

#include "gradsync/detail/reducer/schedule.hpp"
#include "gradsync/detail/comm/staging.hpp"

namespace gradsync::detail {

/// The first parameter whose values the reducer was not shown, or `model.size()`.
inline ParamId first_without_values(const Model& model) noexcept {
  ParamId id = 0;
  while (id < model.size() && (model[id].data != nullptr || model.count(id) == 0)) ++id;
  return id;
}

inline void require_values(const Model& model, const char* purpose) {
  const ParamId id = first_without_values(model);
  if (id < model.size()) {
    refuse<UsageError>(model[id], "was given with no data pointer, which ", purpose, " needs.");
  }
}

inline void broadcast_values(const Model& model, Channel& channel, View scratch, int root) {
  Staging staging(channel);
  const auto broadcast = [&](View view) { channel.broadcast(view, root); };
  for (const Parameter& parameter : model.parameters()) {
    Transfer tensor{parameter.values(), parameter.values()};
    if (channel.rank() == root) {
      tensor.to.data = nullptr;
    } else {
      tensor.from.data = nullptr;
    }
    staging.pass(scratch, tensor, broadcast);
  }
  staging.flush(broadcast);
}

/// `transfers` is working space.
inline void all_gather_values(const Model& model, Channel& channel, const Schedule& schedule,
                              std::vector<Transfer>& transfers) {
  for (std::size_t b = 0; b < schedule.plan().size(); ++b) {
    const FlatLayout& layout = schedule[b].layout;
    const DType dtype = model.dtype(schedule.plan()[b].front().id);
    const View flat = schedule.scratch().reinterpret(dtype).slice(0, layout.count());
    const auto copy = [&](bool inward) {
      transfers.clear();
      for (const auto& [piece, position, owner] : layout.segments) {
        if ((owner == channel.rank()) != inward) continue;
        const View values = model[piece.id].values().slice(piece.offset, piece.count);
        const View part = flat.slice(position, piece.count);
        transfers.push_back(inward ? Transfer{part, values} : Transfer{values, part});
      }
      if (!transfers.empty()) channel.device().transfer(transfers, channel.stream());
    };
    copy(true);
    channel.all_gather(flat, layout.bounds);
    copy(false);
  }
}

inline std::uint64_t checksum(Channel& channel, ConstView values, std::string& buffer) {
  constexpr std::size_t part_bytes = std::size_t{1} << 20U;
  const ConstView bytes = values.reinterpret(DType::u8);
  Hash hash;
  for (std::size_t first = 0; first < bytes.count; first += part_bytes) {
    buffer.resize(std::min(part_bytes, bytes.count - first));
    channel.device().read(buffer.data(), bytes.slice(first, buffer.size()), channel.stream());
    hash.add(buffer);
  }
  return hash.value();
}

/// Throws `DriftError` on every rank unless all have the same values.
inline void check_values(const Model& model, Channel& channel, std::uint64_t step) {
  channel.drain();
  std::string buffer;
  std::vector<std::uint64_t> sums;  // each with its complement
  for (const Parameter& parameter : model.parameters()) {
    sums.push_back(checksum(channel, parameter.values(), buffer));
    sums.push_back(~sums.back());
  }
  std::vector<std::uint64_t> combined = sums;
  channel.combine_bits(combined);

  for (ParamId id = 0; id < model.size(); ++id) {
    if ((combined[2 * id] & combined[(2 * id) + 1]) == 0) continue;
    // The odd ones out differ from the largest group, or in a tie, from the lowest rank's.
    const std::vector<std::uint64_t> all = gather(channel, sums[2 * id]);
    std::uint64_t usual = 0;
    std::ptrdiff_t most = 0;
    for (const std::uint64_t sum : all) {
      const std::ptrdiff_t votes =
          sum == usual && most > 0 ? 0 : std::count(all.begin(), all.end(), sum);
      if (votes > most) usual = sum;
      most = std::max(most, votes);
    }
    const std::vector<int> odd = ranks_where(all, [&](std::uint64_t sum) { return sum != usual; });
    throw DriftError(cat("step ", step, ": ", quote(model[id].name), " has other values on ",
                         rank_list(odd), " (of ", channel.size(),
                         ") than on the rest. Check that all ranks start from the same values and "
                         "run the same optimizer steps; broadcast_parameters makes them equal."),
                     {step, odd, {model[id].name}});
  }
}

}  // namespace gradsync::detail
