#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "gradsync/detail/comm/gradient_norm.hpp"
#include "gradsync/detail/comm/step_protocol.hpp"
#include "gradsync/detail/comm/stream_order.hpp"
#include "gradsync/detail/plan/gradient_check.hpp"
#include "gradsync/detail/sparse/keyed_row_log.hpp"
#include "gradsync/detail/sparse/pairwise_row_log.hpp"
#include "gradsync/detail/sparse/row_set.hpp"
#include "gradsync/version.hpp"

namespace gradsync::detail {

/// The steps of a `SparseReducer`, which has the contracts. A step ends with the step record, an
/// exchange of the row ids, and one all-reduce for each dtype.
class SparseStep final : public NormHolder {
 public:
  struct Table {
    std::unique_ptr<RowLog> log;
    std::size_t width;
    bool touched = false;  ///< By this rank, in this step.
    bool reduced = false;  ///< The next two hold a gradient.
    std::vector<std::int64_t> rows{};
    View values{};
  };

  SparseStep(std::vector<Parameter> tables, backend::Any backend, Reduction reduction,
             bool main_grad, WaitOptions wait)
      : channel_(std::move(backend), std::move(wait)),
        streams_(channel_.device(), channel_.stream()),
        reduction_(reduction),
        // The record's extra words have each rank's number of rows in each table.
        protocol_(channel_, reduction, {tables.size(), ranks(), tables.size() * ranks()}) {
    run_or_throw_on_all(channel_, [&] { take(std::move(tables), main_grad); });
    require_same(channel_, manifest_of({cat("a SparseReducer of gradsync ", GRADSYNC_VERSION),
                                        cat("the reduction ", name_of_reduction(reduction))}));
    require_same(channel_, manifest_of(model_));
    norm_.emplace(channel_, false, [this](std::vector<View>& views) {
      for (const Table& table : tables_) {
        if (table.reduced && table.values.count > 0) views.push_back(table.values);
      }
    });
  }
  ~SparseStep() {
    if (open_) channel_.leave("its SparseReducer was destroyed in mid-step");
    if (std::uncaught_exceptions() > exceptions_) {
      channel_.leave("an exception destroyed its SparseReducer");
    }
  }

  void add(ParamId id, std::span<const std::int64_t> rows, ConstView values, Stream stream) {
    check_contribution(id, rows, values);
    open(stream);
    tables_[id].log->append(rows, values, stream);
    tables_[id].touched = true;
  }

  void set_weight(double weight) {
    channel_.throw_if_failed();
    declared_.set_weight(weight, reduction_);
  }

  void set_loss_scale(double scale) {
    channel_.throw_if_failed();
    Declaration::check_loss_scale(scale);
    if (carried_ && scale != 1) refuse_to_carry(*carried_, "a loss scale");
    declared_.loss_scale = scale;
  }

  void with_norm(const char* call, Stream stream,
                 const std::function<void(GradientNorm&)>& work) override {
    channel_.throw_if_failed();
    norm_->require_result(call);
    streams_.communicate(stream, [&] { work(*norm_); });
  }

  void clear(Stream stream) {
    channel_.throw_if_failed();
    streams_.hand_to(stream);
    for (Table& table : tables_) {
      table.log->clear();
      table.touched = table.reduced = false;
    }
    carried_.reset();
    norm_->forget_result();
  }

  const StepReport& finish(Stream stream, Ending ending) {
    channel_.throw_if_failed();
    declared_.finish_began = Clock::now();
    declared_.ending = ending;
    if (ending == Ending::normal) open(stream);
    if (!declared_.contributes()) clear(stream);
    Scales scales;
    std::size_t bytes = 0;
    channel_.fail_if_throws([&] {
      streams_.hand_to(stream);
      streams_.hand_to(channel_.stream());
      scales = protocol_.agree_on_scales(declared_);
      channel_.label({"the sparse gradients", declared_.step});
      decide_outcome();
      if (report_.outcome == Outcome::reduced) bytes = agree_on_rows();
    });
    make_room(bytes);
    channel_.fail_if_throws([&] {
      if (report_.outcome == Outcome::reduced) {
        reduce(scales);
        const double loss_scale = protocol_.loss_scale();
        norm_->finish(1 / loss_scale, loss_scale != 1);
      } else {
        norm_->drop(report_.outcome);
      }
      streams_.hand_to(stream);
    });
    for (Table& table : tables_) {
      table.log->clear();
      table.touched = false;
    }
    report_.exposed = Clock::now() - declared_.finish_began;
    declared_.next_step();
    open_ = false;
    carried_.reset();
    return report_;
  }

  [[nodiscard]] const Channel& channel() const noexcept { return channel_; }
  [[nodiscard]] int last_rank_with_data() const noexcept { return protocol_.last_rank_with_data(); }

  [[nodiscard]] const Table& table(ParamId id, const char* call) const {
    channel_.throw_if_failed();
    if (id >= tables_.size()) {
      throw UsageError(
          cat(call, " was given table ", id, ", but there are only ", tables_.size(), " tables."));
    }
    return tables_[id];
  }

  [[nodiscard]] Owner storage() const noexcept { return matrices_; }
  [[nodiscard]] std::span<const Parameter> parameters() const noexcept {
    return model_.parameters();
  }

 private:
  void take(std::vector<Parameter> tables, bool main_grad) {
    std::vector<DType> accumulation;
    for (const Parameter& table : tables) {
      if (table.shape.empty()) refuse<UsageError>(table, "is a scalar, so it has no rows.");
      if (table.gradient != nullptr || table.block_offset) {
        refuse<UsageError>(table, "has dense gradient memory, which a SparseReducer cannot use.");
      }
      accumulation.push_back(main_grad && size_of(table.dtype) == 2 ? DType::f32 : table.dtype);
    }
    model_ = Model(std::move(tables), std::move(accumulation), channel_.device().memory());
    sums_ = channel_.device().make_row_sums(channel_.stream());
    for (ParamId id = 0; id < model_.size(); ++id) {
      const std::size_t width = height(id) == 0 ? 0 : model_.count(id) / height(id);
      tables_.push_back({make_log(width, model_.accumulation()[id]), width});
    }
  }

  [[nodiscard]] std::unique_ptr<RowLog> make_log(std::size_t width, DType dtype) {
    if (sums_) return std::make_unique<KeyedRowLog>(channel_.device(), *sums_, width, dtype);
    return std::make_unique<PairwiseRowLog>(channel_.device(), width, dtype);
  }

  [[nodiscard]] std::size_t height(ParamId id) const noexcept {
    return static_cast<std::size_t>(model_[id].shape.front());
  }
  [[nodiscard]] std::size_t ranks() const noexcept {
    return static_cast<std::size_t>(channel_.size());
  }

  template <class... Words>
  [[noreturn, gnu::cold]] void misuse(ParamId id, const Words&... words) const {
    throw_misuse(declared_.step, channel_.rank(), model_[id], {words...});
  }

  void check_contribution(ParamId id, std::span<const std::int64_t> rows, ConstView values) const {
    const std::size_t width = table(id, "add").width;
    for (const std::int64_t row : rows) {
      if (row < 0 || std::cmp_greater_equal(row, height(id))) {
        misuse(id, "has ", height(id), " rows, but was given a gradient for row ", row, ".");
      }
    }
    if (values.count != rows.size() * width) {
      misuse(id, "has rows of ", width, " elements, but was given ", values.count, " values for ",
             rows.size(), " rows.");
    }
    if (values.count == 0) return;
    if (const std::string fault = fault_of_values(model_, id, values); !fault.empty()) {
      misuse(id, fault);
    }
  }

  // A gradient that was not cleared becomes a contribution. That is right for a mean, since all
  // ranks hold the same one.
  void open(Stream stream) {
    streams_.hand_to(stream);
    for (ParamId id = 0; !open_ && id < tables_.size(); ++id) {
      Table& table = tables_[id];
      if (!table.reduced) continue;
      if (reduction_ == Reduction::sum) refuse_to_carry(id, "a sum");
      if (declared_.loss_scale != 1) refuse_to_carry(id, "a loss scale");
      table.log->append(table.rows, table.values, stream);
      table.touched = true;
      table.reduced = false;
      carried_ = id;
    }
    norm_->forget_result();
    open_ = true;
  }

  [[noreturn]] void refuse_to_carry(ParamId id, const char* obstacle) const {
    misuse(id, "still has the last step's gradient, which cannot carry over with ", obstacle,
           ". Call clear first.");
  }

  [[nodiscard]] std::span<std::uint64_t> row_counts(StepRecord& record, ParamId id) const noexcept {
    return record.extra().subspan(id * ranks(), ranks());
  }

  void decide_outcome() {
    StepRecord& mine = protocol_.begin_record(declared_);
    for (ParamId id = 0; id < tables_.size(); ++id) {
      row_counts(mine, id)[static_cast<std::size_t>(channel_.rank())] =
          tables_[id].log->count_rows(channel_.stream());
      mine[StepRecord::used].set(id, tables_[id].touched);
    }
    protocol_.decide(declared_, report_);
    report_.bytes_sent = 0;
    report_.unused.clear();
  }

  /// Calls `visit(id, set, its words)` for each table.
  template <class Visit>
  void for_each_row_set(Visit visit) {
    std::size_t first = 0;
    for (ParamId id = 0; id < tables_.size(); ++id) {
      RowSet set(height(id), row_counts(protocol_.combined(), id), channel_.rank());
      if (words_.size() < first + set.words()) words_.resize(first + set.words());
      visit(id, set, std::span(words_).subspan(first, set.words()));
      first += set.words();
    }
  }

  [[nodiscard]] std::size_t matrix_bytes(ParamId id) const noexcept {
    const Table& table = tables_[id];
    return round_up(table.rows.size() * table.width * size_of(model_.accumulation()[id]), 64);
  }

  /// Returns the bytes that the tables' compact matrices need.
  std::size_t agree_on_rows() {
    words_.clear();
    for_each_row_set([&](ParamId id, RowSet& set, std::span<std::uint64_t> words) {
      tables_[id].log->put_rows(set, words);
    });
    channel_.combine_bits(words_);
    const std::size_t sent = words_.size() * sizeof(std::uint64_t);
    report_.bytes_sent = 2 * (sent - (sent / ranks()));
    std::size_t bytes = 0;
    for_each_row_set([&](ParamId id, const RowSet& set, std::span<std::uint64_t> words) {
      set.list(words, tables_[id].rows);
      bytes += matrix_bytes(id);
    });
    return std::max<std::size_t>(bytes, 1);
  }

  /// Collective. A `ResourceError` reaches every rank, and leaves the step open.
  void make_room(std::size_t bytes) {
    if (bytes <= capacity_) return;
    matrices_.reset();
    capacity_ = 0;
    const std::size_t capacity = bytes + (bytes / 4);  // the next step touches other rows
    matrices_ = allocate_together(channel_, capacity);
    capacity_ = capacity;
  }

  void reduce(Scales scales) {
    const std::size_t sent_before = channel_.total_bytes_sent();
    auto* next = static_cast<std::byte*>(matrices_.get());
    for (ParamId id = 0; id < tables_.size(); ++id) {
      Table& table = tables_[id];
      table.values = {next, table.rows.size() * table.width, model_.accumulation()[id],
                      model_.memory()};
      table.log->spread(table.values, table.rows, scales.local, channel_.stream());
      table.reduced = protocol_.combined()[StepRecord::used][id];
      if (!table.reduced) report_.unused.push_back(id);
      next += matrix_bytes(id);
    }
    for (const DType dtype : {DType::f32, DType::f64, DType::f16, DType::bf16}) {
      views_.clear();
      for (const Table& table : tables_) {
        if (table.values.dtype == dtype && table.values.count > 0) views_.push_back(table.values);
      }
      if (!views_.empty()) channel_.all_reduce(views_, protocol_.final_scale(scales));
    }
    report_.bytes_sent += channel_.total_bytes_sent() - sent_before;
  }

  Channel channel_;
  StreamOrder streams_;
  Reduction reduction_;
  StepProtocol protocol_;
  Declaration declared_;
  Model model_;
  std::vector<Table> tables_;
  std::unique_ptr<RowSums> sums_;  ///< After `tables_`, whose logs need it destroyed first.
  Buffer matrices_;
  std::size_t capacity_ = 0;
  std::optional<GradientNorm> norm_;  ///< Made once the ranks are known to agree.
  bool open_ = false;
  std::optional<ParamId> carried_;  ///< A table whose last gradient is part of this step.
  int exceptions_ = std::uncaught_exceptions();
  StepReport report_;
  std::vector<std::uint64_t> words_;
  std::vector<View> views_;
};

}  // namespace gradsync::detail
