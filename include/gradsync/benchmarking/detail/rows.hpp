#pragma once

// Turns the flags into the rows of the table.

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "gradsync/benchmarking/detail/flags.hpp"
#include "gradsync/benchmarking/detail/units.hpp"

namespace gradsync::detail::bench {

using Model = std::shared_ptr<const std::vector<Parameter>>;

inline constexpr std::array setting_names{"backend",   "dtype", "bucketing", "bucket",
                                          "precision", "wire",  "unused",    "way"};

/// What one row times.
struct Row {
  std::string backend{}, dtype{}, bucketing{}, precision{}, wire{}, unused{}, way{};
  std::size_t bucket = 0;    ///< 0 if the bucketing has sizes of its own.
  std::size_t workload = 0;  ///< Rows with the same number compete for the best.
  Model model{};
  std::size_t elements = 0;
  std::size_t bytes = 0;  ///< Of the gradients, in `dtype`.

  /// In the order of `setting_names`.
  [[nodiscard]] std::array<std::string, setting_names.size()> settings() const {
    return {backend,   dtype,
            bucketing, bucket == 0 ? "-" : bytes_text(bucket),
            precision, wire.empty() ? "-" : wire,
            unused,    way};
  }

  /// Its name in Google Benchmark.
  [[nodiscard]] std::string name() const {
    return cat(bytes, "/", backend, "/", dtype, "/", bucketing, "/", bucket, "/", precision, "/",
               wire.empty() ? "-" : wire, "/", unused, "/", way);
  }

  [[nodiscard]] bucketing::Any make_bucketing(const Choices& choices) const {
    const std::size_t first = std::min(bucket, bucketing::BySize().first_bytes);
    return choices.bucketings[bucketing].make({.cap_bytes = bucket, .first_bytes = first});
  }

  [[nodiscard]] precision::Any make_precision(const Choices& choices) const {
    precision::Any policy = choices.precisions[precision].make();
    if (!wire.empty()) policy.wire = choices.wires[wire].make();
    return policy;
  }
};

inline std::size_t elements_of(const Model& model) {
  std::size_t elements = 0;
  for (const Parameter& parameter : *model) elements += parameter.count();
  return elements;
}

/// A matrix that is as square as a power of two allows, since some wires compress only matrices.
inline Model one_tensor(std::size_t count) {
  const int half_of_the_bits = static_cast<int>(std::bit_width(count) - 1) / 2;
  const auto rows = std::int64_t{1} << std::min(half_of_the_bits, std::countr_zero(count));
  return std::make_shared<std::vector<Parameter>>(
      1, Parameter{"gradient", {rows, static_cast<std::int64_t>(count) / rows}});
}

inline std::vector<std::size_t> sizes_of(const Flags& flags) {
  if (!flags.sizes.empty()) return flags.sizes;
  if (!flags.sweep) return {16U << 10U, 1U << 20U, 100U << 20U};
  std::vector<std::size_t> sizes;
  for (unsigned power = 10; power <= 30; power += 2) sizes.push_back(std::size_t{1} << power);
  return sizes;
}

/// A model's sweep always has the default, and ends with the first size that holds all its `bytes`.
inline std::vector<std::size_t> buckets_of(const Flags& flags, std::size_t bytes) {
  if (!flags.buckets.empty()) return flags.buckets;
  std::vector<std::size_t> sizes{bucketing::BySize().cap_bytes};
  if (!flags.sweep || flags.model.empty()) return sizes;
  for (unsigned power = 18; power <= 28; ++power) {
    sizes.push_back(std::size_t{1} << power);
    if (sizes.back() >= bytes) break;
  }
  std::sort(sizes.begin(), sizes.end());
  return sizes;
}

/// Every combination of the chosen values. `model` is null if the rows are sizes.
inline std::vector<Row> rows_of(const Choices& choices, const Flags& flags, const Model& model) {
  constexpr std::size_t most_rows = 10'000;
  const std::vector<std::size_t> sizes = model ? std::vector<std::size_t>(1) : sizes_of(flags);
  std::vector<Row> rows(sizes.size());
  for (std::size_t i = 0; i < rows.size(); ++i) rows[i].workload = i;
  const auto vary = [&](auto member, auto values_for) {
    std::vector<Row> more;
    for (const Row& row : rows) {
      for (const auto& value : values_for(row)) more.emplace_back(row).*member = value;
      if (more.size() > most_rows) {
        throw UsageError(cat("these flags give more than the limit of ", most_rows, " rows."));
      }
    }
    rows = std::move(more);
  };
  const auto vary_as_chosen = [&](std::string Row::* member, const char* flag) {
    vary(member, [&](const Row& row) {
      const bool own_wire = member == &Row::wire && !choices.precisions[row.precision].takes_wire;
      return own_wire ? std::vector<std::string>(1) : flags.chosen.at(flag);
    });
  };

  vary_as_chosen(&Row::dtype, "dtype");
  for (Row& row : rows) {
    const std::size_t element = size_of(choices.dtypes[row.dtype]);
    row.model = model ? model : one_tensor(sizes[row.workload] / element);
    row.elements = elements_of(row.model);
    row.bytes = row.elements * element;
  }
  vary_as_chosen(&Row::backend, "backend");
  vary_as_chosen(&Row::precision, "precision");
  vary_as_chosen(&Row::wire, "wire");
  vary_as_chosen(&Row::unused, "unused");
  vary_as_chosen(&Row::way, "way");
  vary_as_chosen(&Row::bucketing, "bucketing");
  vary(&Row::bucket, [&](const Row& row) {
    const bool sized = choices.bucketings[row.bucketing].takes_size;
    return sized ? buckets_of(flags, std::max(row.bytes, 4 * row.elements))
                 : std::vector<std::size_t>(1);
  });
  return rows;
}

}  // namespace gradsync::detail::bench
