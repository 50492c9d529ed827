#pragma once

#include <cstddef>
#include <cstdint>
#include <future>
#include <vector>

#include "gradsync/testing/detail/samples.hpp"
#include "gradsync/unused/any.hpp"

namespace gradsync::testing {

/// Checks an unused-parameter policy. For a policy that suits only one model, pass that.
inline Report check_unused(const unused::Any& policy, std::vector<Parameter> model = {}) {
  if (model.empty()) model = detail::sample_model(1);
  std::vector<Absence> absences;
  for (const std::uint64_t step : {0U, 1U, 99U, 100U, 4000000000U}) {
    for (const std::uint64_t steps_unused : {std::uint64_t{0}, std::uint64_t{1}, step + 1}) {
      for (ParamId id = 0; id < model.size(); ++id) {
        absences.push_back({id, model[id], step, steps_unused});
      }
    }
  }

  detail::Examiner examiner;
  const auto describe = [&](const Absence& absence) {
    examiner.setting("for ", detail::quote(absence.parameter.name), " in step ", absence.step,
                     " after ", absence.steps_unused, " steps unused");
  };
  std::vector<Verdict> verdicts;
  examiner.rule("every absence gets a verdict", [&] {
    for (const Absence& absence : absences) {
      describe(absence);
      verdicts.push_back(policy.judge(absence));
      examiner.require(verdicts.back() <= Verdict::reject, "the result is not a Verdict");
    }
  });
  examiner.rule("a verdict is the same on every rank and thread", [&] {
    const std::vector<Parameter> others = detail::at_other_addresses(model);
    std::async(std::launch::async, [&] {
      for (std::size_t i = verdicts.size(); i-- > 0;) {
        const Absence& was = absences[i];
        describe(was);
        examiner.require(
            policy.judge({was.id, others[was.id], was.step, was.steps_unused}) == verdicts[i],
            "it depends on an earlier call, on an address or on the thread");
      }
    }).get();
  });
  return examiner.report();
}

}  // namespace gradsync::testing
