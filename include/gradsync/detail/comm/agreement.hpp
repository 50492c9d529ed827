#pragma once

// Rare exchanges on the control channel: do all ranks agree, and if not, who differs?

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <exception>
#include <functional>
#include <new>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "gradsync/channel.hpp"
#include "gradsync/detail/plan/manifest.hpp"
#include "gradsync/detail/util/compared_values.hpp"

namespace gradsync::detail {

/// Every rank's value, by rank.
inline std::vector<std::uint64_t> gather(Channel& channel, std::uint64_t value) {
  std::vector<std::uint64_t> values(static_cast<std::size_t>(channel.size()));
  values[static_cast<std::size_t>(channel.rank())] = value;
  channel.combine_bits(values);
  return values;
}

/// The ranks whose value satisfies `wanted`.
template <class Predicate>
std::vector<int> ranks_where(const std::vector<std::uint64_t>& values, Predicate wanted) {
  std::vector<int> ranks;
  for (std::size_t r = 0; r < values.size(); ++r) {
    if (wanted(values[r])) ranks.push_back(static_cast<int>(r));
  }
  return ranks;
}

/// Whether every rank has the same `value`.
inline bool all_agree(Channel& channel, std::uint64_t value) {
  return same_on_all_ranks(value, [&](auto words) { channel.combine_bits(words); });
}

/// Who holds which value, for the message after a comparison has failed.
struct Disagreement {
  /// Whose value counts as the right one.
  enum class Reference : std::uint8_t { lowest_rank, majority };

  /// Collective. A rank that has no value is left out.
  Disagreement(Channel& channel, std::optional<std::uint64_t> mine,
               Reference right = Reference::lowest_rank)
      : values(gather(channel, mine.value_or(0))) {
    const std::vector<int> ranks =
        ranks_where(gather(channel, mine ? 1 : 0), [](std::uint64_t given) { return given != 0; });
    const auto holders = [&](int rank) {
      return std::ranges::count(ranks, value_of(rank), [&](int other) { return value_of(other); });
    };
    reference = right == Reference::majority ? *std::ranges::max_element(ranks, {}, holders)
                                             : ranks.front();
    for (const int rank : ranks) {
      if (value_of(rank) != value_of(reference)) others.push_back(rank);
    }
  }

  [[nodiscard]] std::uint64_t value_of(int rank) const noexcept {
    return values[static_cast<std::size_t>(rank)];
  }

  std::vector<std::uint64_t> values;
  int reference = 0;        ///< The lowest rank with the right value.
  std::vector<int> others;  ///< The ranks with another.
};

/// The root's text.
inline std::string broadcast_text(Channel& channel, int root, const std::string& text) {
  std::uint64_t length = channel.rank() == root ? text.size() : 0;
  channel.combine_bits({&length, 1});
  std::vector<std::uint64_t> words((length / 8) + 1);
  if (channel.rank() == root) std::memcpy(words.data(), text.data(), length);
  channel.combine_bits(words);
  return {reinterpret_cast<const char*>(words.data()), length};
}

/// Runs `work` on every rank. If it throws anywhere, all throw the error of the lowest such rank.
inline void run_or_throw_on_all(Channel& channel, const std::function<void()>& work) {
  enum Kind : std::uint64_t { none, usage, plan, resource, other };
  Kind kind = none;
  std::string message;
  std::string parameter;
  std::exception_ptr foreign;
  const auto note = [&](Kind found, const Error& error) {
    kind = found;
    message = error.what();
    if (!error.parameters().empty()) parameter = error.parameters().front();
  };
  try {
    work();
  } catch (const UsageError& error) {
    note(usage, error);
  } catch (const PlanError& error) {
    note(plan, error);
  } catch (const ResourceError& error) {
    note(resource, error);
  } catch (const std::bad_alloc&) {
    note(resource, Error("the host is out of memory."));
  } catch (const std::exception& error) {
    note(other, Error(error.what()));
    foreign = std::current_exception();
  }

  const std::vector<std::uint64_t> kinds = gather(channel, kind);
  ErrorContext context{.ranks = ranks_where(kinds, [](std::uint64_t k) { return k != none; })};
  if (context.ranks.empty()) return;
  const int first = context.ranks.front();
  message = broadcast_text(channel, first, message);
  parameter = broadcast_text(channel, first, parameter);
  if (context.ranks.size() < kinds.size()) message = cat("on rank ", first, ": ", message);
  if (!parameter.empty()) context.parameters = {parameter};
  if (foreign) std::rethrow_exception(foreign);
  switch (kinds[static_cast<std::size_t>(first)]) {
    case usage: throw UsageError(message, context);
    case plan: throw PlanError(message, context);
    case resource: throw ResourceError(message, context);
    default: throw PeerError(message, context);
  }
}

/// Memory from the backend on every rank, or a `ResourceError` on every rank.
inline Buffer allocate_together(Channel& channel, std::size_t bytes) {
  Buffer buffer;
  run_or_throw_on_all(channel, [&] { buffer = channel.allocate(bytes); });
  return buffer;
}

/// Throws the same `MismatchError` on every rank, with the first entry that differs from rank 0's.
inline void require_same(Channel& channel, const Manifest& manifest) {
  if (all_agree(channel, manifest.hash())) return;

  const std::vector<std::uint64_t>& mine = manifest.hashes;
  std::vector<std::uint64_t> reference(gather(channel, mine.size()).front());
  if (channel.rank() == 0) reference = mine;
  channel.combine_bits(reference);
  const auto differs = std::mismatch(mine.begin(), mine.end(), reference.begin(), reference.end());
  const auto firsts =
      gather(channel,
             mine == reference ? ~0ULL : static_cast<std::uint64_t>(differs.first - mine.begin()));
  const std::uint64_t index = *std::min_element(firsts.begin(), firsts.end());

  ErrorContext context{.ranks = ranks_where(firsts, [&](std::uint64_t i) { return i == index; })};
  const int other = context.ranks.front();
  const Manifest::Entry entry =
      index < mine.size() ? manifest.describe(index) : Manifest::Entry{"nothing more"};
  const std::string ours = broadcast_text(channel, 0, entry.text);
  const std::string theirs = broadcast_text(channel, other, entry.text);
  for (const int rank : {0, other}) {
    const std::string name = broadcast_text(channel, rank, entry.parameter);
    if (!name.empty() && (context.parameters.empty() || context.parameters[0] != name)) {
      context.parameters.push_back(name);
    }
  }
  channel.fail_together(MismatchError(
      cat("the ranks differ. Rank 0 has ", ours, ", but rank ", other, " has ", theirs,
          ". Build the same model, with the same policies and options, on every rank."),
      context));
}

}  // namespace gradsync::detail
