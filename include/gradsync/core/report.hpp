#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "gradsync/core/parameter.hpp"
#include "gradsync/core/watch.hpp"

namespace gradsync {

/// How a step ended. It is the same on every rank.
enum class Outcome : std::uint8_t {
  reduced,     ///< The gradients are ready.
  no_weight,   ///< Every rank had weight zero, so there is no gradient.
  abandoned,   ///< Some rank abandoned the step, so there is no gradient.
  all_joined,  ///< Every rank is out of data.
  rejected,    ///< The step ended in an error on every rank, so there is no gradient.
};

/// One bucket in one step, on this rank.
struct BucketReport {
  std::size_t bytes_sent = 0;  ///< 0 if it was left out because no rank has used it lately.
  bool overlapped = false;     ///< It was launched before `finish`.
  /// The parameter that it waited for last. Empty if it only waited for the bucket before it.
  std::optional<ParamId> held_by{};
  Seconds time{};  ///< Its exchange. On a GPU, only the time that it took to queue.
};

/// What happened in a step. Times are taken on the host.
struct StepReport {
  std::uint64_t step = 0;  ///< Counted from 0.
  Outcome outcome = Outcome::no_weight;
  double total_weight = 0;
  std::vector<ParamId> unused{};    ///< Not frozen, and used by no rank.
  std::vector<ParamId> late{};      ///< Missed their bucket on some rank, and were repaired.
  std::vector<int> abandoned_by{};  ///< Ranks.
  std::vector<int> joined{};        ///< Ranks that are out of data.
  bool replanned = false;           ///< The next step has another plan.
  /// What this rank sent, as its backend counts it: repairs included, the step record left out.
  std::size_t bytes_sent = 0;
  Seconds exposed{};  ///< From `start_finish` until the gradients were ready.
  Seconds hidden{};   ///< Exchanges that ran before `start_finish`.
  Seconds waited{};   ///< The part of `exposed` for which some other rank was not yet finishing.
  std::vector<BucketReport> buckets{};
  /// As in `Options::metrics`, each over the ranks that set it in this step. Empty if none did.
  std::vector<std::optional<double>> metrics{};
};

/// What an adapter sends with the step record, so that it needs no exchange of its own.
struct AdapterNote {
  std::uint64_t fingerprint = 0;  ///< Compared across the ranks.
  std::uint32_t flags = 0;        ///< ORed over the ranks.
  /// Each is compared across the ranks that give it.
  std::array<std::optional<std::uint64_t>, 2> values{};
};

/// The ranks' notes, combined.
struct CombinedNote {
  bool fingerprints_differ = false;
  std::uint32_t flags = 0;
  std::array<bool, 2> values_differ{};
};

/// The Euclidean norm of a step's gradients, without the loss scale.
struct Norm {
  double value = 0;
  bool finite = true;  ///< False if an element is infinite or NaN: skip the optimizer's step.
};

}  // namespace gradsync
