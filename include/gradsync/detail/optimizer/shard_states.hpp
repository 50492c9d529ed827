#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "gradsync/detail/comm/agreement.hpp"
#include "gradsync/detail/util/bits.hpp"
#include "gradsync/device/host/master_weights.hpp"

namespace gradsync::detail {

inline constexpr std::string_view master_name = "master";

constexpr bool has_master(DType parameter) noexcept { return size_of(parameter) == 2; }

/// The type of a parameter's state, and of the weights that a rule updates.
constexpr DType state_type(DType parameter) noexcept {
  return has_master(parameter) ? DType::f32 : parameter;
}

/// The arrays that an optimizer keeps for this rank's shards: the rule's, then the master weights.
class ShardStates {
 public:
  ShardStates(const Model& model, Channel& channel, std::size_t rule_arrays)
      : model_(model),
        channel_(channel),
        rule_arrays_(rule_arrays),
        kernels_(model.memory() == Memory::host
                     ? &host_kernels_
                     : dynamic_cast<MasterWeightKernels*>(&channel.device())),
        provided_(model.size()),
        arrays_(model.size()) {
    for (ParamId id = 0; id < model.size(); ++id) {
      shards_.push_back(model.shard_of(id, channel.rank()));
    }
  }
  ShardStates(const ShardStates&) = delete;
  ShardStates& operator=(const ShardStates&) = delete;

  /// Whether the parameter has state. That is the same on every rank, whoever owns it.
  [[nodiscard]] bool provided(ParamId id) const { return provided_[id]; }

  /// Collective: gives fresh state to parameters that have none. If any rank lacks the memory, all
  /// throw and nothing has changed.
  void provide(std::span<const ParamId> ids, Stream stream) {
    if (ids.empty()) return;
    std::size_t total = 0;
    for (const ParamId id : ids) total += array_count(id) * padded_bytes(id);
    Buffer memory;
    run_or_throw_on_all(channel_, [&] { memory = channel_.device().allocate(total); });
    auto* next = static_cast<std::byte*>(memory.get());
    memory_.push_back(std::move(memory));
    for (const ParamId id : ids) {
      provided_[id] = true;
      for (std::size_t i = 0; i < array_count(id); ++i, next += padded_bytes(id)) {
        arrays_[id].emplace_back(next, shards_[id].count, state_type(model_.dtype(id)),
                                 model_.memory());
      }
    }
    reset(ids, stream);
  }

  /// Zeroes the rule's arrays, and takes the master weights from the values.
  void reset(std::span<const ParamId> ids, Stream stream) {
    std::vector<Transfer> transfers;
    for (const ParamId id : ids) {
      for (const View& array : of_rule(id)) transfers.push_back(zeroing(array));
      if (master(id).data != nullptr) transfers.push_back({master(id), values(id)});
    }
    channel_.device().transfer(transfers, stream);
  }

  /// A user's own GPU device has no kernel for `refresh`.
  static bool can_refresh(Device& device) noexcept {
    return device.memory() == Memory::host ||
           dynamic_cast<MasterWeightKernels*>(&device) != nullptr;
  }

  /// Makes master weights follow the values that the caller has changed. See `current_weight`.
  void refresh(std::span<const Transfer> masters_from_values, Stream stream) {
    if (kernels_ != nullptr) kernels_->refresh_masters(masters_from_values, stream);
  }

  [[nodiscard]] Shard shard(ParamId id) const noexcept { return shards_[id]; }
  [[nodiscard]] View values(ParamId id) const noexcept {
    return model_[id].values().slice(shards_[id].offset, shards_[id].count);
  }

  /// All of a parameter's. There are none if it has no state, or this rank no shard of it.
  [[nodiscard]] std::span<const View> arrays(ParamId id) const noexcept { return arrays_[id]; }
  [[nodiscard]] std::span<const View> of_rule(ParamId id) const noexcept {
    return arrays(id).first(arrays_[id].empty() ? 0 : rule_arrays_);
  }
  [[nodiscard]] View master(ParamId id) const noexcept {
    return arrays_[id].size() > rule_arrays_ ? arrays_[id].back() : View{};
  }

 private:
  [[nodiscard]] std::size_t array_count(ParamId id) const noexcept {
    return shards_[id].count == 0 ? 0 : rule_arrays_ + (has_master(model_.dtype(id)) ? 1 : 0);
  }
  [[nodiscard]] std::size_t padded_bytes(ParamId id) const noexcept {
    return round_up(shards_[id].count * size_of(state_type(model_.dtype(id))), 64);
  }

  const Model& model_;
  Channel& channel_;
  std::size_t rule_arrays_;
  HostMasterWeights host_kernels_;
  MasterWeightKernels* kernels_;
  std::vector<Shard> shards_;
  std::vector<bool> provided_;
  std::vector<std::vector<View>> arrays_;
  std::vector<Buffer> memory_;
};

}  // namespace gradsync::detail
