#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "gradsync/elastic/detail/job_store.hpp"
#include "gradsync/elastic/detail/probe.hpp"
#include "gradsync/elastic/detail/vote.hpp"

namespace gradsync::detail::elastic {

/// One member's part in choosing the next generation: it checks in, waits for the others, and
/// proposes the result of the vote. Any member may be the one whose proposal stands.
class Round {
 public:
  /// Who has outlasted a deadline already, and so gets only `grace` more.
  struct Overdue {
    bool any = false;
    std::vector<int> ranks{};  ///< Empty if they are not known.
  };

  /// For the members that were waiting too to notice the deadline, and to come to the round.
  static constexpr Seconds grace{2};

  Round(JobStore& store, const Generation& last, Token self)
      : store_(store), last_(last), self_(self), next_(last.number + 1) {
    for (const Member& member : last.members) ballots_.push_back({member});
  }

  /// It adds what it finds by probing.
  void check_in(CheckIn own) {
    store_.ask([last = last_, next = next_, self = self_,
                is_fault = own.task != Task::admission](const JobKeys& keys) {
      keys.require_generation(last);
      if (is_fault) keys.raise_alarm(next);
      keys.arrive(next, self);
    });
    std::vector<Member> probed = last_.members;
    if (own.task == Task::admission) {
      applicants_ = store_.ask([next = next_](const JobKeys& keys) {
        std::vector<Member> all;
        keys.read_applicants(next, all);
        std::erase_if(all,
                      [&](const Member& one) { return keys.farewell_of(one.token).has_value(); });
        return all;
      });
      probed.insert(probed.end(), applicants_.begin(), applicants_.end());
    }
    const std::vector<Sign> signs = probe_applicants(probed, full_probe);
    for (std::size_t i = 0; i < probed.size(); ++i) {
      if (probed[i].token == self_) continue;
      if (signs[i] == Sign::unreachable) own.unreachable.push_back(probed[i].token);
      if (i < ballots_.size()) {
        ballots_[i].dead = signs[i] == Sign::dead;
      } else if (signs[i] == Sign::alive) {
        own.applicants.push_back(probed[i].token);
      }
    }
    unreachable_ = own.unreachable;
    store_.ask([next = next_, self = self_, own = std::move(own)](const JobKeys& keys) {
      keys.check_in(next, self, own);
    });
  }

  /// The next generation, which may lack this rank. Empty if there is an `obstacle`.
  std::optional<Generation> conclude(int min_ranks, Seconds deadline, const Overdue& overdue) {
    // A rank that was stopped here must not take the time that it slept for the others' lateness.
    Seconds waited{};
    for (const auto began = Clock::now();;) {
      const auto looked = Clock::now();
      if (auto next = look()) return next;
      if (!waits_for_any(waited, deadline, overdue)) break;
      probe_missing();
      store_.pause(began);
      waited += std::min(Seconds(Clock::now() - looked), Seconds(0.5));
    }
    const Vote vote(last_, ballots_);
    obstacle_ = vote.obstacle(self_, min_ranks);
    if (!obstacle_.empty()) return look();
    return store_.ask([last = last_, proposal = vote.result(applicants_)](const JobKeys& keys) {
      keys.require_generation(last);  // or the proposal would end another job
      keys.propose(proposal);
      return keys.successor_of(last);
    });
  }

  [[nodiscard]] const std::string& obstacle() const noexcept { return obstacle_; }

  /// Whether some member is known to have gone on from that operation.
  [[nodiscard]] bool has_ended(std::uint64_t operation) const {
    return std::ranges::any_of(ballots_, [&](const Ballot& one) {
      return (one.check_in && one.check_in->progress.operations > operation) ||
             (one.farewell && one.farewell->operations > operation);
    });
  }

 private:
  /// Reads what is new, and returns the next generation if it stands.
  std::optional<Generation> look() {
    auto [ballots, next] =
        store_.ask([last = last_, next = next_, all = ballots_](const JobKeys& keys) mutable {
          for (Ballot& one : all) {
            if (one.check_in || one.farewell) continue;
            one.check_in = keys.check_in_of(next, one.member.token);
            one.farewell = keys.farewell_of(one.member.token);
            one.has_arrived =
                one.has_arrived || one.check_in || keys.has_arrived(next, one.member.token);
            // It has lost this very vote, which should come out the same here.
            if (one.check_in && one.farewell && !one.proven_gone())
              one = {one.member, one.check_in};
          }
          return std::pair(std::move(all), keys.successor_of(last));
        });
    ballots_ = std::move(ballots);
    return next;
  }

  [[nodiscard]] bool waits_for_any(Seconds waited, Seconds deadline, const Overdue& overdue) const {
    return std::ranges::any_of(ballots_, [&](const Ballot& one) {
      const bool is_overdue =
          overdue.any && (overdue.ranks.empty() || contains(overdue.ranks, one.member.rank) ||
                          contains(unreachable_, one.member.token));
      // A member with a broken link checks in late, since its probe waits for the other end.
      const Seconds to_probe = one.has_arrived ? 2 * full_probe : Seconds::zero();
      return !one.settled() && waited < (is_overdue ? grace : std::max(deadline, grace)) + to_probe;
    });
  }

  void probe_missing() {
    if (Clock::now() - probed_ < Seconds(0.05)) return;
    std::vector<Member> missing;
    for (const Ballot& one : ballots_) {
      if (!one.settled()) missing.push_back(one.member);
    }
    const std::vector<Sign> signs = probe(missing, quick_probe);
    auto sign = signs.begin();
    for (Ballot& one : ballots_) {
      if (!one.settled()) one.dead = *sign++ == Sign::dead;
    }
    probed_ = Clock::now();
  }

  JobStore& store_;
  const Generation& last_;
  Token self_;
  std::uint64_t next_;
  std::vector<Ballot> ballots_;
  std::vector<Member> applicants_;
  std::vector<Token> unreachable_;
  Clock::time_point probed_ = Clock::now();
  std::string obstacle_;
};

}  // namespace gradsync::detail::elastic
