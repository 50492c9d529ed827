// Checks one policy of each kind with its conformance suite, and then trains with them.

#include <array>
#include <atomic>
#include <cmath>
#include <cstdio>
#include <gradsync/gradsync.hpp>
#include <gradsync/testing/conformance.hpp>
#include <utility>
#include <vector>

#include "blackboard.hpp"
#include "by_layer.hpp"
#include "in_turns.hpp"
#include "matrix.hpp"
#include "only_experts_idle.hpp"
#include "power_sgd.hpp"
#include "top_k.hpp"

namespace {

constexpr int ranks = 3;
std::atomic<bool> all_passed = true;

struct Model {
  std::vector<Matrix> matrices{{"body.weight", 32, 32}, {"body.bias", 1, 32}, {"expert.w", 8, 32}};
  std::vector<MatrixView> views{{&matrices[0]}, {&matrices[1]}, {&matrices[2]}};
};

void show(const char* title, const gradsync::testing::Report& report, bool print = true) {
  if (print || !report.passed()) std::printf("%s\n%s\n", title, report.text().c_str());
  if (!report.passed()) all_passed = false;
}

void check_policies() {
  namespace testing = gradsync::testing;
  const Model model;
  show("MatrixView", testing::check_parameter_views(model.views));
  show("ByLayer", testing::check_bucketing(ByLayer{}));
  show("OnlyExpertsIdle", testing::check_unused(OnlyExpertsIdle{}));
  const auto in_turns = [] { return gradsync::precision::Native{InTurns{.parts = 4}}; };
  show("InTurns", testing::check_precision(in_turns, {.tolerance = 0.1, .steps = 32}));
  show("TopK", testing::check_precision([] { return gradsync::precision::Native{TopK(4)}; },
                                        {.tolerance = 0.1, .steps = 64}));
  show("PowerSgd", testing::check_precision([] { return gradsync::precision::Native{PowerSgd(4)}; },
                                            {.tolerance = 0.1, .steps = 64}));

  std::array<Blackboard::Board, 32> boards;
  gradsync::run_threads(ranks, [&](const gradsync::backend::Threads& me) {
    std::size_t next = 0;
    const auto connect = [&] { return Blackboard(boards.at(next++), me.rank(), ranks); };
    show("Blackboard", testing::check_backend(connect), me.rank() == 0);
  });
}

// Each rank pulls every value towards a target of its own, so the optimum is the targets' mean.
// Only rank 0 uses the expert.
void train(const char* title, Model& model, gradsync::ReducerBase& reducer) {
  const auto target = [](int rank, std::size_t i) {
    return std::sin(static_cast<float>(i)) + (0.1F * static_cast<float>(rank));
  };
  for (int step = 0; step < 400; ++step) {
    for (gradsync::ParamId id = reducer.rank() == 0 ? 3 : 2; id-- > 0;) {
      std::vector<float> gradient = model.matrices[id].values;
      for (std::size_t i = 0; i < gradient.size(); ++i) gradient[i] -= target(reducer.rank(), i);
      reducer.add(id, gradient);
    }
    reducer.finish();
    for (gradsync::ParamId id = 0; id < 3; ++id) {
      const auto gradient = reducer.gradient(id).as<float>();
      for (std::size_t i = 0; i < gradient.size(); ++i) {
        model.matrices[id].values[i] -= 0.02F * gradient[i];
      }
    }
    reducer.clear();
  }
  reducer.check_replicas();

  const std::vector<float>& weight = model.matrices[0].values;
  float off = 0;
  for (std::size_t i = 0; i < weight.size(); ++i) off += std::abs(weight[i] - target(1, i));
  off /= static_cast<float>(weight.size());
  if (!(off < 0.02F)) all_passed = false;
  if (reducer.rank() == 0) {
    std::printf("%s: %zu bytes a step, %.4f from the optimum\n", title, reducer.report().bytes_sent,
                off);
  }
}

}  // namespace

int main() {
  check_policies();

  Blackboard::Board board;
  gradsync::run_threads(ranks, [&](gradsync::backend::Threads threads) {
    Model first;
    gradsync::Reducer exact(first.views, Blackboard(board, threads.rank(), ranks));
    train("Plain over Blackboard", first, exact);

    Model low_rank;
    gradsync::Reducer factored(low_rank.views, threads.duplicate(), {}, ByLayer{},
                               gradsync::precision::Native{PowerSgd(2)});
    train("PowerSgd over Threads", low_rank, factored);

    Model second;
    gradsync::Reducer sparse(second.views, std::move(threads), {}, ByLayer{},
                             gradsync::precision::Native{TopK(16)}, OnlyExpertsIdle{});
    train("TopK over Threads", second, sparse);
  });
  return all_passed ? 0 : 1;
}
