#pragma once

// A sharded optimizer on any backend against an unsharded one in fp64. A seed gives the model and
// each step: unused, repeated and late gradients, steps that are abandoned or not finite, a frozen
// parameter, values that the caller changes, and the step after which other ranks take over.

#include <doctest/doctest.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <gradsync/adamw.hpp>
#include <limits>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "support/property.hpp"

namespace support::optimizing {

using Doubles = std::vector<double>;
using MakeAdamW = std::function<UpdateRule(ReducerBase&, const AdamWOptions&, const AdjustAdamW&)>;

inline constexpr std::size_t steps = 14;
inline constexpr ParamId never_used = 1;
inline constexpr ParamId thawed = 2;  ///< Frozen until its first gradient.
inline constexpr AdamWOptions settings{.beta1 = 0.8, .beta2 = 0.95, .epsilon = 1e-3};

inline void adjust(ParamId id, const Parameter& /*parameter*/, AdamWOptions& own) {
  own.weight_decay = id % 2 == 0 ? 0.5 : 0;
  own.rate_scale = id % 3 == 0 ? 0.5 : 1;
}

/// What a seed decides.
struct Script {
  explicit Script(std::uint64_t number) : seed(number), adam(number % 3 != 0) {
    Random random(seed);
    for (ParamId id = 0; id < 8; ++id) {
      const std::size_t count = id == 5 ? 2100 : (id == 6 ? random.below(3) : random.below(300));
      model.push_back(
          {"p" + std::to_string(id),
           {static_cast<std::int64_t>(count)},
           std::array{DType::f32, DType::bf16, DType::f16, DType::f64}[random.below(4)]});
    }
    model[thawed].frozen = true;
    // Clipping in place would round a 16-bit gradient, which the reference does not.
    main_grad = !adam || random.chance(50);
    handover = 1 + random.below(steps - 1);
  }

  struct Step {
    UpdateOptions options;
    double reducers_scale;
    bool abandoned;
    bool overflows;
    ParamId overwritten;  ///< Before the step. Mostly past the last parameter.
    /// Its sums are exact in every type.
    [[nodiscard]] double scale() const { return options.loss_scale * reducers_scale; }
  };

  [[nodiscard]] Step step(std::size_t number) const {
    Random random(seed, 1, number);
    const std::size_t scaled = random.below(3);
    return {{0.02 + (0.01 * random.value()), std::array{0.0, 5.0, 1e3}[random.below(3)],
             scaled == 1 ? 64.0 : 1.0},
            scaled == 2 ? 16.0 : 1.0,
            random.chance(8),
            random.chance(12),
            random.below(6 * model.size())};
  }

  /// The parameters that get a contribution on a rank, in order.
  [[nodiscard]] std::vector<ParamId> arrivals(std::size_t number, int rank) const {
    Random shared(seed, 2, number);
    Random own(seed, 3 + static_cast<std::uint64_t>(rank), number);
    std::vector<ParamId> ids;
    for (ParamId id = model.size(); id-- > 0;) {
      const bool idle = shared.chance(20) || id == never_used || (id == thawed && number < 5);
      if (!idle && own.chance(85)) ids.push_back(id);
    }
    if (!ids.empty() && own.chance(40)) ids.push_back(ids[own.below(ids.size())]);  // late
    return ids;
  }

  [[nodiscard]] Doubles gradient(std::size_t number, int rank, std::size_t arrival,
                                 ParamId id) const {
    Random random(seed, 100 + number, (static_cast<std::uint64_t>(rank) * 100) + arrival);
    Doubles values(model[id].count());
    for (double& value : values) value = (static_cast<double>(random.below(17)) - 8) / 16;
    if (step(number).overflows && rank == 0 && !values.empty()) {
      values.back() = std::numeric_limits<double>::infinity();
    }
    return values;
  }

  [[nodiscard]] Doubles first_values(ParamId id) const {
    Random random(seed, 50, id);
    Doubles values(model[id].count());
    for (double& value : values) value = (static_cast<double>(random.below(65)) - 32) / 32;
    return values;
  }

  std::uint64_t seed;
  bool adam;  ///< Or else the unfused rule below.
  bool main_grad;
  std::size_t handover;
  std::vector<Parameter> model;
};

/// One parameter of the reference. The textbook's formulas share no code with the library.
struct Reference {
  explicit Reference(Doubles values)
      : weights(std::move(values)), first(weights.size()), second(weights.size()) {}

  void update(const Script& script, ParamId id, const Doubles& gradient, double rate) {
    const auto t = static_cast<double>(++updates);
    AdamWOptions own = settings;
    adjust(id, script.model[id], own);
    for (std::size_t i = 0; i < weights.size(); ++i) {
      if (!script.adam) {
        first[i] = (0.9 * first[i]) + gradient[i];
        weights[i] -= rate * first[i] / t;
        continue;
      }
      first[i] = (own.beta1 * first[i]) + ((1 - own.beta1) * gradient[i]);
      second[i] = (own.beta2 * second[i]) + ((1 - own.beta2) * gradient[i] * gradient[i]);
      const double mean = first[i] / (1 - std::pow(own.beta1, t));
      const double root = std::sqrt(second[i] / (1 - std::pow(own.beta2, t)));
      weights[i] -=
          rate * own.rate_scale * ((mean / (root + own.epsilon)) + (own.weight_decay * weights[i]));
    }
  }

  Doubles weights;
  Doubles first;
  Doubles second;
  std::uint64_t updates = 0;
};

/// The reference's step. False if it changes nothing.
inline bool advance(std::vector<Reference>& reference, const Script& script, std::size_t number,
                    int ranks) {
  std::vector<Doubles> sums(reference.size());
  std::vector<bool> used(reference.size());
  for (int rank = 0; rank < ranks; ++rank) {
    std::size_t arrival = 0;
    for (const ParamId id : script.arrivals(number, rank)) {
      const Doubles part = script.gradient(number, rank, arrival++, id);
      used[id] = true;
      sums[id].resize(part.size());
      for (std::size_t i = 0; i < part.size(); ++i) sums[id][i] += part[i];
    }
  }
  double squared = 0;
  for (const Doubles& sum : sums) {
    for (const double value : sum) squared += value * value;
  }
  const Script::Step step = script.step(number);
  if (step.abandoned || !std::isfinite(squared)) return false;
  const double most = step.options.max_norm;
  const double clip = most > 0 ? std::min(1.0, most / std::sqrt(squared)) : 1;
  for (ParamId id = 0; id < sums.size(); ++id) {
    for (double& value : sums[id]) value *= clip;
    if (used[id]) reference[id].update(script, id, sums[id], step.options.learning_rate);
  }
  return true;
}

inline Doubles fetch(Device& device, ConstView view, Stream stream) {
  Numbers numbers(view.count, view.dtype);
  device.read(numbers.bytes.data(), view, stream);
  Doubles values(view.count);
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = numbers[i];
  return values;
}

inline void put(Device& device, View view, const Doubles& values, Stream stream, double scale = 1) {
  Numbers numbers(view.count, view.dtype);
  for (std::size_t i = 0; i < values.size(); ++i) numbers.set(i, values[i] * scale);
  device.write(view, numbers.bytes.data(), stream);
}

/// Momentum with a rate that falls with the parameter's own step count.
inline UpdateRule slowing_momentum(Device& device, std::size_t& calls) {
  return {{"momentum"}, [&](std::span<const ShardUpdate> shards, const UpdateContext& context) {
            for (const ShardUpdate& shard : shards) {
              ++calls;
              const Doubles gradient = fetch(device, shard.gradient, context.stream);
              Doubles momentum = fetch(device, shard.state[0], context.stream);
              Doubles weights = fetch(device, shard.weights, context.stream);
              for (std::size_t i = 0; i < weights.size(); ++i) {
                momentum[i] = (0.9 * momentum[i]) + gradient[i];
                weights[i] -=
                    context.options.learning_rate * momentum[i] / static_cast<double>(shard.step);
              }
              put(device, shard.state[0], momentum, context.stream);
              put(device, shard.weights, weights, context.stream);
            }
          }};
}

/// Whether `got` is `wanted` from `offset` on, within what `got`'s type and fp32 arithmetic round.
inline bool near(const Doubles& got, const Doubles& wanted, std::size_t offset, DType dtype) {
  const double share = dtype == DType::bf16 ? 0x1p-8 : (dtype == DType::f16 ? 0x1p-11 : 0);
  const double slack = dtype == DType::f64 ? 1e-12 : 3e-6;
  for (std::size_t i = 0; i < got.size(); ++i) {
    const double size = std::abs(wanted[offset + i]);
    if (!(std::abs(got[i] - wanted[offset + i]) <= (share * size) + (slack * (1 + size))))
      return false;
  }
  return true;
}

/// What one set of ranks leaves to the next.
struct Handover {
  std::vector<Reference> reference;
  std::vector<Doubles> values;
  std::vector<std::vector<std::byte>> parts;
  std::size_t late = 0;
  std::size_t dropped = 0;
};

/// Every rank's `save`, which may be in other processes.
inline std::vector<std::vector<std::byte>> all_parts(ReducerBase& reducer,
                                                     const std::vector<std::byte>& own) {
  Collectives collectives(reducer);
  std::vector<std::vector<std::byte>> parts;
  for (int root = reducer.size(); root-- > 0;) {
    std::array size{static_cast<std::int64_t>(own.size())};
    collectives.broadcast(size, root);
    std::vector<std::byte>& part = parts.emplace_back(own);
    part.resize(static_cast<std::size_t>(size[0]));
    collectives.broadcast(View(part.data(), part.size(), DType::u8), root);
  }
  return parts;
}

inline bucketing::Any bucketing_of(std::uint64_t choice) {
  const bucketing::BySize small{2048, 1024};  // so that the largest parameter is split
  if (choice % 7 == 0) return small;
  if (choice % 2 == 0) return bucketing::Sharded{bucketing::ByArrival{2048, 1024}};
  return bucketing::Sharded{small, bucketing::even_shards};
}

/// One rank's part in the steps before the handover, or if `run` has parts, after it.
inline Handover run_rank(backend::Any backend, const Script& script, Handover run,
                         const MakeAdamW& make_adamw, std::span<const Stream> streams) {
  Device& device = backend.device();
  const bool resumed = !run.parts.empty();
  std::vector<Parameter> model = script.model;
  std::vector<Buffer> memory;
  for (Parameter& parameter : model) {
    parameter.memory = device.memory();
    parameter.data = memory.emplace_back(device.allocate(parameter.values().bytes())).get();
  }
  const Buffer staging = device.allocate(model[5].count() * sizeof(double));
  AnyReducer reducer(model, std::move(backend), {.reduction = Reduction::sum},
                     bucketing_of(script.seed + (resumed ? 1 : 0)),
                     script.main_grad ? precision::Any(precision::MainGrad<>{}) : precision::Any());
  for (ParamId id = 0; id < model.size(); ++id) {
    put(device, model[id].values(), Doubles(model[id].count(), 9), streams[0]);
  }
  std::size_t calls = 0;
  ShardedOptimizer optimizer(
      reducer,
      script.adam ? make_adamw(reducer, settings, adjust) : slowing_momentum(device, calls),
      streams[0]);
  if (resumed) optimizer.load(run.parts, streams[0]);
  // The model's values come last, as when a script builds everything and then loads them.
  for (ParamId id = 0; id < model.size(); ++id) {
    put(device, model[id].values(), run.values[id], streams[0]);
  }

  const std::size_t end = resumed ? steps : script.handover;
  for (std::size_t number = resumed ? script.handover : 0; number < end; ++number) {
    INFO("seed ", script.seed, ", step ", number, ", rank ", reducer.rank(), " of ",
         reducer.size());
    const Script::Step step = script.step(number);
    const Stream backward = streams[number % streams.size()];
    const Stream updating = streams[number / 2 % streams.size()];
    if (const ParamId id = step.overwritten; id < model.size()) {
      run.reference[id].weights.assign(model[id].count(), 2 + static_cast<double>(number));
      put(device, model[id].values(), run.reference[id].weights, backward);
    }
    reducer.set_loss_scale(step.reducers_scale);
    std::size_t arrival = 0;
    for (const ParamId id : script.arrivals(number, reducer.rank())) {
      const View gradient(staging.get(), model[id].count(), model[id].dtype, device.memory());
      put(device, gradient, script.gradient(number, reducer.rank(), arrival++, id), backward,
          step.scale());
      reducer.add(id, gradient, backward);
    }
    const bool gives_up = step.abandoned && reducer.rank() == reducer.size() - 1;
    run.late += (gives_up ? reducer.abandon(backward) : reducer.finish(backward)).late.size();

    std::size_t shards = 0;
    for (ParamId id = 0; id < model.size(); ++id) {
      shards += reducer.has_gradient(id) && reducer.shard(id).count > 0 ? 1 : 0;
    }
    calls = 0;
    optimizer.step(step.options, updating);
    const bool accepted = advance(run.reference, script, number, reducer.size());
    run.dropped += accepted ? 0 : 1;
    if (!script.adam) CHECK(calls == (accepted ? shards : 0));
    for (ParamId id = 0; id < model.size(); ++id) {
      run.values[id] = fetch(device, model[id].values(), updating);
      CHECK_MESSAGE(near(run.values[id], run.reference[id].weights, 0, model[id].dtype), id);
    }
    reducer.clear(backward);
  }

  INFO("seed ", script.seed, ", after step ", end - 1);
  reducer.check_replicas(streams[0]);
  for (ParamId id = 0; id < model.size(); ++id) {
    const Reference& wanted = run.reference[id];
    CHECK(optimizer.step_count(id, streams[0]) == wanted.updates);
    const auto matches = [&](const char* name, const Doubles& whole, bool exists) {
      const View array = optimizer.state(id, name, streams.back());
      return (!exists || array.count == reducer.shard(id).count) &&
             near(fetch(device, array, streams.back()), whole, reducer.shard(id).offset,
                  array.dtype);
    };
    CHECK(matches(script.adam ? "exp_avg" : "momentum", wanted.first, id != thawed));
    CHECK(matches("master", wanted.weights, id != thawed && size_of(model[id].dtype) == 2));
  }
  run.parts = all_parts(reducer, optimizer.save(streams[0]));
  return run;
}

/// Runs `body(backend, streams)` on each of about that many ranks.
using OnRanks =
    std::function<void(int, const std::function<void(backend::Any, std::span<const Stream>)>&)>;

/// Seeds below 16 give every pair of 1 to 4 ranks. GRADSYNC_OPTIMIZER_SEEDS asks for more.
inline void check_optimizer_property(std::uint64_t seeds, const OnRanks& on_ranks,
                                     const MakeAdamW& make_adamw) {
  if (const char* more = std::getenv("GRADSYNC_OPTIMIZER_SEEDS")) seeds = std::stoul(more);
  std::size_t late = 0;
  std::size_t dropped = 0;
  for (std::uint64_t seed = 0; seed < seeds; ++seed) {
    const Script script(seed);
    Handover run;
    for (ParamId id = 0; id < script.model.size(); ++id) {
      run.reference.emplace_back(run.values.emplace_back(script.first_values(id)));
    }
    for (const std::uint64_t ranks : {1 + (seed % 4), 1 + ((seed + (seed / 4) + 1) % 4)}) {
      const Handover before = run;
      std::mutex mutex;
      on_ranks(static_cast<int>(ranks), [&](backend::Any backend, std::span<const Stream> streams) {
        Handover after = run_rank(std::move(backend), script, before, make_adamw, streams);
        const std::scoped_lock lock(mutex);
        run = std::move(after);
      });
    }
    late += run.late;
    dropped += run.dropped;
  }
  CHECK(late > seeds);
  CHECK(dropped > seeds);
}

}  // namespace support::optimizing
