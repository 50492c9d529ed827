#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <functional>
#include <future>
#include <memory>
#include <optional>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "gradsync/detail/comm/agreement.hpp"
#include "gradsync/elastic/detail/application.hpp"
#include "gradsync/elastic/detail/lookout.hpp"
#include "gradsync/elastic/detail/numbering.hpp"
#include "gradsync/elastic/detail/round.hpp"
#include "gradsync/elastic/detail/transition.hpp"
#include "gradsync/elastic/group.hpp"

namespace gradsync::detail::elastic {

/// One rank's membership of a job that may lose ranks. It knows nothing of reducers.
///
/// Each operation ends with a barrier, and counts once a rank has passed that. If anything fails,
/// a `Round` chooses the next generation, and decides whether the operation counts. Then every
/// survivor drops the first step that does not, and builds a new reducer. So all see the same
/// outcomes, and their states stay equal with no transfer.
///
/// Calls come from one thread at a time. After an error that ends the membership, they throw it
/// again.
class Membership {
 public:
  Membership(ElasticGroup group, int min_ranks, WaitOptions wait, std::vector<Fact> facts,
             std::uint64_t first_step = 0)
      : transport_(std::move(group.transport)),
        min_ranks_(min_ranks),
        wait_(std::move(wait)),
        terms_{group.size, group.restarted, wait_.deadline, std::move(facts), first_step},
        store_(transport_.store, wait_) {
    check_arguments(group.rank);
    terms_.facts.insert(terms_.facts.begin(), {{transport_.kind}, {cat("min_ranks ", min_ranks)}});
    if (!transport_.address.empty()) port_.emplace(transport_.address);
    std::random_device random;
    self_ = {group.rank, (Token{random()} << 32U) | random(), transport_.address,
             port_ ? port_->number() : 0};
  }
  Membership(const Membership&) = delete;
  Membership& operator=(const Membership&) = delete;

  /// Its last owner leaves the job. A forked child, which has none of its threads, keeps it.
  static std::shared_ptr<Membership> create(auto... arguments) {
    return {new Membership(std::move(arguments)...), [](Membership* self) {
              if (self->home_.forked()) return keep_for_good({self, [](const Membership*) {}});
              self->leave(std::uncaught_exceptions() <= self->exceptions_);
              delete self;
            }};
  }

  /// Waits until this rank is a member. With `only_founds` it returns at once if the job runs.
  void enter(bool only_founds) {
    guarded([&] {
      if (is_member()) return;
      Generation found = Application(store_, self_, terms_, generation_.number == 0)
                             .run(admitted_in_, only_founds);
      if (generation_.number > 0 && found.founded != generation_.founded)
        stop("the job ended while it was joining");
      if (found.index_of(self_.token) < 0) {
        generation_ = std::move(found);
        return;
      }
      admitted_in_ = found.number;
      progress_ = found.resume;
      adopt(std::move(found));
    });
  }

  [[nodiscard]] bool is_member() const noexcept { return index_ >= 0; }
  [[nodiscard]] bool is_newcomer() const noexcept { return self_.role == Role::newcomer; }
  [[nodiscard]] int rank() const noexcept { return self_.rank; }
  [[nodiscard]] std::uint64_t steps() const noexcept { return progress_.steps; }
  [[nodiscard]] std::uint64_t generation() const noexcept { return generation_.number; }
  /// Of the latest generation, and of the one for which the reducer was built.
  [[nodiscard]] std::vector<int> ranks() const { return ranks_of(generation_.members); }
  [[nodiscard]] std::vector<int> reducer_ranks() const { return ranks_of(built_.members); }

  /// In `set_up`, for the reducer: its waits end when the generation does. They must not outlive
  /// this object.
  [[nodiscard]] WaitOptions wait_options() {
    WaitOptions options = Numbering(ranks()).logging(wait_);
    options.interrupted = [this] { return is_interrupted() || is_disturbed(); };
    return options;
  }
  [[nodiscard]] bool is_disturbed() { return stale_ || lookout_.sees_trouble(); }

  /// In `set_up`: the host backend for the reducer.
  [[nodiscard]] backend::Any reducer_backend() const { return connect("reducer"); }

  /// In `set_up` and `collective`: a host channel of the members. Its first use is collective.
  Channel& channel() {
    if (!channel_) {
      WaitOptions options = Numbering(ranks()).logging(wait_);
      options.interrupted = [this] { return is_interrupted() || lookout_.sees_trouble(); };
      channel_.emplace(connect("members"), std::move(options));
    }
    return *channel_;
  }

  /// After a step, it says that the step was dropped.
  [[nodiscard]] bool owes_set_up() const noexcept {
    return built_.number < generation_.number && progress_.steps == generation_.resume.steps;
  }

  /// If a new reducer is due, runs `build` until it has succeeded on all members, and returns the
  /// change. `build` is collective. It first destroys the last reducer.
  std::optional<MembershipChange> set_up(const std::function<void(const Setup&)>& build) {
    std::optional<MembershipChange> change;
    guarded([&] {
      while (owes_set_up()) {
        const Generation building = generation_;
        stale_ = false;
        std::exception_ptr failure = attempt([&] {
          const Setup setup = setup_of(generation_, self_);
          Channel& members = channel();
          if (setup.has_founders) require_same(members, manifest_of_facts(terms_.facts));
          build(setup);
        });
        const bool prepared = !failure;
        if (prepared) {
          self_.role = Role::holder;
          failure = attempt([&] { barrier(Task::setup); });
        }
        if (failure && !recover(Task::setup, prepared, failure)) continue;
        if (!failure || progress_.steps < generation_.resume.steps) change = built(building);
      }
    });
    return change;
  }

  /// Ends a step in which this rank's reducer has its result, or has thrown `failure`. Returns
  /// whether the step counts. If not, `set_up` must follow. `verdict` is the error of a step that
  /// is complete on every rank, if any, and becomes the one that this rank should throw.
  bool end_step(const std::exception_ptr& failure, std::exception_ptr& verdict) {
    bool counts = false;
    guarded([&] {
      if (failure) require_survivable(Numbering(reducer_ranks()).error(failure));
      if (!stale_) counts = conclude(Task::step, failure);
      ++progress_.operations;
      ++progress_.steps;
      if (!counts) verdict = nullptr;
      if (verdict) verdict = expel_drifted(Numbering(reducer_ranks()).error(verdict));
    });
    return counts;
  }

  /// Runs `work(channel())` until it has succeeded on all members, who may become fewer.
  void collective(const std::function<void(Channel&)>& work) {
    guarded([&] {
      const auto run = [&] {
        channel().label({"a collective of the members"});
        work(channel());
      };
      for (bool counts = false; !counts;) counts = conclude(Task::collective, attempt(run));
      ++progress_.operations;
    });
  }

  /// Whether a process waits to join. The members agree on that in each step.
  [[nodiscard]] bool has_applicant() const noexcept { return has_applicant_; }

  /// Between two iterations of the loop, on all members: admits applicants. `set_up` must follow.
  void admit() {
    guarded([&] {
      if (has_applicant_) (void)change_generation({.task = Task::admission}, {});
    });
  }

  /// After `set_up`, on a rank that does not know where the job's loop ends.
  void stop_if_a_lost_rank_finished() {
    guarded([&] {
      for (const Member& lost : lost_) {
        const auto farewell =
            store_.ask([lost](const JobKeys& keys) { return keys.farewell_of(lost.token); });
        if (!farewell || farewell->kind != Farewell::Kind::finished) continue;
        leave(false);  // so that it does not count against the others' majority
        stop(cat("rank ", lost.rank,
                 " has finished, and this rank's loop never asked how far the job had come"));
      }
    });
  }

  /// Tells the others that this rank will not come again, because it has `finished` or not.
  void leave(bool finished) noexcept {
    bid_farewell(finished ? Farewell::Kind::finished : Farewell::Kind::failed);
  }

  /// Leaves, and frees the connections.
  void close(bool finished) noexcept {
    leave(finished);
    if (!home_.forked()) channel_.reset();
  }

  void throw_if_ended() const {
    if (ended_) std::rethrow_exception(ended_);
  }

 private:
  /// Rounds in a row that change nothing, and admissions that fail, after which a rank gives up.
  static constexpr int most_attempts = 5;

  void check_arguments(int rank) const {
    if (!transport_.store) throw UsageError("the ElasticGroup is empty.");
    if (terms_.size < 1 || terms_.size > limits::ranks || rank < 0 || rank >= limits::ranks) {
      throw UsageError(cat("there can be no rank ", rank, " in a job of ", terms_.size,
                           " ranks. The limit is ", limits::ranks, " ranks."));
    }
    if (min_ranks_ < 1 || min_ranks_ > terms_.size) {
      throw UsageError(cat("min_ranks is ", min_ranks_, ", but it must be from 1 to the job's ",
                           terms_.size, " ranks."));
    }
    if (!(wait_.deadline > Seconds::zero()))
      throw UsageError(
          cat("the deadline is ", wait_.deadline.count(), " s, but it must be positive."));
  }

  /// Whatever `work` throws ends the membership.
  template <class Work>
  void guarded(Work work) {
    home_.refuse_if_forked();
    throw_if_ended();
    if (has_left_) throw UsageError("this rank has left the job.");
    try {
      return work();
    } catch (const MembershipError& error) {
      // A loop saves its model on that error, which a rank without the job's state must not.
      ended_ = built_.number > 0
                   ? std::current_exception()
                   : std::make_exception_ptr(JoinError(error.what(), {.ranks = error.ranks()}));
    } catch (...) {
      ended_ = std::current_exception();
    }
    leave(false);
    throw_if_ended();
  }

  template <class Work>
  static std::exception_ptr attempt(Work work) {
    try {
      work();
    } catch (...) {
      return std::current_exception();
    }
    return nullptr;
  }

  [[nodiscard]] backend::Any connect(const char* use) const {
    return transport_.connect(cat("generation-", generation_.number, "-", use), index_,
                              static_cast<int>(generation_.members.size()));
  }

  /// Whether this rank has come to a running job, and has not yet been set up in it.
  [[nodiscard]] bool is_joining() const noexcept {
    return built_.number == 0 && admitted_in_ != generation_.founded;
  }

  bool is_interrupted() {
    if (wait_.interrupted && wait_.interrupted()) interrupted_ = true;
    return interrupted_;
  }

  void barrier(Task task) {
    // Once all members are ranks above the job's first size, ranks 0 to size - 1 could start a
    // second job in a restarted store. So the lowest member checks the store in each step.
    if (task == Task::step && index_ == 0 &&
        self_.rank >= std::min(generation_.first_size, terms_.size))
      store_.ask([own = generation_](const JobKeys& keys) { keys.require_generation(own); });
    std::uint64_t applicant = task == Task::step && lookout_.sees_applicant() ? 1 : 0;
    channel().label({"the members' agreement", progress_.steps});
    channel().combine_bits({&applicant, 1});
    has_applicant_ = has_applicant_ || applicant != 0;
  }

  /// Returns whether the operation counts.
  bool conclude(Task task, std::exception_ptr failure) {
    const bool prepared = !failure;
    if (prepared) failure = attempt([&] { barrier(task); });
    if (!failure) {
      futile_rounds_ = 0;
      return true;
    }
    (void)recover(task, prepared, failure);
    return ended_ || progress_.operations < generation_.resume.operations;
  }

  /// Makes the ranks that have drifted leave, if the others can be told to be right.
  std::exception_ptr expel_drifted(const std::exception_ptr& verdict) {
    try {
      std::rethrow_exception(verdict);
    } catch (const DriftError& error) {
      const std::vector<int> leaving = drifted_ranks(built_, error.ranks(), steps());
      if (leaving.empty()) return verdict;
      const std::string text =
          cat(error.what(), " The job goes on without ", rank_list(leaving), ".");
      if (!contains(leaving, self_.rank)) {
        Watch(wait_).warn(text);
        return nullptr;
      }
      leave(false);
      return ended_ = std::make_exception_ptr(
                 DriftError(text, {error.step(), leaving, error.parameters()}));
    } catch (...) {
      return verdict;
    }
  }

  /// Rethrows an error that no lost rank can have caused. Otherwise says who is overdue.
  Round::Overdue require_survivable(const std::exception_ptr& failure) {
    const auto note = [&](const Error& error) {
      if (cause_.text.empty()) cause_ = {error.what(), error.ranks()};
    };
    try {
      std::rethrow_exception(failure);
    } catch (const TimeoutError& error) {
      note(error);
      return {true, error.ranks()};
    } catch (const PeerError& error) {
      note(error);
    } catch (const BackendError& error) {
      if (futile_rounds_ >= 2) throw;  // so it is this rank's own device or network
      note(error);
    } catch (const AbortedError&) {
      if (is_interrupted() || !is_disturbed()) throw;
      note(Error("a rank has ended, or has seen another fail."));
    } catch (const Error& error) {
      // What a newcomer disagrees with, or lacks in the set-up, is its own end and not the job's.
      const bool concerns_all =
          owes_set_up() || dynamic_cast<const MismatchError*>(&error) != nullptr;
      if (!concerns_all || !has_others_on_trial(generation_, self_, steps())) throw;
      note(error);
    }
    return {};
  }

  /// Returns false if this rank was joining, has lost its place, and has been admitted again.
  bool recover(Task task, bool prepared, const std::exception_ptr& failure) {
    const Round::Overdue overdue = require_survivable(Numbering(ranks()).error(failure));
    if (channel_) channel_->fail(failure);
    const std::size_t before = generation_.members.size();
    if (change_generation({.task = task, .prepared = prepared}, overdue)) {
      futile_rounds_ = generation_.members.size() < before ? 0 : futile_rounds_ + 1;
      if (futile_rounds_ < most_attempts) return true;
      stop(cat("the same ranks have failed ", most_attempts, " times in a row"));
    }
    if (++failed_admissions_ == most_attempts)
      stop(cat("it was admitted ", most_attempts, " times, but never got the job's state"));
    self_.role = Role::newcomer;
    index_ = -1;
    channel_.reset();
    enter(false);
    return false;
  }

  /// Returns false if this rank is not in the next generation, but may apply again.
  bool change_generation(CheckIn own, const Round::Overdue& overdue) {
    own.progress = progress_;
    own.role = self_.role;
    Round round(store_, generation_, self_.token);
    round.check_in(own);
    if (is_newcomer()) return false;
    std::optional<Generation> next = round.conclude(min_ranks_, wait_.deadline, overdue);
    if (next && next->index_of(self_.token) >= 0) {
      adopt(std::move(*next));
      return true;
    }
    if (next && is_joining()) return false;
    const std::exception_ptr error = attempt([&] {
      stop(next ? cat("it was voted out as stalled or cut off, and ",
                      rank_list(ranks_of(next->members)), " went on without it")
                : round.obstacle());
    });
    // A result that some rank has used is this rank's too. The next call throws.
    if (own.task == Task::setup || !own.prepared || !round.has_ended(progress_.operations))
      std::rethrow_exception(error);
    ended_ = error;
    return true;
  }

  void adopt(Generation next) {
    generation_ = std::move(next);
    index_ = generation_.index_of(self_.token);
    self_ = generation_.members[static_cast<std::size_t>(index_)];
    lookout_.watch(generation_, static_cast<std::size_t>(index_));
    channel_.reset();
    has_applicant_ = false;
    stale_ = true;
  }

  /// Notes that the reducer is one of that generation's, and logs the change.
  MembershipChange built(const Generation& now) {
    MembershipChange change =
        change_between(is_joining() ? before_admission(now, self_) : built_, now, progress_.steps);
    const std::string cause = std::exchange(cause_, {}).sentence(change);
    if (now.number != now.founded)
      Watch(wait_).warn(cat("rank ", self_.rank, ": ", change_text(change), cause));
    lost_ = std::exchange(built_, now).members;
    std::erase_if(lost_, [&](const Member& one) { return now.index_of(one.token) >= 0; });
    return change;
  }

  [[noreturn]] void stop(const std::string& reason) {
    bid_farewell(Farewell::Kind::outvoted);
    throw MembershipError(
        cat("step ", progress_.steps, ": rank ", self_.rank, " stops, because ", reason,
            built_.number > 0 ? ". Its parameters are whole, and can be saved." : ".",
            cause_.text.empty() ? "" : " It saw: " + cause_.text),
        {progress_.steps, {self_.rank}});
  }

  /// It waits only briefly for the store, since the process may be about to end.
  void bid_farewell(Farewell::Kind kind) noexcept try {
    if (home_.forked() || std::exchange(has_left_, true)) return;
    const std::uint64_t next = is_member() ? generation_.number + 1 : 0;
    const auto sent =
        store_.start([=, self = self_.token, done = progress_.operations](const JobKeys& keys) {
          keys.bid_farewell(self, {kind, done});
          if (next > 0) keys.raise_alarm(next);
        });
    (void)sent.wait_for(Seconds(1));
    if (channel_) channel_->leave("it has left the job");
  } catch (...) {
    // The others find out when its process ends, or at the deadline.
  }

  ElasticTransport transport_;
  int min_ranks_;
  WaitOptions wait_;
  Application::Terms terms_;
  HomeProcess home_;
  int exceptions_ = std::uncaught_exceptions();
  std::optional<ProbePort> port_;
  JobStore store_;
  Lookout lookout_{store_};

  Member self_;
  Generation generation_;
  Generation built_;          ///< The one that the reducer was built for.
  std::vector<Member> lost_;  ///< In the last change.
  int index_ = -1;
  std::uint64_t admitted_in_ = 0;
  Progress progress_;
  std::optional<Channel> channel_;
  std::atomic<bool> stale_ = false;  ///< The reducer is of an earlier generation.
  std::atomic<bool> interrupted_ = false;
  bool has_applicant_ = false;
  bool has_left_ = false;
  int futile_rounds_ = 0;
  int failed_admissions_ = 0;
  Cause cause_;
  std::exception_ptr ended_;
};

}  // namespace gradsync::detail::elastic
