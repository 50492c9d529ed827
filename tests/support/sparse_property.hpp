#pragma once

#include <array>
#include <cmath>
#include <gradsync/sparse.hpp>
#include <map>
#include <optional>

#include "support/companions.hpp"

namespace support {

/// One rank of a run in which each rank adds random rows, judged against float64 sums in a map.
class SparseRun {
 public:
  SparseRun(const Connect& connect, std::uint64_t seed, std::vector<Stream> streams)
      : seed_(seed),
        streams_(std::move(streams)),
        options_{.reduction = static_cast<Reduction>(seed % 3), .main_grad = seed % 2 == 0},
        bench_(connect),
        // The ids of the first table travel as a bitmap, and those of the second as a list.
        reducer_({{"small", {70, 3}, static_cast<DType>(seed % 4)},
                  {"huge", {std::int64_t{1} << 36U, 2, 2}, DType::f32},
                  {"rare", {500}, DType::bf16},
                  {"no columns", {9, 0}, DType::f64}},
                 connect(), options_) {}

  void run(std::size_t steps) {
    for (step_ = 0; step_ < steps; ++step_) {
      INFO("seed ", seed_, ", step ", step_, ", rank ", reducer_.rank(), " of ", reducer_.size());
      const Pass mine = pass_of(reducer_.rank());
      reducer_.set_weight(mine.weight);
      for (const Addition& addition : mine.additions) {
        const Stream stream = streams_[addition.rows.size() % streams_.size()];
        const View values = bench_.allocate(addition.values.count(), addition.values.dtype);
        bench_.produce(values, addition.values, stream);
        reducer_.add(addition.id, addition.rows, values, stream);
      }
      judge(mine.abandons ? reducer_.abandon(streams_[0]) : reducer_.finish(streams_[0]));
      if (options_.reduction == Reduction::sum || step_ % 4 != 2) {
        reducer_.clear(streams_[0]);
        expected_ = {};
      }
    }
  }

 private:
  struct Addition {
    ParamId id;
    std::vector<std::int64_t> rows;
    Numbers values;
  };
  struct Pass {
    std::vector<Addition> additions;
    double weight = 1;
    bool abandons = false;
  };
  struct Sum {
    double value = 0;
    double magnitude = 0;
  };
  using Table = std::map<std::int64_t, std::array<Sum, 4>>;

  [[nodiscard]] std::size_t width(ParamId id) const {
    const Parameter& table = reducer_.parameters()[id];
    return table.count() / static_cast<std::size_t>(table.shape[0]);
  }

  [[nodiscard]] DType accumulation(ParamId id) const {
    const DType dtype = reducer_.parameters()[id].dtype;
    return options_.main_grad && dtype != DType::f64 ? DType::f32 : dtype;
  }

  [[nodiscard]] Pass pass_of(int rank) const {
    Random random(seed_, static_cast<std::uint64_t>(rank), step_);
    Pass pass;
    for (std::size_t left = random.below(9); left > 0; --left) {
      const ParamId id = random.chance(85) ? random.below(2) : 2 + random.below(2);
      const auto height = static_cast<std::size_t>(reducer_.parameters()[id].shape[0]);
      std::vector<std::int64_t> rows(random.chance(10) ? 0 : random.below(40));
      for (std::int64_t& row : rows) {
        const std::size_t popular = random.chance(50) ? random.below(3) : height - 1;
        row = static_cast<std::int64_t>(random.chance(40) ? popular : random.below(height));
      }
      const DType dtype = random.chance(70) ? reducer_.parameters()[id].dtype : accumulation(id);
      pass.additions.push_back(
          {id, rows, random_numbers(rows.size() * width(id), dtype, random.next())});
    }
    if (options_.reduction == Reduction::weighted_mean) {
      pass.weight = 1 + static_cast<double>(random.below(50));
    }
    if (random.chance(12) || step_ == 5) pass.weight = 0;
    pass.abandons = step_ == 8 && rank == reducer_.size() - 1;
    return pass;
  }

  void expect(const Addition& addition, double share) {
    std::optional<Table>& table = expected_[addition.id];
    if (!table) table.emplace();
    std::size_t next = 0;
    for (const std::int64_t row : addition.rows) {
      std::array<Sum, 4>& sums = (*table)[row];
      for (std::size_t column = 0; column < width(addition.id); ++column) {
        const double term = share * addition.values[next++];
        sums[column] = {sums[column].value + term, sums[column].magnitude + std::abs(term)};
      }
    }
  }

  void judge(const StepReport& report) {
    std::vector<Pass> passes;
    double total = 0;
    for (int rank = 0; rank < reducer_.size(); ++rank) {
      passes.push_back(pass_of(rank));
      total += passes.back().weight;
    }
    for (const Pass& pass : passes) {
      if (pass.weight == 0) continue;
      const double share = options_.reduction == Reduction::sum ? 1 : pass.weight / total;
      for (const Addition& addition : pass.additions) expect(addition, share);
    }
    Outcome outcome = total == 0 ? Outcome::no_weight : Outcome::reduced;
    if (passes.back().abandons) {
      outcome = Outcome::abandoned;
      CHECK((report.abandoned_by == std::vector{reducer_.size() - 1}));
    }
    if (outcome != Outcome::reduced) expected_ = {};
    CHECK(report.step == step_);
    CHECK(report.outcome == outcome);
    CHECK(report.total_weight == total);

    std::vector<ParamId> unused;
    for (ParamId id = 0; id < expected_.size(); ++id) {
      CHECK(reducer_.has_gradient(id) == expected_[id].has_value());
      if (!expected_[id] && outcome == Outcome::reduced) unused.push_back(id);
      compare(id, expected_[id].value_or(Table()));
    }
    CHECK((report.unused == unused));
  }

  void compare(ParamId id, const Table& expected) {
    CAPTURE(id);
    const SparseGradient gradient = reducer_.gradient(id);
    const Numbers got = bench_.read(gradient.values, streams_[0]);
    CHECK(bench_.same_on_all_ranks(got));
    std::vector<std::int64_t> rows;
    for (const auto& entry : expected) rows.push_back(entry.first);
    CHECK(std::ranges::equal(gradient.rows, rows));
    CHECK(got.count() == rows.size() * width(id));
    if (got.count() == 0 || got.count() != rows.size() * width(id)) return;
    CHECK(got.dtype == accumulation(id));

    double worst = 0;  // in roundings of the terms' total size
    std::size_t next = 0;
    for (const auto& [row, sums] : expected) {
      for (std::size_t column = 0; column < width(id); ++column) {
        const double unit = half_ulp(got.dtype) * (sums[column].magnitude + 0x1p-14);
        const double error = std::abs(got[next++] - sums[column].value) / unit;
        if (!(error <= worst)) worst = std::isnan(error) ? 1e9 : error;
      }
    }
    CHECK(worst <= 8);
  }

  std::uint64_t seed_;
  std::vector<Stream> streams_;
  SparseOptions options_;
  Workbench bench_;
  SparseReducer reducer_;
  std::size_t step_ = 0;
  std::array<std::optional<Table>, 4> expected_;
};

}  // namespace support
