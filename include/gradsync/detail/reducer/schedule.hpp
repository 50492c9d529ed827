#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "gradsync/bucketing/any.hpp"
#include "gradsync/detail/plan/flat_layout.hpp"
#include "gradsync/detail/plan/plan_check.hpp"
#include "gradsync/detail/reducer/wire_memory.hpp"

namespace gradsync::detail {

/// The bucket plan that the ranks have agreed on, each bucket's layout, and the memory for its
/// gradients, its wire and scratch. It changes only at the end of a step, on every rank.
class Schedule {
 public:
  /// A bucket goes dormant, and is left out, once no rank has used any of it for this many steps.
  static constexpr std::uint64_t steps_until_dormant = 8;

  struct Entry {
    FlatLayout layout;
    BucketShape shape;
    std::vector<View> runs;  ///< Its gradient memory, with adjacent pieces merged.
    bool dormant = false;
  };

  /// Collective.
  Schedule(const Model& model, Channel& channel, bucketing::Any bucketing, wire::Any wire,
           std::size_t block_elements)
      : model_(model),
        channel_(channel),
        bucketing_(std::move(bucketing)),
        wire_(std::move(wire)),
        gradients_(model, channel, Storage::Use::gradients, block_elements),
        wire_memory_(model, channel, wire_),
        steps_unused_(model.size()) {
    for (ParamId id = model.size(); id-- > 0;) order_.push_back(id);
    replan(false);
    ChannelControl::name_buckets(channel, [this](std::size_t b) {
      std::vector<std::string> names;
      if (b >= plan_.size()) return names;  // a GPU can fail in a bucket of an earlier plan
      for (const Piece& piece : plan_[b]) names.push_back(model_[piece.id].name);
      return names;
    });
  }
  Schedule(const Schedule&) = delete;
  Schedule& operator=(const Schedule&) = delete;

  /// Collective: makes the plan for the model as it now is. See `Storage::provide`.
  void replan(bool compact) {
    std::vector<ParamId> live;
    for (const ParamId id : order_) {
      if (!model_[id].frozen && model_.count(id) > 0) live.push_back(id);
    }
    Plan plan;
    run_or_throw_on_all(channel_, [&] {
      const PlanInput input{model_.parameters(), model_.accumulation(), live};
      plan = bucketing_.plan(input);
      check_plan(plan, input);
      if (wire_.traits().whole_tensors) join_split_tensors(plan, model_);
    });
    const Manifest manifest = manifest_of(plan, model_);
    require_same(channel_, manifest);
    hash_ = manifest.hash();
    plan_ = std::move(plan);
    ++plans_made_;

    gradients_.provide(plan_, compact);
    wire_memory_.provide(plan_, live, compact);
    lay_out();
    choose_active();
  }

  /// Collective: takes rank 0's order for the next `replan`.
  void adopt_order(std::span<const ParamId> mine) {
    std::vector<std::uint64_t> words(mine.size());
    if (channel_.rank() == 0) words.assign(mine.begin(), mine.end());
    channel_.combine_bits(words);
    order_.assign(words.begin(), words.end());
  }

  /// Takes what past steps have taught another reducer. `replan` must follow.
  void resume(std::vector<ParamId> order, std::vector<std::uint64_t> steps_unused) {
    order_ = std::move(order);
    steps_unused_ = std::move(steps_unused);
  }

  /// Takes the parameters that any rank used in a step that was reduced. Steps spent frozen do not
  /// count as unused.
  void note_use(Bits used) {
    for (ParamId id = 0; id < model_.size(); ++id) {
      steps_unused_[id] = used[id] || model_[id].frozen ? 0 : steps_unused_[id] + 1;
    }
    choose_active();
  }

  [[nodiscard]] const Plan& plan() const noexcept { return plan_; }
  [[nodiscard]] const Entry& operator[](std::size_t bucket) const noexcept {
    return entries_[bucket];
  }
  /// The buckets that every rank launches in this step, in order.
  [[nodiscard]] std::span<const std::size_t> active() const noexcept { return active_; }
  [[nodiscard]] std::span<const ParamId> order() const noexcept { return order_; }
  [[nodiscard]] std::uint64_t hash() const noexcept { return hash_; }
  [[nodiscard]] std::uint64_t plans_made() const noexcept { return plans_made_; }
  [[nodiscard]] std::uint64_t steps_unused(ParamId id) const noexcept { return steps_unused_[id]; }
  [[nodiscard]] bool follows_arrivals() const noexcept { return bucketing_.follows_arrivals(); }
  [[nodiscard]] wire::Any& wire() noexcept { return wire_; }
  [[nodiscard]] const Storage& gradients() const noexcept { return gradients_; }
  [[nodiscard]] WireMemory& wire_memory() noexcept { return wire_memory_; }
  [[nodiscard]] const WireMemory& wire_memory() const noexcept { return wire_memory_; }
  /// Bytes that one exchange at a time may use.
  [[nodiscard]] View scratch() const noexcept {
    return {scratch_.get(), scratch_bytes_, DType::u8, model_.memory()};
  }
  [[nodiscard]] Owner scratch_owner() const noexcept { return scratch_; }

 private:
  void lay_out() {
    // Broadcasts and the reduction of late gradients go through the scratch a part at a time. On a
    // GPU each part costs three launches, so a large model gets longer parts.
    constexpr std::size_t shortest_part = std::size_t{4} << 20U;
    constexpr std::size_t alignment_slack = std::size_t{16} * 64;  // pads up to 16 wire arrays
    std::size_t needed = 4096;
    for (ParamId id = 0; id < model_.size(); ++id) needed += model_.gradient_bytes(id);
    const std::size_t longest_part = shortest_part * (model_.memory() == Memory::host ? 1 : 8);
    needed = std::min(needed, std::clamp(needed / 64, shortest_part, longest_part));

    const auto ranks = static_cast<std::size_t>(channel_.size());
    const std::size_t alignment = std::max<std::size_t>(wire_.traits().alignment, 1);
    std::vector<std::uint64_t> asked;
    entries_.assign(plan_.size(), {});
    for (std::size_t b = 0; b < plan_.size(); ++b) {
      Entry& entry = entries_[b];
      const ParamId first = plan_[b].front().id;
      entry.layout = model_.sharded() ? sharded_layout(plan_[b], model_, ranks, alignment)
                                      : even_layout(plan_[b], ranks, alignment);
      entry.shape = {entry.layout.count(), model_.accumulation()[first], entry.layout.bounds,
                     model_.sharded(),     entry.layout.segments,        model_.parameters()};
      entry.runs = gradients_.runs(plan_[b]);
      asked.push_back(wire_.scratch_bytes(entry.shape));
      needed = std::max<std::size_t>(needed, asked.back() + alignment_slack);
      if (model_.sharded()) {  // for all-gathering the values
        needed = std::max(needed, entry.shape.count * size_of(model_.dtype(first)));
      }
    }
    // This also tells apart most wires that differ in settings which they do not declare.
    require_same(channel_, {asked, [&](std::size_t b) {
                              return Manifest::Entry{cat("a wire that asks for ", asked[b],
                                                         " bytes of scratch for bucket ", b)};
                            }});
    if (needed <= scratch_bytes_) return;
    Owner old = std::exchange(scratch_, allocate_together(channel_, round_up(needed, 64)));
    scratch_bytes_ = round_up(needed, 64);
    if (old) channel_.device().hold({&old, 1}, channel_.stream());
  }

  void choose_active() {
    active_.reserve(plan_.size());
    active_.clear();
    const bool fixed = wire_.traits().fixed_buckets;
    for (std::size_t b = 0; b < plan_.size(); ++b) {
      entries_[b].dormant = !fixed && std::ranges::all_of(plan_[b], [&](const Piece& piece) {
        return steps_unused_[piece.id] >= steps_until_dormant;
      });
      if (!entries_[b].dormant) active_.push_back(b);
    }
  }

  const Model& model_;
  Channel& channel_;
  bucketing::Any bucketing_;
  wire::Any wire_;
  Storage gradients_;
  WireMemory wire_memory_;
  std::vector<std::uint64_t> steps_unused_;
  std::vector<ParamId> order_;
  Plan plan_;
  std::uint64_t hash_ = 0;
  std::uint64_t plans_made_ = 0;
  std::vector<Entry> entries_;
  std::vector<std::size_t> active_;
  Buffer scratch_;
  std::size_t scratch_bytes_ = 0;
};

}  // namespace gradsync::detail
