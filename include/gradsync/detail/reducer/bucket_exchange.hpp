#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <numeric>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "gradsync/core/wire.hpp"
#include "gradsync/detail/comm/step_protocol.hpp"
#include "gradsync/detail/reducer/host_stage.hpp"
#include "gradsync/detail/reducer/local_gradients.hpp"
#include "gradsync/detail/reducer/schedule.hpp"

namespace gradsync::detail {

/// The `Exchange` that a wire is given: it reads a bucket's gradients for the wire, forwards the
/// wire's collectives to the channel, and stores the result.
class BucketExchange final : public Exchange {
 public:
  BucketExchange(const Model& model, Channel& channel, Schedule& schedule,
                 const LocalGradients& local, DeferredCopies& deferred, SliceSquares& squares,
                 const Declaration& declared)
      : model_(model),
        channel_(channel),
        schedule_(schedule),
        local_(local),
        deferred_(deferred),
        squares_(squares),
        declared_(declared),
        host_(channel, schedule.gradients()) {}

  /// The bucket must have been launched.
  void run(std::size_t bucket, Scales scales) {
    run_wire(bucket, scales, false);
    deferred_.consumed(schedule_.plan()[bucket], stream());
  }

  /// For a wire that repairs: reduces the bucket's late parts, and adds the result.
  void run_on_late_parts(std::size_t bucket, Scales scales) { run_wire(bucket, scales, true); }

  [[nodiscard]] int rank() const noexcept override {
    return scope_ == Scope::host_sums ? host_.host() : channel_.rank();
  }
  [[nodiscard]] Device& device() const noexcept override { return channel_.device(); }
  [[nodiscard]] Stream stream() const noexcept override { return channel_.stream(); }
  [[nodiscard]] const BucketShape& shape() const noexcept override {
    return scope_ == Scope::bucket ? entry().shape : part_;
  }
  [[nodiscard]] std::size_t index() const noexcept override { return bucket_; }
  [[nodiscard]] std::span<const Piece> pieces() const noexcept override {
    return schedule_.plan()[bucket_];
  }
  [[nodiscard]] std::span<const Parameter> parameters() const noexcept override {
    return model_.parameters();
  }
  [[nodiscard]] std::uint64_t step() const noexcept override { return declared_.step; }
  [[nodiscard]] bool is_last() const noexcept override {
    return !late_ && !entry().dormant && bucket_ == schedule_.active().back();
  }
  [[nodiscard]] bool is_repair() const noexcept override { return late_; }
  [[nodiscard]] double local_scale() const noexcept override { return scales_.local; }
  [[nodiscard]] double common_scale() const noexcept override { return scales_.common; }
  [[nodiscard]] std::optional<double> loss_scale() const noexcept override {
    return scales_.feedback ? std::optional(scales_.loss) : std::nullopt;
  }

  std::span<const View> in_place(double scale) override {
    if (late_) misuse("repairs, so it must read the gradient with gather");
    require_whole("in_place");
    ++reads_;
    deferred_.copy_on_own_stream(schedule_.plan()[bucket_], scale);
    write_in_place(scale);
    squares_.miss();
    return entry().runs;
  }

  void gather(View flat, double scale) override {
    require_flat(flat, "gather");
    ++reads_;
    if (!late_) deferred_.copy_on_own_stream(schedule_.plan()[bucket_], 1);
    fill(flat, [&](View to, const Piece& piece) { return read(to, piece, scale); });
  }

  void scatter(ConstView flat) override {
    require_flat(flat, "scatter");
    for (const auto& [piece, position, owner] : shape().segments) {
      if (shape().sharded && owner != rank()) continue;
      append({schedule_.gradients().view(piece), flat.slice(position, piece.count), 1, late_});
    }
    if (scope_ != Scope::stripe) squares_.miss();
    submit();
  }

  void add_residual(View flat) override {
    require_feedback(flat);
    if (!scales_.feedback) return;
    for (const auto& [piece, position, owner] : shape().segments) {
      transfers_.push_back({flat.slice(position, piece.count), memory().residuals()->view(piece),
                            scales_.loss, true});
    }
    submit();
  }

  void read_residual(View flat) override {
    require_feedback(flat);
    fill(flat, [&](View to, const Piece& piece) {
      return scales_.feedback ? Transfer{to, memory().residuals()->view(piece), scales_.loss}
                              : zeroing(to);
    });
  }

  void keep_residual(ConstView flat) override {
    require_feedback(flat);
    for (const auto& [piece, position, owner] : shape().segments) {
      const View next = memory().next_residual(piece);
      transfers_.push_back(scales_.feedback
                               ? Transfer{next, flat.slice(position, piece.count), 1 / scales_.loss}
                               : Transfer{next, memory().residuals()->view(piece)});
    }
    submit();
  }

  [[nodiscard]] ConstView state(ParamId id) const override {
    require_state(id);
    return memory().states().current(id);
  }

  View next_state(ParamId id) override {
    require_state(id);
    if (late_) misuse("changes its state in a repair");
    require_whole("next_state");
    return memory().next_state(id);
  }

  View scratch(std::size_t count, DType dtype) override {
    const View all = schedule_.scratch();
    if (size_of(dtype) == 0 || count > (all.count - scratch_used_) / size_of(dtype)) {
      misuse("took more scratch than its scratch_bytes asked for");
    }
    const View part = all.slice(scratch_used_, count * size_of(dtype));
    scratch_used_ += round_up(part.count, 64);
    return part.reinterpret(dtype);
  }

  void all_reduce(std::span<const View> views, double scale) override {
    require_whole("all_reduce");
    channel_.all_reduce(views, scale);
  }
  void reduce_scatter(View view, Bounds bounds, double scale) override {
    require_bounds(view, bounds);
    if (scope_ != Scope::host_sums) return channel_.reduce_scatter(view, bounds, scale);
    if (!is_floating(view.dtype)) misuse("must give reduce_scatter a floating-point type");
    host_.all_senders({SubgroupCall::Kind::reduce_scatter, {}, view, bounds, scale});
  }
  void all_gather(View view, Bounds bounds) override {
    require_bounds(view, bounds);
    if (scope_ != Scope::host_sums) return channel_.all_gather(view, bounds);
    host_.all_senders({SubgroupCall::Kind::all_gather, {}, view, bounds});
  }
  void all_to_all(ConstView send, Bounds bounds, View receive) override {
    require_bounds(send, bounds);
    if (receive.bytes() < slice_of(send, bounds, rank()).bytes() * (bounds.size() - 1)) {
      misuse("gave all_to_all too little room to receive in");
    }
    if (scope_ != Scope::host_sums) return channel_.all_to_all(send, bounds, receive);
    const View readable(const_cast<void*>(send.data), send.count, send.dtype);  // only read
    host_.all_senders({SubgroupCall::Kind::all_to_all, {}, readable, bounds, 1, receive});
  }

  void in_parts(const std::function<void(Exchange&)>& work) override {
    if (scope_ != Scope::bucket || late_ || host_.hosts() == 0) return work(*this);
    host_.hosts() == 1 ? run_on_stripes(work) : run_on_host_sums(work);
  }

  bool sum_in_place(Rounding rounding) override {
    if (host_.hosts() != 1 || scope_ != Scope::bucket || late_) return false;
    const bool suits =
        rounding == Rounding::none
            ? shape().sharded || squares_.wanted()  // or `all_reduce` is as good
            : shape().dtype == DType::f32 && shape().bounds.size() <= most_rounded_sources;
    if (!suits || !begin_within_host()) return false;
    host_.sum_on_one_host(shape(), scales_.common, rounding, squares_);
    return true;
  }

 private:
  using Work = std::function<void(Exchange&)>;

  /// What the wire is working on.
  enum class Scope : std::uint8_t {
    bucket,
    stripe,     ///< A stretch of each rank's slice.
    host_sums,  ///< Slices that have been summed within each host.
  };

  void run_on_stripes(const Work& work) {
    constexpr std::size_t cached_elements = std::size_t{1} << 15U;
    const BucketShape& whole = entry().shape;
    const std::size_t slices = whole.bounds.size() - 1;
    // Also in whole blocks of the built-in wires, which one of another alignment may wrap.
    const std::size_t length =
        round_up(std::max<std::size_t>(cached_elements / slices, 4096),
                 std::lcm(std::max<std::size_t>(schedule_.wire().traits().alignment, 1), 64U));
    for (std::size_t offset = 0; offset < whole.longest_slice(); offset += length) {
      stripe_.begin(whole);
      for (std::size_t r = 0; r < slices; ++r) {
        const std::size_t first = std::min(whole.bounds[r] + offset, whole.bounds[r + 1]);
        stripe_.add_slice(first, std::min(first + length, whole.bounds[r + 1]));
      }
      run_on_part(work, Scope::stripe, stripe_.shape());
      for (const auto& [piece, position, owner] : part_.segments) {
        if (!squares_.wanted() || owner != rank()) continue;
        squares_.add(piece.id, schedule_.gradients().view(piece));
      }
    }
    ++reads_;
  }

  void run_on_host_sums(const Work& work) {
    squares_.miss();
    if (!begin_within_host()) return work(*this);
    host_.sum_for_other_hosts(entry().shape, scales_.common);
    // This rank's parts replace their residuals. The others wait for a plan in which it sends them.
    if (memory().residuals()) {
      for (const Piece& piece : pieces()) {
        transfers_.push_back({memory().next_residual(piece), memory().residuals()->view(piece)});
      }
      submit();
    }
    const Scales whole = std::exchange(scales_, {1, 1, scales_.loss, scales_.feedback});
    for (std::size_t index = 0; index < host_.parts(); ++index) {
      const BucketShape part = host_.part(entry().shape, index);
      if (part.count > 0) run_on_part(work, Scope::host_sums, part);
    }
    scales_ = whole;
    host_.share_results(entry().shape);
  }

  void run_on_part(const Work& work, Scope scope, const BucketShape& part) {
    const std::size_t scratch_used = scratch_used_;
    const int reads = std::exchange(reads_, 0);
    scope_ = scope;
    part_ = part;
    work(*this);
    require_one_read();
    scope_ = Scope::bucket;
    scratch_used_ = scratch_used;
    reads_ = reads;
  }

  /// Collective. If it returns true, it has read the gradient, and the neighbours may read it.
  bool begin_within_host() {
    if (!host_.shares(bucket_, schedule_.plans_made(), entry().runs)) return false;
    ++reads_;
    write_in_place(scales_.local);
    host_.begin(entry().runs);
    return true;
  }

  void write_in_place(double scale) {
    for (const Piece& piece : pieces()) {
      if (deferred_.stays_on_its_stream(piece.id)) continue;
      const Transfer transfer = read(schedule_.gradients().view(piece), piece, scale);
      if (transfer.from.data != transfer.to.data || scale != 1) transfers_.push_back(transfer);
    }
    submit();
  }

  [[nodiscard]] const Schedule::Entry& entry() const noexcept { return schedule_[bucket_]; }
  [[nodiscard]] WireMemory& memory() const noexcept { return schedule_.wire_memory(); }

  void run_wire(std::size_t bucket, Scales scales, bool late) {
    bucket_ = bucket;
    scales_ = scales;
    late_ = late;
    scratch_used_ = 0;
    reads_ = 0;
    scope_ = Scope::bucket;
    schedule_.wire().reduce(*this);
    require_one_read();
  }

  [[nodiscard]] Transfer read(View to, const Piece& piece, double scale) const noexcept {
    if (scope_ == Scope::host_sums) return {to, schedule_.gradients().view(piece), scale};
    if (!late_) return scaled_copy(to, local_.source(piece), scale);
    const ConstView whole = local_.late_source(piece.id);
    return scaled_copy(to, whole.data ? whole.slice(piece.offset, piece.count) : whole, scale);
  }

  /// Writes all of `flat`: `source(to, piece)` is each piece's transfer, and the padding is zeros.
  template <class Source>
  void fill(View flat, Source source) {
    std::size_t written = 0;
    const auto pad_to = [&](std::size_t end) {
      if (end > written) transfers_.push_back(zeroing(flat.slice(written, end - written)));
    };
    for (const auto& [piece, position, owner] : shape().segments) {
      pad_to(position);
      append(source(flat.slice(position, piece.count), piece));
      written = position + piece.count;
    }
    pad_to(flat.count);
    submit();
  }

  /// Extends the last transfer if this one continues it, since a launch takes only so many.
  void append(const Transfer& next) {
    const auto continues = [](ConstView first, ConstView then) {
      return first.data != nullptr && first.dtype == then.dtype &&
             first.slice(first.count, 0).data == then.data;
    };
    if (Transfer* last = transfers_.empty() ? nullptr : &transfers_.back();
        last != nullptr && continues(last->to, next.to) && continues(last->from, next.from)) {
      last->to.count += next.to.count;
      last->from.count += next.from.count;
    } else {
      transfers_.push_back(next);
    }
  }

  void submit() {
    if (!transfers_.empty()) device().transfer(transfers_, stream());
    transfers_.clear();
  }

  void require_one_read() const {
    if (reads_ != 1) misuse("must read the gradient with exactly one call of in_place or gather");
  }
  void require_whole(const char* call) const {
    if (scope_ != Scope::bucket) misuse(cat("calls ", call, " within in_parts"));
  }
  void require_flat(ConstView flat, const char* call) const {
    if (flat.count != shape().count || !is_floating(flat.dtype)) {
      misuse(cat("must give ", call, " ", shape().count, " floating-point elements"));
    }
  }
  void require_feedback(ConstView flat) const {
    if (late_) misuse("uses a residual in a repair");
    if (!memory().residuals()) misuse("uses a residual, but its traits lack error_feedback");
    require_flat(flat, "a residual");
  }
  void require_state(ParamId id) const {
    if (id >= model_.size()) {
      misuse(cat("asked for the state of parameter ", id, ", but there are only ", model_.size()));
    }
  }
  void require_bounds(ConstView view, Bounds bounds) const {
    if (!bounds_fit(view, bounds, shape().ranks())) {
      misuse("must give bounds that ascend from 0 within the view, one more than there are ranks");
    }
  }
  [[noreturn]] void misuse(const std::string& what) const {
    throw UsageError(cat("bucket ", bucket_, ": the wire ", quote(schedule_.wire().traits().name),
                         " ", what, "."));
  }

  const Model& model_;
  Channel& channel_;
  Schedule& schedule_;
  const LocalGradients& local_;
  DeferredCopies& deferred_;
  SliceSquares& squares_;
  const Declaration& declared_;
  HostStage host_;
  BucketPart stripe_;
  Scope scope_ = Scope::bucket;
  BucketShape part_;
  std::vector<Transfer> transfers_;
  std::size_t bucket_ = 0;
  Scales scales_;
  bool late_ = false;
  std::size_t scratch_used_ = 0;
  int reads_ = 0;
};

}  // namespace gradsync::detail
