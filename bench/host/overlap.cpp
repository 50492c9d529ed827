// Steps over a slow link: how much of the transfer hides behind a backward pass that sleeps, and
// how much of it a policy saves.

#include <numeric>
#include <random>
#include <thread>

#include "contest.hpp"

namespace bench {
namespace {

enum class Schedule : std::uint8_t { steady, irregular, layerdrop };

std::string layer_of(const Parameter& parameter) {
  return parameter.name.substr(0, parameter.name.rfind('.'));
}

/// The parameters that arrive in one step, in order. `live` of them can be used.
std::vector<ParamId> backward_pass(Schedule schedule, const std::vector<Parameter>& parameters,
                                   std::size_t live, std::mt19937& random) {
  std::vector<ParamId> order;
  bool dropped = false;
  for (ParamId id = live; id-- > 0;) {
    if (id + 1 == live || layer_of(parameters[id]) != layer_of(parameters[id + 1])) {
      dropped = schedule == Schedule::layerdrop && random() % 5 == 0;
    }
    if (!dropped) order.push_back(id);
  }
  // The classifier's weight comes at the start and again at the very end, as a tied embedding does.
  if (schedule == Schedule::irregular) order.push_back(live - 2);
  return order;
}

/// Sleeps while it waits, since the ranks outnumber the cores.
void line_up() {
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Ibarrier(MPI_COMM_WORLD, &request);
  for (int done = 0; MPI_Test(&request, &done, MPI_STATUS_IGNORE), done == 0;) {
    std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
}

/// Returns the longest time that a rank spent in `finish`. Copies count towards the sleeps.
double exposed_in_step(ReducerBase& reducer, const Tensors& gradients,
                       const std::vector<ParamId>& order, Seconds per_tensor) {
  reducer.clear();
  line_up();
  auto due = std::chrono::steady_clock::now() + Seconds(0);
  for (const ParamId id : order) {
    std::this_thread::sleep_until(due += per_tensor);
    reducer.add(id, gradients[id]);
  }
  if (per_tensor == Seconds(0)) line_up();
  return slowest(seconds_of([&] { reducer.finish(); }));
}

/// The fastest of three steps that send everything in `finish`.
double transfer_seconds(const Tensors& gradients, bucketing::Any bucketing = {},
                        precision::Any precision = {}) {
  AnyReducer reducer(read_set("resnet50"), shared_memory(), {.launch = Launch::manual},
                     std::move(bucketing), std::move(precision));
  std::vector<ParamId> all(gradients.size());
  std::iota(all.rbegin(), all.rend(), 0);
  const auto transfer = [&] { return exposed_in_step(reducer, gradients, all, Seconds(0)); };
  const double fastest = std::min({transfer(), transfer(), transfer()});
  for (const ParamId id : all) require_value(reducer.gradient(id), mean_value());
  return fastest;
}

void overlap_policies(benchmark::State& state) {
  const Tensors gradients(read_set("resnet50"), DType::f32, own_value());
  for ([[maybe_unused]] auto iteration : state) {
    const double fp32 = transfer_seconds(gradients);
    const auto compare = [&](const std::string& key, double seconds) {
      record(key, "resnet50", seconds / fp32);
    };
    compare("link_sharded", transfer_seconds(gradients, bucketing::Sharded<>()));
    compare("link_wire_bf16", transfer_seconds(gradients, {}, precision::Native<wire::Bf16>()));
    compare("link_wire_int8", transfer_seconds(gradients, {}, precision::Native<wire::Int8>()));
  }
}

void overlap(benchmark::State& state, Schedule schedule, const std::string& key) {
  std::vector<Parameter> parameters = read_set("resnet50");
  const std::size_t live = parameters.size();
  const Tensors gradients(parameters, DType::f32, own_value());
  std::mt19937 random(static_cast<unsigned>(world_rank()) + 1);

  const double transfer_time = transfer_seconds(gradients);

  if (schedule == Schedule::irregular) {
    parameters.push_back({"dead.weight", {1000, 2048}});
    parameters.push_back({"dead.bias", {1000}});
  }
  AnyReducer reducer(parameters, shared_memory(), {}, bucketing::ByArrival());
  const std::size_t arrivals = live + (schedule == Schedule::irregular ? 1 : 0);
  const Seconds per_tensor(1.25 * transfer_time / static_cast<double>(arrivals));
  const auto step = [&] {
    return exposed_in_step(reducer, gradients, backward_pass(schedule, parameters, live, random),
                           per_tensor);
  };
  for (int warm_up = 0; warm_up < 3; ++warm_up) step();
  double exposed = 0;
  for ([[maybe_unused]] auto iteration : state) exposed += step();
  exposed /= static_cast<double>(state.iterations());
  if (schedule != Schedule::layerdrop) require_value(reducer.gradient(0), mean_value());

  state.counters["transfer_ms"] = 1e3 * transfer_time;
  state.counters["exposed_ms"] = 1e3 * exposed;
  record("ms." + key + "_transfer", "resnet50", 1e3 * transfer_time);
  record("ms." + key + "_exposed", "resnet50", 1e3 * exposed);
  record(key, "resnet50", 1 - (exposed / transfer_time));
}

BENCHMARK(overlap_policies)->Iterations(1);
BENCHMARK_CAPTURE(overlap, steady, Schedule::steady, "overlap_steady")->Iterations(5);
BENCHMARK_CAPTURE(overlap, irregular, Schedule::irregular, "overlap_irregular")->Iterations(5);
BENCHMARK_CAPTURE(overlap, layerdrop, Schedule::layerdrop, "overlap_layerdrop")->Iterations(10);

}  // namespace
}  // namespace bench
