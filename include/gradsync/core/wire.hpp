#pragma once

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string_view>

#include "gradsync/core/backend.hpp"
#include "gradsync/core/plan.hpp"

namespace gradsync {

/// What the reducer must know of a wire.
struct WireTraits {
  std::string_view name;        ///< Compared across ranks. It must outlive the reducer.
  bool shardable = false;       ///< It honours `BucketShape::sharded`.
  bool needs_slices = false;    ///< It needs a `SlicingBackend` even when it is not sharded.
  bool error_feedback = false;  ///< It keeps a residual for each element.
  bool host_only = false;       ///< It reads memory with host code.
  /// In the flat form, each piece and each rank's slice begins at a multiple of this many elements.
  std::size_t alignment = 8;
  /// Late contributions pass through it too, and not through a plain all-reduce: it runs again on
  /// each bucket that has any. It must use `gather` and `scatter`, and no residual.
  bool repairs = false;
  /// It runs on every bucket in every step: none goes dormant, and a parameter that is frozen later
  /// stays in its bucket.
  bool fixed_buckets = false;
  /// Each segment is a whole parameter. One that the bucketing has split travels in the bucket of
  /// its last piece. Such a wire cannot be sharded.
  bool whole_tensors = false;
};

/// The state that a wire keeps for one parameter. The reducer owns the memory.
struct StateShape {
  std::size_t count = 0;  ///< Elements. With 0 there is none.
  DType dtype = DType::f32;
  /// It has the same bits on every rank, so a rank that is new can take it from any other.
  bool replicated = false;
  /// In host memory, even on a GPU. The host then waits once a step to learn whether the last one
  /// was finite, and no step can be captured in a graph.
  bool on_host = false;
};

/// Consecutive elements of a parameter in a bucket's flat form.
struct Segment {
  Piece piece;
  std::size_t position = 0;  ///< Of its first element in the flat form.
  int owner = 0;             ///< If sharded, the rank in whose slice it lies.
};

/// A bucket in its flat form: its pieces one after another, padded, in one slice for each rank.
struct BucketShape {
  std::size_t count = 0;     ///< Elements, padding included.
  DType dtype = DType::f32;  ///< The accumulation type.
  Bounds bounds;             ///< The slices. Equal, unless sharding chose the owners.
  bool sharded = false;      ///< Each rank needs the result in its own slice only.
  /// By position: the bucket's pieces, or if sharded, their shards. All else is padding.
  std::span<const Segment> segments{};
  std::span<const Parameter> parameters{};  ///< The reducer's, which a piece's `id` indexes.

  [[nodiscard]] int ranks() const noexcept { return static_cast<int>(bounds.size()) - 1; }

  /// The length of the longest slice.
  [[nodiscard]] std::size_t longest_slice() const noexcept {
    std::size_t longest = 0;
    for (std::size_t r = 1; r < bounds.size(); ++r) {
      longest = std::max(longest, bounds[r] - bounds[r - 1]);
    }
    return longest;
  }
};

/// A wire's handle on one bucket in one step. The wire must leave in the bucket
/// `common_scale() * sum over ranks of (local_scale() * gradient)`, with the same bits on each
/// rank. It reads the gradient with exactly one call of `in_place` or `gather`.
///
/// On the host the wire runs on the communication thread, or in `finish` on the caller's, and each
/// call is complete when it returns. On a GPU each call is queued on `stream()`, where the wire may
/// also launch kernels of its own.
class Exchange {
 public:
  Exchange() = default;
  Exchange(const Exchange&) = delete;
  Exchange& operator=(const Exchange&) = delete;
  virtual ~Exchange() = default;

  [[nodiscard]] virtual int rank() const noexcept = 0;
  [[nodiscard]] virtual Device& device() const noexcept = 0;
  [[nodiscard]] virtual Stream stream() const noexcept = 0;
  [[nodiscard]] virtual const BucketShape& shape() const noexcept = 0;
  /// The bucket's position in the plan, and its pieces.
  [[nodiscard]] virtual std::size_t index() const noexcept = 0;
  [[nodiscard]] virtual std::span<const Piece> pieces() const noexcept = 0;
  /// The reducer's parameters, which a piece's `id` indexes, and the step's number.
  [[nodiscard]] virtual std::span<const Parameter> parameters() const noexcept { return {}; }
  [[nodiscard]] virtual std::uint64_t step() const noexcept { return 0; }
  /// Whether it is the step's last regular bucket. Only repairs and woken buckets can follow.
  [[nodiscard]] virtual bool is_last() const noexcept { return false; }
  /// With `WireTraits::repairs`: `gather` now gives only the late parts, and `scatter` adds.
  [[nodiscard]] virtual bool is_repair() const noexcept { return false; }

  /// This rank's weight, relative to the largest: from 0 to 1.
  [[nodiscard]] virtual double local_scale() const noexcept = 0;
  /// The same on every rank: `1 / ranks` for a plain mean.
  [[nodiscard]] virtual double common_scale() const noexcept = 0;
  /// The factor that is still in the gradient. A rank that contributes nothing may not know it.
  [[nodiscard]] virtual std::optional<double> loss_scale() const noexcept { return 1; }

  /// Multiplies the gradient by `scale` where it is stored, and returns that memory as few views.
  virtual std::span<const View> in_place(double scale) = 0;
  /// Writes `scale` times the gradient into `flat`: `shape().count` elements of any floating type.
  virtual void gather(View flat, double scale) = 0;
  /// Stores `flat` as the result: all of it, or if sharded, this rank's slice.
  virtual void scatter(ConstView flat) = 0;

  /// With error feedback: adds what earlier steps left unsent to fp32 `flat`.
  virtual void add_residual(View flat) = 0;
  /// The same, but it overwrites `flat`, for a wire that looks at the two apart.
  virtual void read_residual(View flat) {
    device().transfer(zeroing(flat), stream());
    add_residual(flat);
  }
  /// With error feedback: notes what this step leaves unsent. The reducer removes the loss scale,
  /// and keeps the note only for used parameters of a step that is accepted and finite.
  virtual void keep_residual(ConstView flat) = 0;

  /// A parameter's state, as the last step that counted has left it. Empty if it has none.
  [[nodiscard]] virtual ConstView state(ParamId /*id*/) const { return {}; }
  /// Uninitialised memory, apart from `state(id)`, that the wire must fill within this step. It
  /// becomes the state if the step is accepted and finite, and some rank used the parameter.
  /// Without this call the state stays. A repair cannot make it.
  virtual View next_state(ParamId /*id*/) { return {}; }

  /// Uninitialised memory for this exchange, 64-byte aligned, out of what `scratch_bytes` asked
  /// for. The first 16 calls get their alignment for free. Collectives are fastest on it if every
  /// rank asks for the same sizes.
  virtual View scratch(std::size_t count, DType dtype) = 0;

  /// The backend's collectives, under the reducer's deadline.
  virtual void all_reduce(std::span<const View> views, double scale) = 0;
  virtual void reduce_scatter(View view, Bounds bounds, double scale) = 0;
  virtual void all_gather(View view, Bounds bounds) = 0;
  virtual void all_to_all(ConstView send, Bounds bounds, View receive) = 0;

  /// For a wire that treats each block of `WireTraits::alignment` elements by itself. It lets the
  /// reducer run `work` on one part of the bucket after another: parts that stay in the cache, or,
  /// after a plain sum within each host, with one rank from each. `work` sees a part as its bucket.
  /// That has no more elements or ranks and no longer slice, but its slices may be unequal. `work`
  /// must use `gather`, `scatter` and the slicing collectives, and no state.
  virtual void in_parts(const std::function<void(Exchange&)>& work) { work(*this); }

  /// For `Plain`, `Bf16` and `Fp16`, whose `reduce` any wire may call: does all their work in one
  /// pass where the ranks can read each other's gradients. If not, it returns false.
  virtual bool sum_in_place(detail::Rounding /*rounding*/) { return false; }
};

/// How a bucket crosses between ranks. `scratch_bytes` gives the same answer on every rank. A
/// `static constexpr traits()` turns a pair of policies that cannot work into a compile error.
///
/// These members are optional:
/// - `std::string settings() const`: compared across ranks, and with those of a saved state.
/// - `StateShape state_shape(const Parameter&) const`: asked once for each parameter, with the same
///   answer on every rank.
/// - `void init_state(const Parameter&, View state) const`: writes a parameter's first state into
///   zeroed host memory.
/// - `void accept(Device&, Stream, Gate)`: with `error_feedback` or state, it is called between a
///   step that was reduced and the next exchange. Transfers under that gate happen only if the step
///   was finite. What a wire keeps in its own members is not saved.
template <class W>
concept Wire = requires(W& wire, const W& constant, const BucketShape& shape, Exchange& exchange) {
  { constant.traits() } -> std::convertible_to<WireTraits>;
  { constant.scratch_bytes(shape) } -> std::convertible_to<std::size_t>;
  wire.reduce(exchange);
} && std::move_constructible<W>;

/// The floating-point type in which a parameter's gradient is summed, and a member `wire`.
template <class P>
concept PrecisionPolicy = requires(const P& policy) {
  { policy.accumulation_type(DType::f32) } -> std::same_as<DType>;
  requires Wire<decltype(P::wire)>;
} && std::move_constructible<P>;

}  // namespace gradsync
