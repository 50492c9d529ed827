#pragma once

#include <concepts>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "gradsync/elastic/detail/elastic_core.hpp"
#include "gradsync/elastic/group.hpp"
#include "gradsync/elastic/options.hpp"
#include "gradsync/reducer.hpp"

namespace gradsync {

/// A reducer whose job goes on when a rank is lost, and takes ranks in. It needs Linux.
///
///     while (job.begin_step() < steps) {
///       backward(job.reducer());
///       if (job.finish()) update(job.reducer());
///       job.reducer().clear();
///     }
///
/// A lost rank costs one step, which every survivor drops. Calls come from one thread at a time.
/// `MembershipError` says that this rank cannot go on. After that, or another failure that ends its
/// membership, calls here and on the reducer throw the same error. Destroying it leaves the job.
class Elastic {
 public:
  /// Waits until all ranks have come to start a job, or until a running job has admitted this rank
  /// and has given it its state. The parameters need `data`. The policies are copied for each new
  /// reducer. Throws `MismatchError` if the job has other parameters or state, `JoinError`
  /// if this rank does not get in, and `UsageError` for sharded bucketing.
  template <class Bucketing = bucketing::BySize, class Precision = precision::Native<>,
            class Unused = unused::KeepAbsent>
  Elastic(ParameterList parameters, ElasticGroup group, ElasticOptions elastic = {},
          Options options = {}, const Bucketing& bucketing = {}, const Precision& precision = {},
          const Unused& unused = {})
      : core_(std::make_unique<detail::elastic::ElasticCore>(
            std::move(parameters.items), std::move(group), std::move(elastic), std::move(options),
            recipe(bucketing, precision, unused))) {}

  /// Takes contributions and shows gradients. A fault never makes a contribution throw. End its
  /// steps here, and not on it. The reference stays valid, but a change of membership puts a new
  /// reducer behind it, with new gradient memory and without the stable places that `place` made.
  [[nodiscard]] ReducerBase& reducer() noexcept { return core_->reducer(); }

  /// Call it at the top of each iteration, with the last update queued on `stream` and the
  /// gradients cleared. It admits the ranks that wait to join, and returns the next step's number.
  /// Throws `UsageError` if the reducer holds gradients, or the step's weight, tag or metrics.
  std::uint64_t begin_step(Stream stream = {}) {
    core_->begin_step(stream);
    return core_->membership().steps();
  }

  /// Like `ReducerBase::finish`, but it waits for the device and for the ranks to agree that the
  /// step counts. Returns whether there are gradients, which is the same on every survivor. The
  /// report of a dropped step says that the lost ranks have abandoned it.
  bool finish(Stream stream = {}) { return core_->end_step(false, stream); }
  /// Like `ReducerBase::abandon`.
  void abandon(Stream stream = {}) { (void)core_->end_step(true, stream); }

  /// This rank's number in the group, as in reports, warnings and this class's errors. The
  /// reducer's `rank()`, its arguments and what it throws itself have positions in `ranks()`.
  [[nodiscard]] int rank() const noexcept { return core_->membership().rank(); }
  /// The ranks of the reducer, ascending.
  [[nodiscard]] std::vector<int> ranks() const { return core_->membership().reducer_ranks(); }

 private:
  template <class Bucketing, class Precision, class Unused>
  static detail::elastic::Recipe recipe(const Bucketing& bucketing, const Precision& precision,
                                        const Unused& unused) {
    static_assert(std::copy_constructible<Bucketing> && std::copy_constructible<Precision> &&
                      std::copy_constructible<Unused>,
                  "gradsync: an Elastic needs policies that can be copied, one for each reducer");
    if (gradsync::bucketing::Any(bucketing).sharded()) {
      throw UsageError(
          "shards would be lost with their rank, so an Elastic cannot have sharded bucketing.");
    }
    return [=](std::vector<Parameter> parameters, backend::Any backend, Options options) {
      return detail::elastic::ReducerValue(Reducer<Bucketing, Precision, Unused, backend::Any>(
          std::move(parameters), std::move(backend), std::move(options), bucketing, precision,
          unused));
    };
  }

  std::unique_ptr<detail::elastic::ElasticCore> core_;
};

}  // namespace gradsync
