#pragma once

#include <algorithm>
#include <cstddef>
#include <exception>
#include <functional>
#include <future>
#include <memory>
#include <mutex>
#include <string_view>
#include <utility>
#include <vector>

#include "gradsync/elastic/detail/job_store.hpp"
#include "gradsync/elastic/detail/probe.hpp"

namespace gradsync::detail::elastic {

/// Watches for the end of a generation on the store's thread, so that no step waits for the store.
class Lookout {
 public:
  explicit Lookout(JobStore& store) : store_(store) {}

  /// Begins anew, for member `index` of this generation.
  void watch(const Generation& generation, std::size_t index) {
    const std::scoped_lock lock(mutex_);
    const std::uint64_t next = generation.number + 1;
    // Each member probes only the next, since one that finds a death raises the alarm for all.
    const Member successor = generation.members[(index + 1) % generation.members.size()];
    trouble_ = Question([next, successor](const JobKeys& keys) {
      return keys.has_alarm(next) || keys.farewell_of(successor.token) ||
             probe({&successor, 1}, quick_probe).front() == Sign::dead;
    });
    applicant_ = {};
    interval_ = usual_interval;
    if (index > 0) return;
    applicant_ = Question([next, ranks = ranks_of(generation.members),
                           known = std::make_shared<Applicants>()](const JobKeys& keys) {
      return known->any_waits(keys, next, ranks);
    });
  }

  /// Whether a member has died or left, or has given the generation up. Any thread may ask.
  [[nodiscard]] bool sees_trouble() { return ask(trouble_); }
  /// Whether a live process waits for a free rank. Only the first member looks.
  [[nodiscard]] bool sees_applicant() { return ask(applicant_); }

 private:
  /// It is asked again and again, until the answer is yes.
  struct Question {
    Question() = default;
    explicit Question(std::function<bool(const JobKeys&)> call) : look(std::move(call)) {}

    std::function<bool(const JobKeys&)> look;
    std::future<bool> answer;
    Clock::time_point asked;
    bool yes = false;
  };

  struct Applicants {
    std::vector<Member> all;
    std::vector<Token> gone;

    bool any_waits(const JobKeys& keys, std::uint64_t next, const std::vector<int>& taken) {
      keys.read_applicants(next, all);
      return std::ranges::any_of(all, [&](const Member& one) {
        if (contains(taken, one.rank) || contains(gone, one.token)) return false;
        const Sign sign =
            keys.farewell_of(one.token) ? Sign::dead : probe({&one, 1}, quick_probe).front();
        if (sign == Sign::dead) gone.push_back(one.token);
        return sign == Sign::alive;
      });
    }
  };

  bool ask(Question& question) {
    const std::scoped_lock lock(mutex_);
    if (question.yes || !question.look) return question.yes;
    if (question.answer.valid()) {
      if (question.answer.wait_for(Seconds::zero()) != std::future_status::ready) return false;
      try {
        question.yes = std::exchange(question.answer, {}).get();
        interval_ = usual_interval;
      } catch (const std::exception& error) {
        back_off(error);
      }
    }
    if (!question.yes && Clock::now() - question.asked > interval_) {
      question.asked = Clock::now();
      question.answer = store_.start(question.look);
    }
    return question.yes;
  }

  /// A job without faults needs no store, but a `TCPStore` prints a stack trace for each failure.
  void back_off(const std::exception& error) {
    if (interval_ == usual_interval) {
      const std::string_view cause = error.what();
      store_.warn(
          cat("the job's store has failed. Unless it recovers, no rank can join, and the next "
              "fault ends the job. The cause: ",
              cause.substr(0, cause.find('\n'))));
    }
    interval_ = std::min(30 * interval_, Seconds(3600));
  }

  static constexpr Seconds usual_interval{0.15};

  JobStore& store_;
  Seconds interval_ = usual_interval;
  std::mutex mutex_;
  Question trouble_;
  Question applicant_;
};

}  // namespace gradsync::detail::elastic
