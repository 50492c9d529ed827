#include "gradsync/adapters/torch.hpp"

#include <torch/csrc/distributed/c10d/HashStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>
#include <utility>

#include "gradsync/backend/c10d.hpp"
#include "gradsync/testing/backend.hpp"

#define DOCTEST_CONFIG_IMPLEMENT_WITH_MAIN
#include "c10d_test.hpp"  // and doctest
#include "elastic_test.hpp"

namespace {

using gradsync::run_threads;
using gradsync::TorchReducer;
using gradsync::backend::Threads;

struct Model : torch::nn::Module {
  explicit Model(int rank)
      : weight(register_parameter("weight", torch::full({3}, rank + 2.0))),
        dead(register_parameter("dead", torch::zeros({2}))),
        scale(register_buffer("scale", torch::ones({3}))),
        seen(register_buffer("seen", torch::zeros({}, torch::kLong))),
        table(register_module(
            "table", torch::nn::Embedding(torch::nn::EmbeddingOptions(9, 2).sparse(true)))) {}

  /// Its gradient is `factor * scale`.
  torch::Tensor loss(double factor) { return (weight * scale).sum() * factor; }

  torch::Tensor weight, dead, scale, seen;
  torch::nn::Embedding table;
};

bool is_all(const torch::Tensor& tensor, double value) {
  return tensor.defined() && tensor.eq(value).all().item<bool>();
}

DOCTEST_TEST_CASE("backward leaves the mean, keeps absent absent, and applies buffer rules") {
  run_threads(2, [](Threads backend) {
    const int rank = backend.rank();
    Model model(rank);
    TorchReducer reducer(model, std::move(backend),
                         {.buffer_rules = {{"seen", gradsync::BufferRule::sum_of_changes}}});
    DOCTEST_CHECK(is_all(model.weight, 2));
    for (int step = 1; step <= 3; ++step) {
      model.zero_grad();
      reducer.set_accumulating(true);
      if (rank == 1) model.loss(10).backward();
      reducer.set_accumulating(false);
      model.seen += rank + 1;
      (model.loss(rank + step) + model.table(torch::tensor({4 * rank})).sum()).backward();
      DOCTEST_CHECK(is_all(model.weight.grad(), 5.5 + step));
      DOCTEST_CHECK(!model.dead.grad().defined());
      DOCTEST_CHECK(model.table->weight.grad().indices().equal(torch::tensor({{0, 4}})));
      DOCTEST_CHECK(is_all(model.table->weight.grad().values(), 0.5));
      DOCTEST_CHECK(is_all(model.seen, 3 * step));
    }
  });
}

DOCTEST_TEST_CASE("check_replicas_every names a parameter that has drifted, and training goes on") {
  run_threads(3, [](Threads backend) {
    const int rank = backend.rank();
    Model model(0);
    const TorchReducer reducer(model, std::move(backend), {.reducer = {.check_replicas_every = 1}});
    const auto step = [&] {
      model.zero_grad();
      model.loss(rank).backward();
    };
    step();
    if (rank == 1) model.dead.data().add_(1);
    DOCTEST_CHECK_THROWS_WITH_AS(step(), doctest::Contains("'dead' has other values on rank 1"),
                                 gradsync::DriftError);
    model.dead.data().zero_();
    step();
    DOCTEST_CHECK(is_all(model.weight.grad(), 1));
    model.dead.set_data(torch::zeros({2}));
    DOCTEST_CHECK_THROWS_WITH_AS(step(), doctest::Contains("'dead' was given other memory"),
                                 gradsync::UsageError);
  });
}

DOCTEST_TEST_CASE("a buffer that a live graph has saved keeps its value until that graph has run") {
  run_threads(2, [](Threads backend) {
    const int rank = backend.rank();
    Model model(rank);
    const TorchReducer reducer(model, std::move(backend));
    model.scale.fill_(1 + (2 * rank));
    const torch::Tensor first = model.loss(1);
    const torch::Tensor second = model.loss(1);
    first.backward();
    second.backward();
    DOCTEST_CHECK(is_all(model.weight.grad(), 4));
    DOCTEST_CHECK(is_all(model.scale, 1));
  });
}

DOCTEST_TEST_CASE("a summed buffer whose memory a live graph holds loses no change") {
  run_threads(2, [](Threads backend) {
    const int rank = backend.rank();
    Model model(rank);
    const TorchReducer reducer(model, std::move(backend),
                               {.buffer_rules = {{"scale", gradsync::BufferRule::sum_of_changes}}});
    for (const bool as_alias : {false, true}) {
      const auto before = model.scale[0].item<double>();
      model.zero_grad();
      model.scale += rank + 1;
      {
        const torch::Tensor later =
            (model.weight * (as_alias ? model.scale.detach() : model.scale)).sum();
        for (int step = 0; step < 3; ++step) model.loss(0).backward();
        later.backward();
      }
      DOCTEST_CHECK(is_all(model.weight.grad(), before + 1.5));
      model.scale += 10;
      model.loss(0).backward();
      DOCTEST_CHECK(is_all(model.scale, before + 23));
    }
  });
}

DOCTEST_TEST_CASE("main grads are fp32, and a rank can take part without a batch or abandon") {
  run_threads(2, [](Threads backend) {
    const int rank = backend.rank();
    Model model(rank);
    model.to(torch::kBFloat16);
    TorchReducer reducer(model, std::move(backend), {.main_grad = true});
    if (rank == 0) {
      reducer.set_accumulating(true);
      model.loss(256).backward();
      reducer.set_accumulating(false);
      model.loss(1).backward();
    } else {
      reducer.set_weight(0);
      reducer.take_part();
    }
    DOCTEST_CHECK(is_all(reducer.main_grad(model.weight).to(torch::kDouble), 257));  // not a bf16
    DOCTEST_CHECK(!model.weight.grad().defined());
    reducer.clear();
    if (rank == 0) model.loss(1).backward();
    if (rank == 1) reducer.abandon();
    DOCTEST_CHECK(reducer.report().outcome == gradsync::Outcome::abandoned);
    DOCTEST_CHECK(!reducer.main_grad(model.weight).defined());
  });
}

DOCTEST_TEST_CASE("errors leave backward as gradsync's own types") {
  Model model(0);
  DOCTEST_CHECK_THROWS_AS(
      TorchReducer(model, Threads(), {.buffer_rules = {{"typo", gradsync::BufferRule::mean}}}),
      gradsync::UsageError);
  auto ends = Threads::group(1);
  const TorchReducer reducer(model, std::move(ends[0]));
  DOCTEST_CHECK_THROWS_WITH_AS(TorchReducer(model, Threads()), doctest::Contains("another reducer"),
                               gradsync::UsageError);
  model.dead.set_data(torch::zeros({2}, torch::kDouble));
  model.loss(1).backward();  // which gives it no gradient
  DOCTEST_CHECK_THROWS_WITH_AS((model.loss(1) + model.dead.sum()).backward(),
                               doctest::Contains("'dead' has changed"), gradsync::UsageError);
}

DOCTEST_TEST_CASE("a function that connects no c10d group is refused") {
  const auto store = c10::make_intrusive<c10d::HashStore>();
  run_threads(2, [&](const Threads& end) {
    gradsync::backend::C10d backend(store, end.rank(), end.size(),
                                    [](auto&&... /*arguments*/) { return nullptr; });
    gradsync::Watch watch;
    DOCTEST_CHECK_THROWS_WITH_AS(backend.open(watch), doctest::Contains("returned none"),
                                 gradsync::UsageError);
  });
}

DOCTEST_TEST_CASE("the c10d backend passes the conformance suite") {
  const auto store = c10::make_intrusive<c10d::HashStore>();
  run_threads(3, [&](const Threads& end) {
    const auto group = c10::make_intrusive<c10d::ProcessGroupGloo>(
        store, end.rank(), end.size(), c10d::ProcessGroupGloo::Options::create_default());
    const auto report =
        gradsync::testing::check_backend([&] { return gradsync::backend::C10d(group, store); });
    DOCTEST_CHECK_MESSAGE(report.passed(), report.text());
  });
}

}  // namespace
