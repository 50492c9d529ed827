#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <mutex>
#include <string>
#include <utility>

#include "gradsync/testing/backend.hpp"
#include "gradsync/testing/detail/wire_trial.hpp"

namespace gradsync {
namespace testing {

/// Returns a new instance of a precision policy. Threads may call it at the same time.
using MakePrecision = std::function<precision::Any()>;

/// How close a wire claims to come.
struct Accuracy {
  /// The error of a parameter's gradient, relative to its norm. bf16 gradients alone need 0.008.
  double tolerance = 0.01;
  /// With error feedback, the tolerance is for the average of this many equal steps.
  std::size_t steps = 16;
  Seconds deadline{60};  ///< For each wait.
  /// Also tries matrices, and requires that runs repeat, and that dropped steps, NaNs, new plans
  /// and restoring leave later steps the same bits. A wire that has `settings` or state, or sets
  /// `repairs`, `fixed_buckets` or `whole_tensors`, is always checked so.
  bool strict = false;
};

}  // namespace testing

namespace detail {

/// The rules of a precision policy, on one rank.
class PrecisionExam {
 public:
  PrecisionExam(const testing::MakePrecision& make, const testing::Connect& connect,
                testing::Accuracy accuracy)
      : make_(make), connect_(connect), accuracy_(accuracy) {}

  testing::Report run() {
    examiner_.rule("the traits and the accumulation types are usable", [&] { declarations(); });
    if (!examiner_.report().passed()) return examiner_.report();
    examiner_.rule("the result is the mean, for every dtype",
                   [&] { converge(trial({.every_dtype = true})); });
    if (strict_) {
      examiner_.rule("the result is the mean, for matrices of any shape",
                     [&] { converge(trial({.matrices = true})); });
    }
    examiner_.rule("every rank gets the same bits", [&] { same_bits(); });
    examiner_.rule("weights and sums are honoured", [&] {
      examiner_.setting("under Reduction::weighted_mean, which sets local_scale()");
      converge(trial({Reduction::weighted_mean}));
      examiner_.setting("under Reduction::sum, where common_scale() is 1");
      converge(trial({Reduction::sum}));
    });
    examiner_.rule("zeros give zeros", [&] {
      WireTrial zeros = trial({});
      const bool finite = zeros.step(Input::zeros);
      examiner_.require(finite && zeros.last_norm() == 0, "the norm is ", zeros.last_norm());
    });
    examiner_.rule("a NaN reaches every rank, and no later step", [&] { non_finite(); });
    examiner_.rule("the plan may change", [&] {
      WireTrial moved = trial({});
      (void)moved.step();
      moved.change_plan();
      converge(std::move(moved));
    });
    if (strict_) state_rules();
    if (traits_.error_feedback) {
      examiner_.rule("error feedback makes up for earlier steps", [&] { feedback(); });
    }
    if (traits_.shardable && moves_slices_) {
      examiner_.rule("each rank gets its shard", [&] { converge(trial({.sharded = true})); });
    }
    if (!traits_.needs_slices) {
      examiner_.rule("a backend without slices is enough", [&] {
        converge({make_(), WithoutSlices(connect_()), {}, accuracy_.deadline});
      });
    }
    return examiner_.report();
  }

 private:
  using Input = WireTrial::Input;

  WireTrial trial(WireTrial::Setting setting) {
    backend::Any backend = connect_();
    moves_slices_ = backend.moves_slices();
    return {make_(), std::move(backend), setting, accuracy_.deadline};
  }

  void declarations() {
    const precision::Any policy = make_();
    traits_ = policy.wire.traits();
    examiner_.require(!traits_.name.empty(), "the wire has no name for the ranks to compare");
    traits_.name = {};
    strict_ = accuracy_.strict || traits_.repairs || traits_.fixed_buckets ||
              traits_.whole_tensors || !policy.wire.settings().empty() ||
              WireTrial::gives_state(policy.wire);
    for (const DType dtype : {DType::f32, DType::f64, DType::f16, DType::bf16}) {
      const DType wide = policy.accumulation_type(dtype);
      examiner_.require(is_floating(wide), name_of(dtype), " would be summed in ", name_of(wide));
    }
  }

  void converge(WireTrial&& trial) {
    const std::size_t steps = traits_.error_feedback ? accuracy_.steps : 2;
    for (std::size_t step = 0; step < steps; ++step) (void)trial.step();
    examiner_.require(trial.error() <= accuracy_.tolerance, "at ", trial.ranks(),
                      " ranks the relative error is ", trial.error(), ", and the tolerance is ",
                      accuracy_.tolerance);
  }

  void same_bits() {
    BackendExam side(connect_(), accuracy_.deadline, examiner_);
    WireTrial steps = trial({.every_dtype = true});
    for (int step = 0; step < 3; ++step) (void)steps.step();
    examiner_.require(same_on_all_ranks(side.backend(), side.watch(), steps.digest()), "at ",
                      steps.ranks(), " ranks they differ, so the replicas would drift apart");
  }

  void non_finite() {
    WireTrial steps = trial({});
    examiner_.require(!steps.step(Input::one_nan), "it was lost, so a loss scaler would miss it");
    examiner_.require(steps.step(), "it stayed in the wire's own state");
    examiner_.require(steps.step(Input::nan_with_no_weight), "it came from a rank with no weight");
  }

  /// A run of two steps, `between`, which takes two step numbers, and two more. Returns the digest
  /// of the last two. With `restored`, a new reducer takes over after the first two.
  std::uint64_t bits_after(const std::function<void(WireTrial&)>& between, bool restored = false) {
    const auto two_steps = [](WireTrial& steps) {
      steps.restart_digest();
      for (int step = 0; step < 2; ++step) (void)steps.step();
    };
    const auto go_on = [&](WireTrial& steps) {
      between(steps);
      two_steps(steps);
      return steps.digest();
    };
    WireTrial first = trial({.last_frozen = true});
    two_steps(first);
    if (!restored) return go_on(first);
    WireTrial second = trial({.last_frozen = true});
    restore_state(second.reducer(), save_state(first.reducer()));
    return go_on(second);
  }

  /// Each compares the bits of two runs that differ only in what must not matter.
  void state_rules() {
    const auto idle = [](WireTrial& steps) {
      for (int step = 0; step < 2; ++step) steps.dropped_step(0);
    };
    std::uint64_t expected = 0;
    bool comparable = false;
    examiner_.rule("equal runs give equal bits", [&] {
      BackendExam side(connect_(), accuracy_.deadline, examiner_);
      expected = bits_after(idle);
      const bool same = bits_after(idle) == expected;
      comparable = same_on_all_ranks(side.backend(), side.watch(), same ? 1 : 0) && same;
      examiner_.require(comparable, "they differ. Draw random numbers from step() or from state");
    });
    const auto rule = [&](const char* name, const char* advice, auto between, bool restored) {
      examiner_.rule(name, [&] {
        examiner_.require(comparable, "it cannot be checked, since equal runs differ");
        if (!comparable) return;
        examiner_.require(bits_after(between, restored) == expected, "later steps differ. ",
                          advice);
      });
    };
    const char* const use_state = "Keep state in state() and next_state(), not in the wire itself";
    rule(
        "a dropped step leaves no trace", use_state,
        [](WireTrial& steps) {
          for (int step = 0; step < 2; ++step) steps.dropped_step(-3);
        },
        false);
    rule(
        "a step with a NaN leaves no trace", use_state,
        [](WireTrial& steps) {
          for (int step = 0; step < 2; ++step) (void)steps.step(Input::one_nan);
        },
        false);
    if (!traits_.fixed_buckets) {
      // Every bucket moves, and then moves back.
      rule(
          "state survives a new plan", "Key it by parameter, not by bucket",
          [](WireTrial& steps) {
            for (const bool frozen : {false, true}) {
              steps.reducer().set_frozen(steps.reducer().parameters().size() - 1, frozen);
              steps.dropped_step(0);
            }
          },
          false);
    }
    rule("a restored run equals an unbroken one", use_state, idle, true);
  }

  void feedback() {
    WireTrial steps = trial({});
    (void)steps.step();
    const double first = steps.error();
    for (std::size_t step = 1; step < accuracy_.steps; ++step) (void)steps.step();
    examiner_.require(steps.error() <= (first / 2) + 1e-6, "the error is ", first,
                      " in one step, and still ", steps.error(), " over ", accuracy_.steps);
  }

  const testing::MakePrecision& make_;
  const testing::Connect& connect_;
  testing::Accuracy accuracy_;
  Examiner examiner_;
  WireTraits traits_;
  bool strict_ = false;
  bool moves_slices_ = false;
};

}  // namespace detail

namespace testing {

/// Collective: checks a precision policy in reducers over the caller's backend, as a wire with GPU
/// kernels needs. Each rank gets a report of what it saw.
inline Report check_precision(const MakePrecision& make, const Connect& connect,
                              Accuracy accuracy = {}) {
  return detail::PrecisionExam(make, connect, accuracy).run();
}

/// Checks a precision policy on 1, 2 and 3 threads. Check a wire inside `precision::Native`.
inline Report check_precision(const MakePrecision& make, Accuracy accuracy = {}) {
  Report merged;
  std::mutex mutex;
  for (int ranks = 1; ranks <= 3; ++ranks) {
    run_threads(ranks, [&](backend::Threads end) {
      const Report report = check_precision(make, [&] { return end.duplicate(); }, accuracy);
      const std::scoped_lock lock(mutex);
      for (std::size_t i = 0; i < report.rules.size(); ++i) {
        if (i == merged.rules.size()) merged.rules.push_back(report.rules[i]);
        if (merged.rules[i].failure.empty()) merged.rules[i].failure = report.rules[i].failure;
      }
    });
  }
  return merged;
}

}  // namespace testing
}  // namespace gradsync
