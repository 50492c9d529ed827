#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "gradsync/core/plan.hpp"
#include "gradsync/detail/plan/model.hpp"
#include "gradsync/detail/util/hash.hpp"

namespace gradsync::detail {

/// A list of facts that all ranks must share. Only their hashes travel until one differs.
struct Manifest {
  struct Entry {
    std::string text;
    std::string parameter{};  ///< The name of the one that it is about, if any.
  };

  std::vector<std::uint64_t> hashes;
  std::function<Entry(std::size_t)> describe;  ///< Borrows what the manifest was made from.

  [[nodiscard]] std::uint64_t hash() const noexcept {
    Hash all;
    for (const std::uint64_t one : hashes) all.add(one);
    return all.add(hashes.size()).value();
  }
};

/// Facts that are already words.
inline Manifest manifest_of(std::vector<std::string> facts) {
  Manifest manifest;
  for (const std::string& fact : facts) manifest.hashes.push_back(Hash().add(fact).value());
  manifest.describe = [all = std::move(facts)](std::size_t i) { return Manifest::Entry{all[i]}; };
  return manifest;
}

inline Manifest manifest_of(const Model& model) {
  Manifest manifest;
  for (ParamId id = 0; id < model.size(); ++id) {
    const Parameter& parameter = model[id];
    Hash hash;
    hash.add(parameter.name).add(parameter.shape.size());
    for (const std::int64_t extent : parameter.shape) hash.add(static_cast<std::uint64_t>(extent));
    hash.add(name_of(parameter.dtype)).add(name_of(model.accumulation()[id]));
    hash.add((parameter.frozen ? 1U : 0U) | (parameter.gradient != nullptr ? 2U : 0U));
    if (parameter.block_offset) hash.add(*parameter.block_offset + 1);
    if (model.sharded()) {
      for (const Shard& shard : model.shards(id)) {
        hash.add(static_cast<std::uint64_t>(shard.rank)).add(shard.count);
      }
    }
    manifest.hashes.push_back(hash.value());
  }
  manifest.describe = [&model](std::size_t id) {
    const Parameter& parameter = model[id];
    std::string text = cat("parameter ", id, " ", quote(parameter.name), " ",
                           shape_text(parameter.shape), " ", name_of(parameter.dtype));
    if (model.accumulation()[id] != parameter.dtype) {
      text += cat(", summed in ", name_of(model.accumulation()[id]));
    }
    if (parameter.frozen) text += ", frozen";
    if (parameter.gradient != nullptr) text += ", with the caller's gradient memory";
    if (parameter.block_offset) text += cat(", at block offset ", *parameter.block_offset);
    if (model.sharded()) {
      const auto shards = model.shards(id);
      text += cat(", sharded as ", list(shards.size(), 16, [&](std::size_t i) {
                    return cat(shards[i].count, " on rank ", shards[i].rank);
                  }));
    }
    return Manifest::Entry{text, parameter.name};
  };
  return manifest;
}

/// One entry for each piece.
inline Manifest manifest_of(const Plan& plan, const Model& model) {
  Manifest manifest;
  for (std::size_t b = 0; b < plan.size(); ++b) {
    for (const Piece& piece : plan[b]) {
      manifest.hashes.push_back(Hash().add(b).add(piece.id).add(piece.count).value());
    }
  }
  manifest.describe = [&plan, &model](std::size_t i) {
    std::size_t b = 0;
    for (; i >= plan[b].size(); ++b) i -= plan[b].size();
    const Piece& piece = plan[b][i];
    const std::string& name = model[piece.id].name;
    return Manifest::Entry{
        cat(piece.count, " elements of ", quote(name), " in bucket ", b, " of the plan"), name};
  };
  return manifest;
}

}  // namespace gradsync::detail
