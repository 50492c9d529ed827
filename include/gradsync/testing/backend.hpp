#pragma once

#include <cstdint>
#include <functional>
#include <future>
#include <string>
#include <vector>

#include "gradsync/testing/detail/backend_exam.hpp"

namespace gradsync {
namespace testing {

/// Collective: returns this rank's end of a new channel, which has not been opened.
using Connect = std::function<backend::Any()>;

}  // namespace testing

namespace detail {

/// The last rank aborts, or stays away, while the others wait for it in a collective.
inline void examine_fault(Examiner& examiner, const testing::Connect& connect, Seconds deadline,
                          bool aborts, bool data) {
  examiner.setting(data ? "in all_reduce" : "in combine_bits");
  // The culprit must outwait the others, or its leaving would end their wait for them.
  BackendExam side(connect(), aborts ? (2 * deadline) + Seconds(2) : deadline, examiner);
  BackendExam exam(connect(), deadline, examiner);
  backend::Any& backend = exam.backend();
  const int culprit = backend.size() - 1;
  const View view = exam.tensor(Numbers(8), DType::f32, true);
  const auto meet = [&] { (void)same_on_all_ranks(side.backend(), side.watch(), 0); };
  meet();  // the abort must not reach a rank that is still setting up

  Watch brief({Seconds(0.2), deadline});
  if (backend.rank() == culprit) {
    if (aborts) backend.abort("the conformance suite told it to");
  } else {
    try {
      std::uint64_t word = 0;
      Watch& watch = aborts ? exam.watch() : brief;
      data ? backend.all_reduce({&view, 1}, 1, watch) : backend.combine_bits({&word, 1}, watch);
      // News of an abort cannot reach a queued kernel. As in a step, the control channel brings it.
      if (aborts && view.memory != Memory::host) backend.combine_bits({&word, 1}, watch);
      backend.drain(watch);
      examiner.require(false, "the wait ended with no error");
    } catch (const TimeoutError&) {
      examiner.require(!aborts, "the wait lasted until the deadline");
      const std::vector<int> missing = backend.roll_call();
      examiner.require(missing.empty() || missing.back() == culprit,
                       "the roll call does not name the rank that stayed away");
    } catch (const PeerError&) {
      examiner.require(aborts, "the wait went on past its deadline");
    } catch (const BackendError& error) {
      // A queued collective may find the culprit's connections closed before the news arrives.
      examiner.require(aborts && data && view.memory != Memory::host, "it threw: ", error.what());
    } catch (const std::exception& error) {  // here, so that this rank stays in step
      examiner.require(false, "it threw: ", error.what());
    }
  }
  try {
    meet();
  } catch (const Error&) {
    examiner.require(false, "a rank's wait did not end");
  }
  backend.abort("the conformance suite is done with it");
}

}  // namespace detail

namespace testing {

/// Collective: checks a backend's collectives, and with two ranks or more, how it fails. Each rank
/// gets a report of what it saw. Three ranks find more than two. `deadline` bounds each wait, so
/// the suite ends unless the backend ignores both deadlines and aborts.
inline Report check_backend(const Connect& connect, Seconds deadline = Seconds(60)) {
  using detail::BackendExam;
  detail::Examiner examiner;
  int ranks = 0;
  bool moves_slices = false;
  const auto rule = [&](std::string name, const std::function<void(BackendExam&)>& examine) {
    examiner.rule(std::move(name), [&] {
      BackendExam exam(connect(), deadline, examiner);
      ranks = exam.backend().size();
      moves_slices = exam.backend().moves_slices();
      try {
        examine(exam);
      } catch (...) {
        exam.backend().abort("an exception was thrown in the conformance suite");
        throw;
      }
    });
  };
  rule("combine_bits gives the OR over all ranks", &BackendExam::control_channel);
  rule("all_reduce gives the scaled sum, in its views only", &BackendExam::all_reduce);
  rule("all_reduce gives the same bits on every rank", &BackendExam::same_bits);
  rule("broadcast copies the root's bytes", &BackendExam::broadcast);
  if (moves_slices) {
    rule("slices may be equal, unequal or empty", [](BackendExam& exam) { exam.slices(); });
  }
  rule("calls may come from another thread",
       [](BackendExam& exam) { std::async(std::launch::async, [&] { exam.broadcast(); }).get(); });
  for (const bool aborts : {true, false}) {
    if (ranks < 2) break;
    examiner.rule(aborts ? "a peer's abort ends a wait with a PeerError"
                         : "the deadline ends a wait with a TimeoutError",
                  [&] {
                    for (const bool data : {true, false}) {
                      detail::examine_fault(examiner, connect, deadline, aborts, data);
                    }
                  });
  }
  return examiner.report();
}

}  // namespace testing
}  // namespace gradsync
