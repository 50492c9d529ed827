#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "gradsync/detail/comm/staging.hpp"
#include "gradsync/detail/reducer/exit_notice.hpp"
#include "gradsync/detail/reducer/schedule.hpp"
#include "gradsync/detail/reducer/step_state.hpp"

namespace gradsync::detail {

/// The collectives on the parameters' values, between steps: the broadcast, the all-gather of
/// shards, and the check that the replicas are equal. `ReducerBase` has their contracts.
class ParameterSync {
 public:
  ParameterSync(StepState& state, const Model& model, Channel& channel, const Schedule& schedule,
                StreamOrder& streams, ExitNotice& notice)
      : state_(state),
        model_(model),
        channel_(channel),
        schedule_(schedule),
        streams_(streams),
        notice_(notice) {}

  void broadcast(int root, Stream stream) {
    const auto lock = state_.enter("broadcast_parameters", Phase::idle);
    if (root < 0 || root >= channel_.size()) {
      throw UsageError(cat("cannot broadcast from rank ", root, " of ", channel_.size(), "."));
    }
    model_.require_values("broadcast_parameters");
    std::vector<View> tensors;
    for (const Parameter& parameter : model_.parameters()) tensors.push_back(parameter.values());
    state_.label("the broadcast of the parameters");
    streams_.communicate(stream, [&] {
      require_same(channel_,
                   manifest_of(std::vector{cat("rank ", root, " as the root of a broadcast")}));
      Staging(channel_).broadcast(schedule_.scratch(), tensors, root);
    });
  }

  /// Bucket by bucket, in the order in which forward needs the parameters.
  void all_gather(Stream stream) {
    const auto lock = state_.enter("all_gather_parameters", Phase::idle);
    if (!model_.sharded()) return;  // every rank owns everything
    model_.require_values("all_gather_parameters");
    state_.label("the all-gather of the parameters");
    streams_.communicate(stream, [&] {
      for (std::size_t b = schedule_.plan().size(); b-- > 0;) all_gather_bucket(b);
    });
  }

  /// Call it between steps, with the reducer's lock held.
  void check_replicas(const StepState::Lock& /*held*/, Stream stream) {
    model_.require_values("check_replicas");
    state_.label("the replica check");
    streams_.communicate(stream, [&] { compare_checksums(); });
  }

  /// Between steps, on the communication stream. The caller keeps other calls out.
  void all_gather_bucket(std::size_t bucket) {
    const FlatLayout& layout = schedule_[bucket].layout;
    const DType dtype = model_.dtype(schedule_.plan()[bucket].front().id);
    const View flat = schedule_.scratch().reinterpret(dtype).slice(0, layout.count());
    const auto copy = [&](bool inward) {
      transfers_.clear();
      for (const auto& [piece, position, owner] : layout.segments) {
        if ((owner == channel_.rank()) != inward) continue;
        const View values = model_[piece.id].values().slice(piece.offset, piece.count);
        const View part = flat.slice(position, piece.count);
        transfers_.push_back(inward ? Transfer{part, values} : Transfer{values, part});
      }
      if (!transfers_.empty()) channel_.device().transfer(transfers_, channel_.stream());
    };
    copy(true);
    channel_.all_gather(flat, layout.bounds);
    copy(false);
  }

 private:
  std::uint64_t checksum(ConstView values, std::string& buffer) {
    constexpr std::size_t part_bytes = std::size_t{1} << 20U;
    const ConstView bytes = values.reinterpret(DType::u8);
    Hash hash;
    for (std::size_t first = 0; first < bytes.count; first += part_bytes) {
      buffer.resize(std::min(part_bytes, bytes.count - first));
      channel_.device().read(buffer.data(), bytes.slice(first, buffer.size()), channel_.stream());
      hash.add(buffer);
    }
    return hash.value();
  }

  /// Throws `DriftError` on every rank unless all have the same values.
  void compare_checksums() {
    channel_.drain();
    std::string buffer;
    std::vector<std::uint64_t> mine(ComparedValues::words_for(model_.size()));
    for (ParamId id = 0; id < model_.size(); ++id) {
      ComparedValues(mine).put(id, checksum(model_[id].values(), buffer));
    }
    std::vector<std::uint64_t> combined = mine;
    channel_.combine_bits(combined);

    for (ParamId id = 0; id < model_.size(); ++id) {
      if (!ComparedValues(combined).differ(id)) continue;
      const Disagreement found(channel_, ComparedValues(mine).get(id),
                               Disagreement::Reference::majority);
      const std::uint64_t step = state_.last_report().step;
      notice_.note_shared_error();
      throw DriftError(
          cat("step ", step, ": ", quote(model_[id].name), " has other values on ",
              rank_list(found.others), " (of ", channel_.size(),
              ") than on the rest. Check that all ranks start from the same values and "
              "run the same optimizer steps; broadcast_parameters makes them equal."),
          {step, found.others, {model_[id].name}});
    }
  }

  StepState& state_;
  const Model& model_;
  Channel& channel_;
  const Schedule& schedule_;
  StreamOrder& streams_;
  ExitNotice& notice_;
  std::vector<Transfer> transfers_;
};

}  // namespace gradsync::detail
