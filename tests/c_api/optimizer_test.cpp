#include <array>
#include <cmath>

#include "c_api/calls.hpp"

namespace c_api {
namespace {

/// "a" and "b", which begin as ones and are split evenly, and an optimizer's handle.
struct Trainee {
  explicit Trainee(gradsync_backend* backend, const char* second = "b")
      : reducer(backend, options(), {with_values("a", 0), with_values(second, 1)}) {}
  Trainee(const Trainee&) = delete;
  ~Trainee() { gradsync_optimizer_destroy(optimizer); }

  static gradsync_options options() {
    auto sharded = sized<gradsync_options>();
    sharded.shards = GRADSYNC_SHARDS_EVEN;
    return sharded;
  }

  gradsync_parameter with_values(const char* name, std::size_t id) {
    gradsync_parameter parameter = tensor(name);
    values.at(id).assign(width, 1);
    parameter.data = values.at(id).data();
    return parameter;
  }

  gradsync_status step(std::initializer_list<std::size_t> ids, double gradient,
                       gradsync_update_options update = {0, 0.25, 0, 0}) const {
    OK(gradsync_clear(reducer, nullptr));
    for (const std::size_t id : ids) OK(reducer.give(id, gradient));
    OK(gradsync_finish(reducer, nullptr));
    update.struct_size = sizeof update;
    return gradsync_optimizer_step(optimizer, &update, nullptr);
  }

  void expect(std::size_t id, double wanted, std::uint64_t updates) const {
    CHECK(values.at(id).front() == doctest::Approx(wanted));
    CHECK(values.at(id).back() == doctest::Approx(wanted));
    std::uint64_t count = 0;
    OK(gradsync_optimizer_step_count(optimizer, id, nullptr, &count));
    CHECK(count == updates);
  }

  std::array<std::vector<float>, 2> values;
  Reducer reducer;
  gradsync_optimizer* optimizer = nullptr;
};

TEST_CASE("AdamW takes each parameter's settings, and goes on from two ranks' save on three") {
  const std::array decays{0.0, 1.0};
  const std::array scales{1.0, 2.0};
  // With no first moment, an update is the gradient over the root of the second.
  const gradsync_adamw_options options{sizeof options, -1, 0.5, 0, 7, decays.data(),
                                       scales.data(),  2};
  std::array<std::string, 2> saved;
  on_threads(2, [&](gradsync_backend* backend, int rank) {
    Trainee trainee(backend);
    OK(gradsync_optimizer_adamw(trainee.reducer, &options, nullptr, &trainee.optimizer));
    OK(trainee.step({0}, 8, {0, 0.25, 0, 2}));
    OK(trainee.step({0, 1}, INFINITY));
    trainee.expect(0, 0.75, 1);
    trainee.expect(1, 1, 0);
    auto state = sized<gradsync_view>();
    OK(gradsync_optimizer_state(trainee.optimizer, 0, "exp_avg_sq", nullptr, &state));
    CHECK(state.count == width / 2);
    CHECK(*static_cast<float*>(state.data) == 8);
    const void* data = nullptr;
    std::size_t bytes = 0;
    OK(gradsync_optimizer_save(trainee.optimizer, nullptr, &data, &bytes));
    saved.at(static_cast<std::size_t>(rank)).assign(static_cast<const char*>(data), bytes);
  });
  const std::array<const void*, 2> parts{saved[0].data(), saved[1].data()};
  const std::array sizes{saved[0].size(), saved[1].size()};
  on_threads(3, [&](gradsync_backend* backend, int /*rank*/) {
    Trainee trainee(backend);
    OK(gradsync_optimizer_adamw(trainee.reducer, &options, nullptr, &trainee.optimizer));
    OK(gradsync_optimizer_load(trainee.optimizer, parts.data(), sizes.data(), 2, nullptr));
    OK(trainee.step({0, 1}, 2));
    trainee.expect(0, 1 - (0.25 * 2 / std::sqrt(6 / 0.75)), 2);
    trainee.expect(1, 0, 1);

    Trainee other(backend, "x");
    OK(gradsync_optimizer_adamw(other.reducer, nullptr, nullptr, &other.optimizer));
    refused(gradsync_optimizer_load(other.optimizer, parts.data(), sizes.data(), 2, nullptr),
            "'b' is in the saved state");
    CHECK(std::string(gradsync_last_error()->parameters[0]) == "b");
  });
}

int momentum(void* context, const gradsync_shard_update* shard) {
  auto* weights = static_cast<float*>(shard->weights);
  auto* velocity = static_cast<float*>(shard->state[0]);
  for (std::size_t i = 0; i < shard->count; ++i) {
    velocity[i] += static_cast<const float*>(shard->gradient)[i];
    weights[i] -= static_cast<float>(shard->learning_rate) * velocity[i];
  }
  CHECK(shard->offset == *static_cast<std::size_t*>(context) * shard->count);
  CHECK(shard->last_in_bucket == 1);
  return shard->step == 3 && shard->offset > 0 ? 5 : 0;
}

TEST_CASE("a rule in C gets clipped gradients and its state, and its failure ends every rank") {
  on_threads(2, [](gradsync_backend* backend, int rank) {
    Trainee trainee(backend);
    auto context = static_cast<std::size_t>(rank);
    const char* name = "velocity";
    const gradsync_rule rule{sizeof rule, &name, 1, momentum, &context, 0};
    OK(gradsync_optimizer_create(trainee.reducer, &rule, nullptr, &trainee.optimizer));
    OK(trainee.step({1}, 1));
    OK(trainee.step({1}, 100, {0, 0.25, 16, 0}));  // to ones
    trainee.expect(1, 0.25, 2);
    fails(trainee.step({1}, 1), rank == 1 ? GRADSYNC_ERROR_ABORTED : GRADSYNC_ERROR_PEER,
          "the update of 'b' returned 5 on rank 1");
  });
}

TEST_CASE("an optimizer's functions refuse bad arguments") {
  on_threads(1, [](gradsync_backend* backend, int /*rank*/) {
    Trainee trainee(backend);
    gradsync_optimizer*& made = trainee.optimizer;
    auto options = sized<gradsync_adamw_options>();
    const double one = 1;
    options.rate_scales = &one;
    options.parameter_count = 1;
    refused(gradsync_optimizer_adamw(trainee.reducer, &options, nullptr, &made),
            "has 2 parameters");
    options = {sizeof options, -0.5, 0, 0, 0, nullptr, nullptr, 0};
    refused(gradsync_optimizer_adamw(trainee.reducer, &options, nullptr, &made), "beta1 = -0.5");
    auto rule = sized<gradsync_rule>();
    refused(gradsync_optimizer_create(trainee.reducer, &rule, nullptr, &made), "'update' is NULL");
    rule.update = momentum;
    rule.state_count = 1;
    refused(gradsync_optimizer_create(trainee.reducer, &rule, nullptr, &made), "'state_names'");
    refused(trainee.step({0}, 1), "'optimizer' is NULL");
    OK(gradsync_optimizer_adamw(trainee.reducer, nullptr, nullptr, &made));
    refused(gradsync_optimizer_step(made, nullptr, nullptr), "gradsync_update_options is NULL");
    refused(gradsync_optimizer_load(made, nullptr, nullptr, 1, nullptr), "'parts' is NULL");
    auto* wrong = reinterpret_cast<gradsync_optimizer*>(trainee.reducer.handle);
    refused(gradsync_optimizer_load(wrong, nullptr, nullptr, 0, nullptr),
            "not a gradsync_optimizer");
    gradsync_optimizer_destroy(wrong);
    OK(trainee.step({0}, 1));
  });
}

}  // namespace
}  // namespace c_api
