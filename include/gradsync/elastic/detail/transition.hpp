#pragma once

// What a new generation means to one member: its part in the set-up, and how it is reported.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "gradsync/elastic/change.hpp"
#include "gradsync/elastic/detail/records.hpp"

namespace gradsync::detail::elastic {

/// What a rank does to build its reducer for a new generation.
struct Setup {
  int source = 0;  ///< The first rank that has the state, in the generation's backends.
  bool is_source = false;
  bool has_founders = false;   ///< They need the source's parameters.
  bool has_newcomers = false;  ///< They need all its state.
  bool is_newcomer = false;
};

inline Setup setup_of(const Generation& generation, const Member& self) {
  const std::vector<Member>& members = generation.members;
  const auto first = [&](Role role) { return std::ranges::find(members, role, &Member::role); };
  const auto source = static_cast<int>(first(Role::holder) - members.begin());
  return {source, source == generation.index_of(self.token), first(Role::founder) != members.end(),
          first(Role::newcomer) != members.end(), self.role == Role::newcomer};
}

/// Whether it has joined so lately that a disagreement with the others is taken to be its fault.
inline bool is_on_trial(const Member& member, const Generation& generation, std::uint64_t step) {
  constexpr std::uint64_t trial_steps = 64;
  return member.since == generation.number && step < generation.resume.steps + trial_steps;
}

inline bool has_others_on_trial(const Generation& generation, const Member& self,
                                std::uint64_t step) {
  const auto on_trial = [&](const Member& one) { return is_on_trial(one, generation, step); };
  return !on_trial(self) && std::ranges::any_of(generation.members, on_trial);
}

/// The job as a rank that has just joined takes it to have been.
inline Generation before_admission(Generation now, const Member& self) {
  std::erase_if(now.members, [&](const Member& one) {
    return one.role == Role::newcomer || one.token == self.token;
  });
  return now;
}

/// `before` is empty when the job starts.
inline MembershipChange change_between(const Generation& before, const Generation& now,
                                       std::uint64_t step) {
  MembershipChange change{now.number, step, ranks_of(now.members)};
  for (const Member& member : before.members) {
    if (now.index_of(member.token) < 0) change.lost.push_back(member.rank);
  }
  for (const Member& member : now.members) {
    if (before.number > 0 && before.index_of(member.token) < 0)
      change.joined.push_back(member.rank);
  }
  return change;
}

inline std::string change_text(const MembershipChange& change) {
  return cat("from step ", change.step, " the job has ", rank_list(change.ranks), ".",
             change.lost.empty() ? "" : cat(" It has lost ", rank_list(change.lost), "."),
             change.joined.empty() ? "" : cat(" It has gained ", rank_list(change.joined), "."));
}

/// The first error that a rank saw since the last change.
struct Cause {
  std::string text;
  std::vector<int> blamed{};

  /// For the log. An error that blames only survivors is a consequence of the fault, and no cause.
  [[nodiscard]] std::string sentence(const MembershipChange& change) const {
    const bool misleads =
        !blamed.empty() && !change.lost.empty() &&
        std::ranges::none_of(blamed, [&](int rank) { return contains(change.lost, rank); });
    return text.empty() || misleads ? "" : " The cause: " + text;
  }
};

/// Who must leave if `ranks` differ from the rest in `step`: those if they are fewer, and otherwise
/// a side that has only just joined. Empty if neither has.
inline std::vector<int> drifted_ranks(const Generation& generation, const std::vector<int>& ranks,
                                      std::uint64_t step) {
  std::vector<Member> odd;
  std::vector<Member> rest;
  for (const Member& member : generation.members)
    (contains(ranks, member.rank) ? odd : rest).push_back(member);
  const auto are_new = [&](const std::vector<Member>& side) {
    return std::ranges::all_of(
        side, [&](const Member& one) { return is_on_trial(one, generation, step); });
  };
  if (odd.size() < rest.size() || are_new(odd)) return ranks_of(odd);
  return are_new(rest) ? ranks_of(rest) : std::vector<int>();
}

}  // namespace gradsync::detail::elastic
