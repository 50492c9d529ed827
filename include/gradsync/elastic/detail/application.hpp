#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <sstream>
#include <string>
#include <utility>
#include <vector>

#include "gradsync/detail/plan/manifest.hpp"
#include "gradsync/elastic/detail/job_store.hpp"
#include "gradsync/elastic/detail/probe.hpp"

namespace gradsync::detail::elastic {

/// One line of a job's description. A newcomer must have the same lines.
struct Fact {
  std::string text;
  std::string parameter{};  ///< The name of the one that it is about, if any.
};

/// It borrows the facts.
inline Manifest manifest_of_facts(const std::vector<Fact>& facts) {
  Manifest manifest;
  for (const Fact& fact : facts) manifest.hashes.push_back(Hash().add(fact.text).value());
  manifest.describe = [&facts](std::size_t i) {
    return Manifest::Entry{facts[i].text, facts[i].parameter};
  };
  return manifest;
}

/// How a process gets into a job. It applies for the next generation. A running job admits it.
/// Otherwise the applicants start a new job, once there is one for each rank.
class Application {
 public:
  struct Terms {
    int size = 1;
    bool restarted = false;
    Seconds deadline{};
    std::vector<Fact> facts;       ///< The first is the kind of transport.
    std::uint64_t first_step = 0;  ///< Of a new job.
  };

  /// A process that has acted as a newcomer lacks the first state of a new job, and may not found
  /// it.
  Application(JobStore& store, const Member& self, const Terms& terms, bool may_found)
      : store_(store), self_(self), terms_(terms), may_found_(may_found) {}

  /// Returns the first generation after number `after` that has this rank. With `only_founds` it
  /// returns a running job's latest one at once, and does not apply to it.
  Generation run(std::uint64_t after, bool only_founds) {
    for (;; store_.pause(began_)) {
      if (read_latest(after)) {
        if (last_.number == last_.founded) require_same_transport();
        return last_;
      }
      if (Clock::now() - surveyed_ > Seconds(0.25)) survey_members();
      if (running_ && only_founds) return last_;
      if (!std::exchange(applied_, true)) {
        store_.ask([next = last_.number + 1, self = self_](const JobKeys& keys) {
          keys.apply(next, self);
        });
      }
      if (!running_ && !last_job_may_be_running()) try_to_found();
      if (Clock::now() - began_ > patience()) give_up();
    }
  }

 private:
  static constexpr const char* no_more_facts = "nothing more";

  [[nodiscard]] bool is_taken() const { return contains(ranks_of(last_.members), self_.rank); }

  [[nodiscard]] bool is_too_late() const {
    return has_finished_ && (terms_.restarted || saw_it_run_);
  }

  /// Whether no member answers, and none is known to have ended. They may be training still.
  [[nodiscard]] bool all_unreachable() const {
    return !unreachable_.empty() && unreachable_.size() == last_.members.size();
  }

  /// If some members are gone, the unreachable ones can only go on in a new generation. This is how
  /// long they may need to write it, if they can be a majority.
  [[nodiscard]] Seconds wait_for_unreachable() const {
    return !all_unreachable() && unreachable_.size() > outvoted_ ? terms_.deadline + Seconds(10)
                                                                 : Seconds();
  }

  [[nodiscard]] bool last_job_may_be_running() const {
    return all_unreachable() || Clock::now() - began_ < wait_for_unreachable();
  }

  /// For one generation. A running job takes a few steps to see an applicant and to admit it, and
  /// more than its deadline to vote out the last process with this rank.
  [[nodiscard]] Seconds patience() const {
    // Ranks that all exit with an error status seem to have finished, but all of them come back.
    if (is_too_late()) return std::min(terms_.deadline, Seconds(10));
    if (!any_alive_) return terms_.deadline + wait_for_unreachable();
    return ((is_taken() ? 1 : 4) * terms_.deadline) + Seconds(10);
  }

  /// Returns whether `last_` admits this rank.
  bool read_latest(std::uint64_t after) {
    // Once it has applied it reads each in turn, so that it cannot miss its admission.
    const auto next = store_.ask([first = last_.number + 1, each = applied_](const JobKeys& keys) {
      return each ? keys.generation(first) : keys.latest(first);
    });
    if (!next) return false;
    last_ = *next;
    if (last_.number > after && last_.index_of(self_.token) >= 0) return true;
    if (contains(last_.refused, self_.token)) {
      throw JoinError(
          cat("rank ", self_.rank, " was not admitted, since some of ",
              rank_list(ranks_of(last_.members)), " cannot reach it", where(self_), "."),
          {.ranks = {self_.rank}});
    }
    applied_ = false;
    applicants_.clear();
    surveyed_ = {};
    began_ = Clock::now();
    return false;
  }

  void survey_members() {
    const auto farewells = store_.ask([members = last_.members](const JobKeys& keys) {
      std::vector<std::optional<Farewell>> all;
      all.reserve(members.size());
      for (const Member& member : members) all.push_back(keys.farewell_of(member.token));
      return all;
    });
    std::vector<Member> probed = last_.members;
    probed.insert(probed.end(), applicants_.begin(), applicants_.end());
    probed.push_back(self_);
    const std::vector<Sign> signs = probe_applicants(probed, full_probe);
    bool any_finished = false;
    bool any_failed = false;
    any_alive_ = false;
    unreachable_.clear();
    outvoted_ = 0;
    for (std::size_t i = 0; i < farewells.size(); ++i) {
      if (const std::optional<Farewell>& farewell = farewells[i]) {
        (farewell->kind == Farewell::Kind::finished ? any_finished : any_failed) = true;
        if (farewell->kind == Farewell::Kind::outvoted) ++outvoted_;
      } else if (signs[i] == Sign::unreachable) {
        unreachable_.push_back(probed[i].rank);
      } else if (signs[i] == Sign::alive && probed[i].token != self_.token) {
        any_alive_ = true;
      }
    }
    running_ = any_alive_ && !any_finished;
    has_finished_ = any_finished && !any_failed && !any_alive_;
    if (running_ && !std::exchange(saw_it_run_, true)) require_same_facts();
    if (!any_alive_ && !may_found_) {
      throw JoinError(cat("rank ", self_.rank, " came to join a job that has ",
                          has_finished_ ? "finished." : "since ended, or is out of reach."),
                      {.ranks = {self_.rank}});
    }
    surveyed_ = Clock::now();
  }

  [[nodiscard]] std::string description() const {
    std::string lines;
    for (const Fact& fact : terms_.facts) lines += valid_text(fact.text, true) + "\n";
    return lines;
  }

  std::istringstream read_job_description() {
    return std::istringstream(store_.ask(
        [founded = last_.founded](const JobKeys& keys) { return keys.description(founded); }));
  }

  /// A new job's ranks compare their other facts once they have connected.
  void require_same_transport() {
    std::istringstream theirs = read_job_description();
    require_next_line(theirs, terms_.facts.front());
  }

  void require_same_facts() {
    std::istringstream theirs = read_job_description();
    for (const Fact& own : terms_.facts) require_next_line(theirs, own);
    require_next_line(theirs, {no_more_facts});
  }

  void require_next_line(std::istringstream& theirs, const Fact& own) const {
    std::string line;
    if (!std::getline(theirs, line)) line = no_more_facts;
    if (line == valid_text(own.text, true)) return;
    ErrorContext context{.ranks = {self_.rank}};
    if (!own.parameter.empty()) context.parameters = {own.parameter};
    throw MismatchError(cat("rank ", self_.rank, " cannot join: it has ", own.text,
                            " where the running job has ", line, "."),
                        context);
  }

  void try_to_found() {
    const std::size_t before = applicants_.size();
    applicants_ =
        store_.ask([next = last_.number + 1, all = applicants_](const JobKeys& keys) mutable {
          keys.read_applicants(next, all);
          return std::move(all);
        });
    if (any_alive_ || std::cmp_less(applicants_.size(), terms_.size)) return;
    if (applicants_.size() == before && Clock::now() - tried_ < Seconds(0.25)) return;
    const std::map<int, Member> founders = live_founders();
    tried_ = Clock::now();
    // One proposer is enough, and then the description is that of the parameters' source.
    if (std::cmp_less(founders.size(), terms_.size) || founders.at(0).token != self_.token) return;
    Generation first{.number = last_.number + 1,
                     .founded = last_.number + 1,
                     .first_size = terms_.size,
                     .resume = {.steps = terms_.first_step}};
    for (const auto& [rank, member] : founders)
      first.members.emplace_back(member).role = rank == 0 ? Role::holder : Role::founder;
    store_.ask([first, lines = description()](const JobKeys& keys) {
      keys.describe(first.founded, lines);
      keys.propose(first);
      keys.raise_alarm(first.number);  // for members that a firewall has made look dead
    });
  }

  /// The last applicant for each of the job's first ranks that is still there.
  std::map<int, Member> live_founders() {
    const std::vector<Sign> signs = probe_applicants(applicants_, full_probe);
    return store_.ask([signs, all = applicants_, size = terms_.size](const JobKeys& keys) {
      std::map<int, Member> founders;
      for (std::size_t i = 0; i < all.size(); ++i) {
        if (signs[i] == Sign::alive && all[i].rank < size && !keys.farewell_of(all[i].token))
          founders[all[i].rank] = all[i];
      }
      return founders;
    });
  }

  [[noreturn]] void give_up() {
    if (is_too_late()) {
      throw JoinError(cat("rank ", self_.rank, " came to join a job that has finished."),
                      {.ranks = {self_.rank}});
    }
    const std::string late = cat(" within ", patience().count(), " s.");
    if (any_alive_) {
      throw JoinError(
          cat("the running job did not admit rank ", self_.rank, late,
              is_taken() ? " It has a rank of that number. Give each job a store of its own."
                         : " Its ranks admit others only between two steps."),
          {.ranks = {self_.rank}});
    }
    if (all_unreachable()) {
      throw JoinError(
          cat("rank ", self_.rank, " could not reach ", rank_list(unreachable_),
              " of the store's job", late,
              " That job may still be training, so no other starts. Mend the network, or if their "
              "machines are gone, restart the store."),
          {.ranks = unreachable_});
    }
    const std::map<int, Member> founders = live_founders();
    std::vector<int> missing;
    for (int rank = 0; rank < terms_.size; ++rank) {
      if (!founders.contains(rank)) missing.push_back(rank);
    }
    const auto silent = std::ranges::find_if(
        applicants_, [&](const Member& one) { return contains(missing, one.rank); });
    throw JoinError(
        cat("no running job can be reached, and no new one has started", late,
            missing.empty() ? " Rank 0 may be unable to reach the others."
                            : cat(" It lacks ", rank_list(missing), " (of ", terms_.size, ")."),
            silent == applicants_.end()
                ? ""
                : cat(" Rank ", silent->rank, " came, but has ended or cannot be reached",
                      where(*silent), ", which GLOO_SOCKET_IFNAME chooses.")),
        {.ranks = missing});
  }

  static std::string where(const Member& member) {
    return member.address.empty() ? "" : cat(" at ", member.address);
  }

  JobStore& store_;
  const Member& self_;
  const Terms& terms_;
  bool may_found_;
  Generation last_;
  std::vector<Member> applicants_;
  std::vector<int> unreachable_;  ///< The members that do not answer, and have not left.
  std::size_t outvoted_ = 0;
  Clock::time_point began_ = Clock::now();
  Clock::time_point surveyed_;
  Clock::time_point tried_;
  bool applied_ = false;
  bool any_alive_ = false;
  bool running_ = false;  ///< A job of which one member has finished is about to end.
  bool has_finished_ = false;
  bool saw_it_run_ = false;
};

}  // namespace gradsync::detail::elastic
