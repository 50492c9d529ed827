#pragma once

// What the ranks of a job that loses ranks have seen, and an independent judge of it.

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <gradsync/core/errors.hpp>
#include <gradsync/elastic/change.hpp>
#include <map>
#include <string>
#include <vector>

namespace elastic_test {

using namespace gradsync;
using gradsync::detail::cat;
using Ranks = std::vector<int>;

/// The model is square matrices. The last of them never gets a gradient.
inline constexpr std::int64_t side = 8;
inline constexpr std::size_t elements = side * side;
inline constexpr std::size_t trained = 2;
inline constexpr std::size_t tensors = trained + 1;
/// A rank's state is all weights, then the moments of the trained ones, then a count of updates.
inline constexpr std::size_t moments_at = tensors * elements;
inline constexpr std::size_t updates_at = moments_at + (trained * elements);

/// Its rows are equal, so a factor of rank 1 carries it without loss.
inline float local_gradient(int rank, std::uint64_t step, std::size_t id, std::size_t i) {
  return static_cast<float>((std::uint64_t{1} << rank) * (1 + (step % 3)) + id + (i % 4));
}

/// How a step ended on one rank.
struct Record {
  std::uint64_t step = 0;
  bool counted = false;
  Ranks ranks{};
  std::vector<float> state{};  ///< After the update.
};

/// One life of one rank.
struct History {
  int rank = 0;
  std::vector<Record> steps{};
  std::vector<MembershipChange> changes{};
  std::vector<float> last_state{};
  std::exception_ptr error{};

  [[nodiscard]] std::ptrdiff_t dropped() const {
    return std::ranges::count(steps, false, &Record::counted);
  }

  /// The text of its error if that has this type, and otherwise a remark in brackets.
  template <class ErrorType = std::exception>
  [[nodiscard]] std::string ending() const {
    if (!error) return "";
    try {
      std::rethrow_exception(error);
    } catch (const ErrorType& expected) {
      return expected.what();
    } catch (...) {
      return "(an error of another type)";
    }
  }
};

/// How a job differs from the plain one.
struct Expectation {
  double tolerance = 1e-4;
  bool sums_steps = false;  ///< As `support::Summing` does.
  std::uint64_t first_step = 0;
};

/// The job in float64: momentum SGD from weights of 1, which are rank 0's.
class Reference {
 public:
  explicit Reference(Expectation expectation) : expectation_(expectation) {
    std::fill_n(state_.begin(), moments_at, 1);
    sums_.fill(100);
  }

  void update(std::uint64_t step, const Ranks& ranks) {
    for (std::size_t i = 0; i < trained * elements; ++i) {
      double mean = 0;
      for (const int rank : ranks) mean += local_gradient(rank, step, i / elements, i % elements);
      mean /= static_cast<double>(ranks.size());
      if (expectation_.sums_steps) mean = sums_[i] += mean;
      state_[moments_at + i] = (state_[moments_at + i] / 2) + mean;
      state_[i] -= state_[moments_at + i] / 8;
    }
    ++state_[updates_at];
  }

  [[nodiscard]] std::string difference(const std::vector<float>& state) const {
    for (std::size_t i = 0; i < state_.size(); ++i) {
      if (!(std::abs(state.at(i) - state_[i]) <=
            expectation_.tolerance * (1 + std::abs(state_[i]))))
        return cat("element ", i, " is ", state[i], ", not ", state_[i]);
    }
    return "";
  }

 private:
  Expectation expectation_;
  std::array<double, updates_at + 1> state_{};
  std::array<double, trained * elements> sums_{};
};

/// The first way in which these lives are not those of one job that was trained as the reference
/// is. Empty if there is none.
inline std::string fault_in(const std::vector<History>& lives, Expectation expectation = {}) {
  std::map<std::uint64_t, const Record*> job;
  for (const History& life : lives) {
    for (std::size_t i = 0; i < life.steps.size(); ++i) {
      const Record& own = life.steps[i];
      const Record& first = *job.try_emplace(own.step, &own).first->second;
      const auto fault = [&](const char* what) {
        return cat("rank ", life.rank, " in step ", own.step, " ", what);
      };
      if (own.step != life.steps[0].step + i) return fault("has left out or repeated a step");
      if (own.counted != first.counted) return fault("has another outcome than a peer");
      if (own.counted && own.ranks != first.ranks) return fault("has other ranks than a peer");
      if (own.state != first.state) return fault("has other bits than a peer");
    }
    if (!life.steps.empty() && life.last_state != life.steps.back().state)
      return cat("rank ", life.rank, " has changed its state after its last step");
  }
  Reference reference(expectation);
  std::uint64_t next = expectation.first_step;
  for (const auto& [step, record] : job) {
    if (step != next++) return cat("no rank has ended the step before ", step);
    if (record->counted) reference.update(step, record->ranks);
    const std::string difference = reference.difference(record->state);
    if (!difference.empty()) return cat("after step ", step, " ", difference);
  }
  return job.empty() ? "no rank has ended a step" : "";
}

}  // namespace elastic_test
