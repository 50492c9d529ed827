#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "gradsync/core/options.hpp"
#include "gradsync/core/report.hpp"
#include "gradsync/detail/comm/companion.hpp"
#include "gradsync/detail/sparse/keyed_row_log.hpp"
#include "gradsync/detail/sparse/pairwise_row_log.hpp"
#include "gradsync/detail/sparse/row_set.hpp"
#include "gradsync/version.hpp"

namespace gradsync::detail {

/// The body of `SparseReducer`, which has the contracts. A step ends with two exchanges on the
/// control channel, the record and then the row ids, and one all-reduce for each dtype.
class SparseStep : public Companion {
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
      : Companion(std::move(backend), std::move(wait)), reduction_(reduction) {
    together(channel_, [&] { take(std::move(tables), main_grad); });
    const char* name = reduction == Reduction::sum    ? "sum"
                       : reduction == Reduction::mean ? "mean"
                                                      : "weighted_mean";
    require_same(channel_, manifest_of({cat("a SparseReducer of gradsync ", GRADSYNC_VERSION),
                                        cat("the reduction ", name)}));
    require_same(channel_, manifest_of(model_));
  }
  ~SparseStep() {
    if (open_) channel_.leave("its SparseReducer was destroyed in mid-step");
    tell_peers_if_unwinding("an exception destroyed its SparseReducer");
  }

  void add(ParamId id, std::span<const std::int64_t> rows, ConstView values, Stream stream) {
    check_contribution(id, rows, values);
    open(stream);
    tables_[id].log->append(rows, values, stream);
    tables_[id].touched = true;
  }

  void set_weight(double weight) {
    channel_.throw_if_failed();
    if (!(weight >= 0 && weight <= 1e300)) {
      throw UsageError(cat("a weight must be finite and not negative, and ", weight, " is not."));
    }
    if (reduction_ != Reduction::weighted_mean && weight != 0 && weight != 1) {
      throw UsageError(
          cat("a weight of ", weight, " needs Reduction::weighted_mean in the options."));
    }
    weight_ = weight;
  }

  void clear(Stream stream) {
    channel_.throw_if_failed();
    streams_.move_home(stream);
    for (Table& table : tables_) {
      table.log->clear();
      table.touched = table.reduced = false;
    }
  }

  const StepReport& finish(Stream stream, bool abandon) {
    channel_.throw_if_failed();
    const auto began = Clock::now();
    if (!abandon) open(stream);
    if (abandon || weight_ == 0) clear(stream);
    channel_.begin({"the sparse gradients", step_});
    std::size_t bytes = 0;
    or_fail([&] {
      streams_.move_home(stream);
      streams_.move_home(channel_.stream());
      combine_records(abandon);
      if (report_.outcome == Outcome::reduced) bytes = agree_on_rows();
    });
    make_room(bytes);
    or_fail([&] {
      if (report_.outcome == Outcome::reduced) reduce();
      streams_.move_home(stream);
    });
    for (Table& table : tables_) {
      table.log->clear();
      table.touched = false;
    }
    report_.step = step_++;
    report_.exposed = Clock::now() - began;
    weight_ = 1;
    open_ = false;
    return report_;
  }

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
      if (table.gradient != nullptr) {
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
    const std::string& name = model_[id].name;
    throw UsageError(
        cat("step ", step_, " on rank ", channel_.rank(), ": ", quote(name), " ", words...),
        {step_, {channel_.rank()}, {name}});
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
    if (values.count > 0 && values.dtype != model_.dtype(id) &&
        values.dtype != model_.accumulation()[id]) {
      misuse(id, "is ", name_of(model_.dtype(id)), ", but its gradient is ", name_of(values.dtype),
             ".");
    }
    const std::string obstacle = obstacle_to_using(values, model_.memory());
    if (!obstacle.empty()) misuse(id, "was given a gradient at ", obstacle, ".");
  }

  // A gradient that was not cleared becomes a contribution. That is right for a mean, since all
  // ranks hold the same one.
  void open(Stream stream) {
    streams_.move_home(stream);
    for (ParamId id = 0; !open_ && id < tables_.size(); ++id) {
      Table& table = tables_[id];
      if (!table.reduced) continue;
      if (reduction_ == Reduction::sum) {
        misuse(id, "still has the last step's gradient, which cannot carry over with a sum. Call ",
               "clear first.");
      }
      table.log->append(table.rows, table.values, stream);
      table.touched = true;
      table.reduced = false;
    }
    open_ = true;
  }

  // Each part of the record has a word for each rank: its weight, whether it abandons, and its
  // number of rows in each table. A bit for each table that was touched follows.
  [[nodiscard]] std::span<std::uint64_t> part(std::size_t index) noexcept {
    return std::span(record_).subspan(index * ranks(), ranks());
  }
  [[nodiscard]] std::span<std::uint64_t> counts(ParamId id) noexcept { return part(2 + id); }
  [[nodiscard]] Bits used() noexcept {
    return Bits(std::span(record_).subspan((2 + tables_.size()) * ranks()));
  }

  void combine_records(bool abandon) {
    const auto rank = static_cast<std::size_t>(channel_.rank());
    record_.assign(((2 + tables_.size()) * ranks()) + Bits::words_for(tables_.size()), 0);
    part(0)[rank] = same_bits<std::uint64_t>(weight_);
    part(1)[rank] = abandon ? 1 : 0;
    for (ParamId id = 0; id < tables_.size(); ++id) {
      counts(id)[rank] = tables_[id].log->count_rows(channel_.stream());
      used().set(id, tables_[id].touched);
    }
    channel_.combine_bits(record_);

    report_.total_weight = largest_weight_ = 0;
    report_.bytes_sent = 0;
    report_.unused.clear();
    report_.abandoned_by.clear();
    for (std::size_t r = 0; r < ranks(); ++r) {
      report_.total_weight += same_bits<double>(part(0)[r]);
      largest_weight_ = std::max(largest_weight_, same_bits<double>(part(0)[r]));
      if (part(1)[r] != 0) report_.abandoned_by.push_back(static_cast<int>(r));
    }
    report_.outcome = !report_.abandoned_by.empty() ? Outcome::abandoned
                      : report_.total_weight == 0   ? Outcome::no_weight
                                                    : Outcome::reduced;
  }

  /// Calls `visit(id, set, its words)` for each table.
  template <class Visit>
  void for_each_row_set(Visit visit) {
    std::size_t first = 0;
    for (ParamId id = 0; id < tables_.size(); ++id) {
      RowSet set(height(id), counts(id), channel_.rank());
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

  void reduce() {
    // No factor is above 1, so no weight can overflow 16 bits.
    const double common = reduction_ == Reduction::sum ? 1 : largest_weight_ / report_.total_weight;
    auto* next = static_cast<std::byte*>(matrices_.get());
    for (ParamId id = 0; id < tables_.size(); ++id) {
      Table& table = tables_[id];
      table.values = {next, table.rows.size() * table.width, model_.accumulation()[id],
                      model_.memory()};
      table.log->spread(table.values, table.rows, weight_ / largest_weight_, channel_.stream());
      table.reduced = used()[id];
      if (!table.reduced) report_.unused.push_back(id);
      next += matrix_bytes(id);
    }
    for (const DType dtype : {DType::f32, DType::f64, DType::f16, DType::bf16}) {
      views_.clear();
      for (const Table& table : tables_) {
        if (table.values.dtype == dtype && table.values.count > 0) views_.push_back(table.values);
      }
      if (!views_.empty()) channel_.all_reduce(views_, common);
    }
    report_.bytes_sent += channel_.take_bytes();
  }

  Reduction reduction_;
  Model model_;
  std::vector<Table> tables_;
  std::unique_ptr<RowSums> sums_;  ///< After `tables_`, whose logs need it destroyed first.
  Buffer matrices_;
  std::size_t capacity_ = 0;
  std::uint64_t step_ = 0;
  bool open_ = false;
  double weight_ = 1;
  double largest_weight_ = 0;
  StepReport report_;
  std::vector<std::uint64_t> record_;
  std::vector<std::uint64_t> words_;
  std::vector<View> views_;
};

}  // namespace gradsync::detail
