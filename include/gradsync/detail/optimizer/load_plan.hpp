#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "gradsync/detail/optimizer/saved_shards.hpp"
#include "gradsync/detail/optimizer/shard_states.hpp"

namespace gradsync::detail {

/// What this rank takes from the parts of a save. Building it makes every check, and changes
/// nothing. It points into the parts.
class LoadPlan {
 public:
  /// Some elements of this rank's shard, and where they are stored.
  struct Range {
    std::size_t offset;  ///< In the parameter.
    std::size_t count;
    std::vector<SavedArray> arrays;
  };

  /// Throws `UsageError`.
  LoadPlan(std::span<const std::span<const std::byte>> parts, const Model& model,
           const ShardStates& states, std::span<const std::string> state_names)
      : model_(model),
        states_(states),
        names_(state_names),
        by_name_(sorted_indices(
            model.size(), [&](ParamId a, ParamId b) { return model[a].name < model[b].name; })),
        counts_(model.size() + 1),
        has_state_(model.size()),
        ranges_(model.size()) {
    if (parts.empty()) throw UsageError("the optimizer's load was given no parts.");
    for (std::size_t i = 0; i < parts.size(); ++i) {
      try {
        take(SavedShards::decode(parts[i]), i == 0);
      } catch (const UsageError& error) {
        throw UsageError(cat("part ", i, ": ", error.what()), {.parameters = error.parameters()});
      }
    }
    for (ParamId id = 0; id < model.size(); ++id) {
      if (has_state_[id]) choose_ranges(id);
    }
  }

  [[nodiscard]] std::uint64_t identity() const noexcept { return identity_; }
  /// As `StepCounts::write` takes them.
  [[nodiscard]] std::span<const double> counts() const noexcept { return counts_; }
  [[nodiscard]] bool has_state(ParamId id) const { return has_state_[id]; }
  /// They cover this rank's shard, and may reach beyond it.
  [[nodiscard]] std::span<const Range> ranges(ParamId id) const noexcept { return ranges_[id]; }

 private:
  void take(SavedShards saved, bool first) {
    if (!std::ranges::equal(saved.state_names, names_)) {
      throw UsageError(cat("the saved state has the arrays [", name_list(saved.state_names),
                           "], but this optimizer's rule has [", name_list(names_), "]."));
    }
    std::vector<bool> seen(model_.size());
    for (SavedShard& one : saved.parameters) {
      const ParamId id = matching(one);
      seen[id] = true;
      counts_[id] = static_cast<double>(one.steps);
      has_state_[id] = one.has_state;
      const Shard own = states_.shard(id);
      if (one.offset < own.offset + own.count && own.offset < one.offset + one.count) {
        ranges_[id].push_back({one.offset, one.count, std::move(one.arrays)});
      }
    }
    for (ParamId id = 0; id < model_.size(); ++id) {
      if (!seen[id]) refuse<UsageError>(model_[id], "is not in the saved state.");
    }
    if (!first && saved.identity != identity_) {
      throw UsageError("it is from another step or another run than part 0.");
    }
    identity_ = saved.identity;
    counts_.back() = same_bits<double>(saved.norms);
  }

  /// The parameter of that name, which must have that shape and type.
  [[nodiscard]] ParamId matching(const SavedShard& one) const {
    const auto found = std::partition_point(by_name_.begin(), by_name_.end(),
                                            [&](ParamId id) { return model_[id].name < one.name; });
    if (found == by_name_.end() || model_[*found].name != one.name) {
      refuse<UsageError>({one.name, {}}, "is in the saved state, but not in this model.");
    }
    const Parameter& parameter = model_[*found];
    if (parameter.shape != one.shape || name_of(parameter.dtype) != one.dtype) {
      refuse<UsageError>(parameter, "is ", shape_text(parameter.shape), " ",
                         name_of(parameter.dtype), ", but was saved as ", shape_text(one.shape),
                         " ", one.dtype, ".");
    }
    const std::size_t whole = parameter.count();
    if (one.offset > whole || one.count > whole - one.offset) StateReader::damaged();
    return *found;
  }

  /// Keeps ranges that cover the shard. A save that was not sharded has each one several times.
  void choose_ranges(ParamId id) {
    const Shard own = states_.shard(id);
    std::vector<Range> chosen;
    for (std::size_t next = own.offset; next < own.offset + own.count;) {
      const auto found = std::ranges::find_if(ranges_[id], [&](const Range& range) {
        return range.offset <= next && next < range.offset + range.count;
      });
      if (found == ranges_[id].end()) {
        refuse<UsageError>(model_[id], "has no saved state for its element ", next,
                           " in these parts. Give load the part of every rank that saved.");
      }
      check_arrays(id, *found);
      next = found->offset + found->count;
      chosen.push_back(*found);
    }
    ranges_[id] = std::move(chosen);
  }

  void check_arrays(ParamId id, const Range& range) const {
    const DType dtype = model_.dtype(id);
    bool intact = range.arrays.size() == names_.size() + (has_master(dtype) ? 1 : 0);
    for (const SavedArray& array : range.arrays) {
      intact =
          intact && array.bytes.count == range.count * size_of(state_type(dtype)) && array.intact();
    }
    if (intact) return;
    refuse<UsageError>(model_[id], "has damaged state for its elements from ", range.offset, ".");
  }

  const Model& model_;
  const ShardStates& states_;
  std::span<const std::string> names_;
  std::vector<std::size_t> by_name_;
  std::uint64_t identity_ = 0;
  std::vector<double> counts_;
  std::vector<bool> has_state_;
  std::vector<std::vector<Range>> ranges_;
};

}  // namespace gradsync::detail
