#pragma once

#include <cstddef>
#include <functional>
#include <utility>
#include <vector>

#include "gradsync/bucketing/any.hpp"
#include "gradsync/detail/plan/plan_check.hpp"
#include "gradsync/testing/detail/samples.hpp"

namespace gradsync {
namespace detail {

/// One of the inputs that a reducer might give a policy for a model.
struct PlanCase {
  PlanCase(std::vector<Parameter> model, std::size_t seed, bool shuffled)
      : parameters(std::move(model)) {
    const std::size_t frozen_in_four = seed % 5;
    for (ParamId id = parameters.size(); id-- > 0;) {
      parameters[id].frozen = draw(4, seed, id) < frozen_in_four;
      if (!parameters[id].frozen && parameters[id].count() > 0) order.push_back(id);
    }
    for (std::size_t i = order.size(); shuffled && i > 1; --i) {
      std::swap(order[i - 1], order[draw(i, seed, i, 1)]);
    }
    for (const Parameter& parameter : parameters) {
      const bool main_grad = seed % 3 == 0 && size_of(parameter.dtype) == 2;
      accumulation.push_back(main_grad ? DType::f32 : parameter.dtype);
    }
  }

  [[nodiscard]] PlanInput input() const { return {parameters, accumulation, order}; }

  std::vector<Parameter> parameters;
  std::vector<DType> accumulation;
  std::vector<ParamId> order;
};

inline void examine_shards(Examiner& examiner, const bucketing::Any& policy,
                           const std::vector<PlanCase>& cases) {
  const auto for_each_group = [&](const std::function<void(const PlanCase&, int)>& examine) {
    for (const PlanCase& one : cases) {
      for (const int ranks : {1, 2, 3, 8, 100}) {
        examiner.setting("at ", ranks, " ranks");
        examine(one, ranks);
      }
    }
  };
  examiner.rule("shards cover each parameter exactly, one to a rank", [&] {
    for_each_group([&](const PlanCase& one, int ranks) {
      Model model(at_other_addresses(one.parameters), one.accumulation,
                  one.parameters.front().memory);
      for (ParamId id = 0; id < model.size(); ++id) {
        model.add_shards(policy.shards_of(id, model[id], ranks), ranks);
      }
    });
  });
  examiner.rule("shards are the same on every rank and after a restart", [&] {
    for_each_group([&](const PlanCase& one, int ranks) {
      std::vector<Parameter> others = at_other_addresses(one.parameters);
      for (ParamId id = 0; id < others.size(); ++id) {
        others[id].frozen = !others[id].frozen;
        examiner.require(policy.shards_of(id, one.parameters[id], ranks) ==
                             policy.shards_of(id, others[id], ranks),
                         "those of ", quote(others[id].name),
                         " depend on an earlier call, on an address, or on whether it is frozen");
      }
    });
  });
}

}  // namespace detail

namespace testing {

/// Checks a bucketing policy, and its shards if it has any, on models of every dtype and size, with
/// none, some and all of the parameters frozen. For a policy that suits only one model, pass that.
inline Report check_bucketing(const bucketing::Any& policy,
                              const std::vector<Parameter>& model = {}) {
  std::vector<detail::PlanCase> cases;
  cases.reserve(30);
  for (std::size_t seed = 0; seed < 30; ++seed) {
    cases.emplace_back(model.empty() ? detail::sample_model(seed) : model, seed,
                       policy.follows_arrivals());
  }
  detail::Examiner examiner;
  std::vector<Plan> plans;
  examiner.rule("a plan covers the parameters that it is given exactly once", [&] {
    for (const detail::PlanCase& one : cases) {
      examiner.setting("with ", one.order.size(), " of ", one.parameters.size(),
                       " parameters given");
      plans.push_back(policy.plan(one.input()));
      detail::check_plan(plans.back(), one.input());
    }
  });
  examiner.rule("a plan is the same on every rank", [&] {
    for (std::size_t i = plans.size(); i-- > 0;) {
      detail::PlanCase other = cases[i];
      other.parameters = detail::at_other_addresses(other.parameters);
      examiner.require(policy.plan(other.input()) == plans[i],
                       "it depends on an earlier call or on an address");
    }
  });
  if (policy.sharded()) detail::examine_shards(examiner, policy, cases);
  return examiner.report();
}

}  // namespace testing
}  // namespace gradsync
