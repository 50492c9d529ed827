#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "gradsync/detail/comm/agreement.hpp"
#include "gradsync/detail/plan/block_layout.hpp"
#include "gradsync/detail/util/bits.hpp"

namespace gradsync::detail {

/// One contiguous array for each parameter that needs one. Buckets are laid over these arrays, so a
/// new plan moves nothing.
class Storage {
 public:
  enum class Use : std::uint8_t {
    gradients,  ///< In the accumulation type, in the backend's memory or the caller's.
    residuals,  ///< In fp32, in the device's memory.
  };

  /// Collective. `block_elements` is that of `Options`.
  Storage(const Model& model, Channel& channel, Use use, std::size_t block_elements = 0)
      : model_(model), channel_(channel), use_(use), data_(model.size()), arrays_(model.size()) {
    if (use != Use::gradients) return;
    adopt_callers_memory();
    provide_block(block_layout(model, block_elements));
  }

  [[nodiscard]] bool has(ParamId id) const noexcept { return data_[id] != nullptr; }
  [[nodiscard]] View view(ParamId id) const noexcept {
    return {data_[id], model_.count(id), dtype(id), model_.memory()};
  }
  [[nodiscard]] View view(const Piece& piece) const noexcept {
    return view(piece.id).slice(piece.offset, piece.count);
  }
  [[nodiscard]] Owner owner(ParamId id) const noexcept { return arrays_[id].block; }
  /// The flat block in the caller's layout.
  [[nodiscard]] View block() const noexcept { return block_view_; }

  /// Collective: gives the plan's parameters that have no array a zeroed one, in one new block and
  /// in the plan's order. With `compact`, all move there, and the others' arrays are freed.
  void provide(const Plan& plan, bool compact) {
    std::vector<ParamId> ids;
    std::size_t bytes = 0;
    for (const Bucket& bucket : plan) {
      for (const Piece& piece : bucket) {
        if (piece.offset != 0 || is_callers(piece.id) || (has(piece.id) && !compact)) continue;
        ids.push_back(piece.id);
        bytes += padded_bytes(piece.id);
      }
    }
    const Buffer block = bytes == 0 ? nullptr : zeroed_block(bytes);

    std::vector<Transfer> moves;
    std::vector<Owner> old_blocks;
    const auto leave = [&](ParamId id) {
      Buffer old = std::exchange(arrays_[id], {}).block;
      if (old && (old_blocks.empty() || old_blocks.back() != old)) old_blocks.emplace_back(old);
      data_[id] = nullptr;
    };
    auto* next = static_cast<std::byte*>(block.get());
    for (const ParamId id : ids) {
      const View old = view(id);
      leave(id);
      data_[id] = next;
      arrays_[id] = {block, next_order_++, id != ids.back()};
      if (old.data != nullptr) moves.push_back({view(id), old});
      next += padded_bytes(id);
    }
    for (ParamId id = 0; compact && id < model_.size(); ++id) {
      if (model_[id].frozen && !is_callers(id)) leave(id);
    }
    if (!moves.empty()) channel_.device().transfer(moves, channel_.stream());
    if (!old_blocks.empty()) channel_.device().hold(old_blocks, channel_.stream());
  }

  /// Trades arrays with a storage that has been provided for the same plans.
  void swap(Storage& other) noexcept {
    data_.swap(other.data_);
    arrays_.swap(other.arrays_);
  }

  /// A bucket's memory in as few views as possible, of the same sizes on every rank.
  [[nodiscard]] std::vector<View> runs(const Bucket& pieces) const {
    const auto position = [&](std::size_t i) { return arrays_[pieces[i].id].order; };
    const std::vector<std::size_t> order =
        sorted_indices(pieces.size(), [&](std::size_t a, std::size_t b) {
          return position(a) != position(b) ? position(a) < position(b) : a < b;
        });
    std::vector<View> result;
    for (std::size_t i = 0; i < order.size(); ++i) {
      const View part = view(pieces[order[i]]);
      if (i > 0 && follows(pieces[order[i - 1]], pieces[order[i]])) {
        const std::uintptr_t gap = address(part.data) - address(result.back().data);
        result.back().count = (gap / size_of(part.dtype)) + part.count;
      } else {
        result.push_back(part);
      }
    }
    return result;
  }

 private:
  struct Array {
    Buffer block;
    std::size_t order = 0;    ///< Its position among all arrays.
    bool joins_next = false;  ///< Only our own padding lies between it and the next in `order`.
  };

  static std::uintptr_t address(const void* data) noexcept {
    return reinterpret_cast<std::uintptr_t>(data);
  }
  [[nodiscard]] DType dtype(ParamId id) const noexcept {
    return use_ == Use::gradients ? model_.accumulation()[id] : DType::f32;
  }
  [[nodiscard]] std::size_t padded_bytes(ParamId id) const noexcept {
    return round_up(view(id).bytes(), 64);
  }
  [[nodiscard]] bool is_callers(ParamId id) const noexcept {
    return use_ == Use::gradients && model_.placed_by_caller(id);
  }

  [[nodiscard]] bool follows(const Piece& a, const Piece& b) const noexcept {
    if (a.id == b.id) return a.offset + a.count == b.offset;
    return a.offset + a.count == model_.count(a.id) && b.offset == 0 && arrays_[a.id].joins_next &&
           arrays_[a.id].order + 1 == arrays_[b.id].order;
  }

  Buffer zeroed_block(std::size_t bytes) {
    Buffer block;
    run_or_throw_on_all(channel_, [&] {
      block = use_ == Use::gradients ? channel_.allocate(bytes) : channel_.device().allocate(bytes);
    });
    channel_.device().transfer(zeroing({block.get(), bytes, DType::u8, model_.memory()}),
                               channel_.stream());
    return block;
  }

  // Its padding is the caller's, so arrays are sent as one only where they touch.
  void provide_block(const BlockLayout& layout) {
    if (layout.count > 0) block_ = zeroed_block(layout.count * size_of(layout.dtype));
    block_view_ = {block_.get(), layout.count, layout.dtype, model_.memory()};
    // The caller's kernels may write to it on any stream once the reducer is built.
    if (block_) channel_.drain();
    for (std::size_t i = 0; i < layout.ids.size(); ++i) {
      const ParamId id = layout.ids[i];
      const std::size_t offset = *model_[id].block_offset;
      const bool touches = i + 1 < layout.ids.size() &&
                           model_[layout.ids[i + 1]].block_offset == offset + model_.count(id);
      data_[id] = block_view_.slice(offset, 0).data;
      arrays_[id] = {block_, next_order_++, touches};
    }
  }

  // Two of the caller's arrays are sent as one only if they touch on every rank.
  void adopt_callers_memory() {
    std::vector<ParamId> ids;
    for (ParamId id = 0; id < model_.size(); ++id) {
      if (model_[id].gradient == nullptr || model_.count(id) == 0) continue;
      ids.push_back(id);
      data_[id] = model_[id].gradient;
    }
    if (ids.empty()) return;

    std::vector<ParamId> sorted = ids;
    sort_indices(sorted,
                 [&](ParamId a, ParamId b) { return address(data_[a]) < address(data_[b]); });
    const ParamId none = model_.size();
    std::vector<std::uint64_t> words(ComparedValues::words_for(model_.size()));
    const ComparedValues next(words);  // the array that begins where each ends
    run_or_throw_on_all(channel_, [&] {
      for (std::size_t i = 0; i < sorted.size(); ++i) {
        const ParamId id = sorted[i];
        const std::uintptr_t end = address(data_[id]) + view(id).bytes();
        const std::uintptr_t after =
            i + 1 < sorted.size() ? address(data_[sorted[i + 1]]) : end + 1;
        if (after < end) {
          refuse<UsageError>(model_[id], "has gradient memory that overlaps that of ",
                             quote(model_[sorted[i + 1]].name), ".");
        }
        if (address(data_[id]) % size_of(dtype(id)) != 0) {
          refuse<UsageError>(model_[id],
                             "has gradient memory that is not aligned to its elements.");
        }
        next.put(id, after == end ? sorted[i + 1] : none);
      }
    });
    channel_.combine_bits(words);

    std::vector<bool> has_previous(model_.size());
    for (const ParamId id : ids) {
      arrays_[id].joins_next = !next.differ(id) && next.get(id) != none;
      if (arrays_[id].joins_next) has_previous[next.get(id).value_or(none)] = true;
    }
    for (const ParamId first : ids) {
      if (has_previous[first]) continue;
      for (ParamId id = first;; id = next.get(id).value_or(none)) {
        arrays_[id].order = next_order_++;
        if (!arrays_[id].joins_next) break;
      }
    }
  }

  const Model& model_;
  Channel& channel_;
  Use use_;
  std::vector<void*> data_;
  std::vector<Array> arrays_;
  Buffer block_;
  View block_view_;
  std::size_t next_order_ = 0;
};

}  // namespace gradsync::detail
