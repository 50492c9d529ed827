#pragma once

// Chooses the next generation from what is known of the members. It has no I/O.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "gradsync/elastic/detail/records.hpp"

namespace gradsync::detail::elastic {

/// What one rank has learnt of a member.
struct Ballot {
  Member member;
  std::optional<CheckIn> check_in{};
  std::optional<Farewell> farewell{};
  bool dead = false;
  bool has_arrived = false;  ///< At the round, where it probes the others before it checks in.

  /// Whether there is nothing more to wait for.
  [[nodiscard]] bool settled() const noexcept { return check_in || farewell || dead; }
  [[nodiscard]] bool proven_gone() const noexcept {
    return farewell ? farewell->kind != Farewell::Kind::outvoted : dead;
  }
};

class Vote {
 public:
  /// There is a ballot for each member of `last`, in its order.
  Vote(const Generation& last, const std::vector<Ballot>& ballots) : last_(last) {
    bool set_up = false;  // so every newcomer has the state
    for (const Ballot& one : ballots) {
      if (!one.check_in) continue;
      set_up = set_up || one.check_in->task != Task::setup;
      if (!one.farewell && !one.dead && one.check_in->role != Role::newcomer)
        chosen_.push_back({one.member, *one.check_in});
    }
    for (const Ballot& one : ballots) {
      const Role role = one.check_in ? one.check_in->role : one.member.role;
      if (!one.proven_gone() && (set_up || role != Role::newcomer)) ++voters_;
    }
    while (remove_most_opposed()) {
    }
  }

  /// Why the rank with this token cannot go on. Empty if it can.
  [[nodiscard]] std::string obstacle(Token self, int min_ranks) const {
    std::vector<int> ranks;
    ranks.reserve(chosen_.size());
    for (const Candidate& one : chosen_) ranks.push_back(one.member.rank);
    const std::string of_all = cat(" of ", rank_list(ranks_of(last_.members)));
    if (!is_chosen(self)) {
      return contains(out_of_step_, self)
                 ? "it was in a step while others were in a collective, or the reverse. All ranks "
                   "must make the same calls in the same order"
                 : cat("it is cut off from ", rank_list(ranks));
    }
    if (std::ranges::none_of(chosen_,
                             [](const auto& one) { return one.says.role == Role::holder; }))
      return "the first rank was lost before the others had its parameters";
    const std::string left = cat("only ", rank_list(ranks), of_all, " can go on");
    if (std::cmp_less(ranks.size(), min_ranks)) return cat(left, ", and min_ranks is ", min_ranks);
    if (2 * ranks.size() <= voters_) {
      return cat(left, ", which is no majority of the ", voters_,
                 " that are not known to be dead. The others are stalled or cut off");
    }
    return {};
  }

  /// `applicants` are in the order in which they applied.
  [[nodiscard]] Generation result(const std::vector<Member>& applicants) const {
    Generation next{.number = last_.number + 1,
                    .founded = last_.founded,
                    .first_size = last_.first_size,
                    .resume = resume()};
    for (const auto& [member, says] : chosen_) next.members.emplace_back(member).role = says.role;
    if (!all([](const CheckIn& says) { return says.task == Task::admission; })) return next;
    for (auto one = applicants.rbegin(); one != applicants.rend(); ++one) {
      const auto reaches = [&](const CheckIn& says) {
        return contains(says.applicants, one->token);
      };
      const auto misses = [&](const CheckIn& says) {
        return contains(says.unreachable, one->token);
      };
      if (contains(ranks_of(next.members), one->rank)) continue;
      if (all(reaches)) {
        next.members.emplace_back(*one).since = next.number;
      } else if (std::ranges::any_of(chosen_, misses, &Candidate::says)) {
        next.refused.push_back(one->token);
      }
    }
    std::ranges::sort(next.members, {}, &Member::rank);
    return next;
  }

 private:
  struct Candidate {
    Member member;
    CheckIn says;
  };

  static bool is_operation(Task task) noexcept {
    return task == Task::step || task == Task::collective;
  }

  [[nodiscard]] bool is_chosen(Token token) const {
    return std::ranges::any_of(chosen_, [&](const auto& one) { return one.member.token == token; });
  }

  template <class Predicate>
  [[nodiscard]] bool all(Predicate holds) const {
    return std::ranges::all_of(chosen_, holds, &Candidate::says);
  }

  /// A rank goes on from an operation only when all have prepared it. So if some survivor has not,
  /// no rank has used its result, and if all have, they can.
  [[nodiscard]] Progress resume() const {
    std::uint64_t first = ~std::uint64_t{0};
    for (const Candidate& one : chosen_) first = std::min(first, one.says.progress.operations);
    const bool counts = all([&](const CheckIn& says) {
      return says.progress.operations > first || (says.prepared && is_operation(says.task));
    });
    Progress resume{.operations = first + (counts ? 1 : 0)};
    for (const auto& [member, says] : chosen_) {
      // A rank in an operation can rebuild its reducer only at the end of a step that is dropped.
      const bool keeps_step =
          says.task == Task::step && says.progress.operations < resume.operations;
      resume.steps = std::max(resume.steps, says.progress.steps + (keeps_step ? 1 : 0) +
                                                (is_operation(says.task) ? 1 : 0));
    }
    return resume;
  }

  static bool out_of_step(const CheckIn& a, const CheckIn& b) noexcept {
    return a.progress.operations == b.progress.operations && a.task != b.task &&
           is_operation(a.task) && is_operation(b.task);
  }

  /// Removes the candidate that can work with the fewest others, unless all can with all. Of equals
  /// it takes the one that more others cannot reach, then a newcomer, then the highest rank. But a
  /// newcomer that is out of step goes first, however many of them there are.
  bool remove_most_opposed() {
    struct Standing {
      bool is_new_and_out_of_step = false;
      std::size_t conflicts = 0;
      std::size_t accusers = 0;
      bool is_new = false;
      std::size_t index = 0;
      bool out_of_step = false;
      auto operator<=>(const Standing&) const = default;
    };
    Standing worst;
    for (std::size_t i = 0; i < chosen_.size(); ++i) {
      const Candidate& one = chosen_[i];
      Standing standing{.is_new = one.member.role == Role::newcomer, .index = i};
      for (const Candidate& other : chosen_) {
        const bool accused = contains(other.says.unreachable, one.member.token);
        const bool apart = out_of_step(one.says, other.says);
        standing.accusers += accused ? 1 : 0;
        standing.out_of_step = standing.out_of_step || apart;
        if (accused || apart || contains(one.says.unreachable, other.member.token))
          ++standing.conflicts;
      }
      standing.is_new_and_out_of_step = standing.is_new && standing.out_of_step;
      worst = std::max(worst, standing);
    }
    if (worst.conflicts == 0) return false;
    if (worst.out_of_step) {
      out_of_step_.push_back(chosen_[worst.index].member.token);
      --voters_;  // it stops, so it is no other side
    }
    chosen_.erase(chosen_.begin() + static_cast<std::ptrdiff_t>(worst.index));
    return true;
  }

  const Generation& last_;
  std::vector<Candidate> chosen_;
  std::vector<Token> out_of_step_;
  std::size_t voters_ = 0;
};

}  // namespace gradsync::detail::elastic
