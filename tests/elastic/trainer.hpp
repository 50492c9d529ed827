#pragma once

// One rank of the job that history.hpp judges. It needs no doctest, so it can run in a child.

#include <chrono>
#include <functional>
#include <future>
#include <gradsync/elastic.hpp>
#include <span>
#include <stdexcept>
#include <string_view>
#include <thread>
#include <utility>

#include "history.hpp"

namespace elastic_test {

/// Ends a thread's life. It is none of gradsync's errors, so gradsync cannot handle it.
struct Killed : std::runtime_error {
  Killed() : std::runtime_error("killed") {}
};

enum class GradientMemory : std::uint8_t { reducers, callers, block };

using Hook = std::function<void(Elastic&, std::uint64_t step)>;
using Settled = std::function<bool(const MembershipChange&)>;

using Builder =
    std::function<Elastic(std::vector<Parameter>, ElasticGroup, ElasticOptions, Options)>;

/// With a bucket for each parameter.
template <class Wire>
Builder on_wire(const Wire& wire) {
  return [wire](std::vector<Parameter> model, ElasticGroup group, ElasticOptions elastic,
                Options options) {
    const std::size_t cap = elements * sizeof(float);
    return Elastic(std::move(model), std::move(group), std::move(elastic), std::move(options),
                   bucketing::BySize{cap, cap}, precision::Native{wire});
  };
}

struct Script {
  /// The job ends after two steps of a membership for which this holds on any rank.
  Settled settled = [](const MembershipChange& /*any*/) { return true; };
  int min_ranks = 1;
  Seconds deadline{60};
  bool is_newcomer = false;  ///< Its moments start as rubbish.
  Builder build = on_wire(wire::Plain());
  GradientMemory memory = GradientMemory::reducers;
  float loss_scale = 1;  ///< It is for a hook to tell the reducer.
  std::function<void(std::vector<Parameter>&, ElasticOptions&, Options&)> edit{};
  Hook before_step{};
  Hook mid_step{};  ///< Between two contributions.
  Hook after_counted_step{};
};

/// These ranks, in this generation or a later one.
inline Settled reaches(Ranks ranks, std::uint64_t generation = 1) {
  return [ranks = std::move(ranks), generation](const MembershipChange& now) {
    return now.ranks == ranks && now.generation >= generation;
  };
}

inline Hook dies_at(std::uint64_t last) {
  return [last](Elastic& /*job*/, std::uint64_t step) {
    if (step == last) throw Killed();
  };
}

inline std::vector<float> first_state(int rank, bool is_newcomer) {
  std::vector<float> state(updates_at + 1, is_newcomer ? -77.0F : 0.0F);
  std::fill_n(state.begin(), moments_at, static_cast<float>(rank + (is_newcomer ? 50 : 1)));
  return state;
}

inline void apply_gradient(std::vector<float>& state, ParamId id, std::span<const float> gradient) {
  for (std::size_t i = 0; i < elements; ++i) {
    float& moment = state[moments_at + (id * elements) + i];
    moment = (moment / 2) + gradient[i];
    state[(id * elements) + i] -= moment / 8;
  }
}

/// The ranks agree on the job's end through its one metric.
class Ending {
 public:
  static Options options(Seconds deadline) {
    return {.broadcast_parameters = true,
            .wait = {.deadline = deadline, .log = [](std::string_view /*text*/) {}},
            .metrics = {{"done", Combine::max}}};
  }

  static void vote(Elastic& job, std::uint64_t step, const History& life, const Settled& settled) {
    const MembershipChange& now = life.changes.back();
    if (step > now.step + 2000) throw std::logic_error("the expected membership never came");
    if (step > now.step + 1) std::this_thread::sleep_for(std::chrono::milliseconds(20));
    job.reducer().set_metric(0, step > now.step && settled(now) ? 1 : 0);
  }

  static bool has_come(Elastic& job) { return job.reducer().report().metrics[0] == 1.0; }
};

class Trainer {
 public:
  Trainer(int rank, Script script)
      : script_(std::move(script)), life_{rank}, state_(first_state(rank, script_.is_newcomer)) {}

  History run(ElasticGroup group) {
    group.rank = life_.rank;
    try {
      Elastic job = make(std::move(group));
      while (step(job)) {
      }
    } catch (...) {
      life_.error = std::current_exception();
    }
    life_.last_state = state_;
    return life_;
  }

 private:
  Elastic make(ElasticGroup group) {
    std::vector<Parameter> parameters;
    for (ParamId id = 0; id < tensors; ++id) {
      Parameter& one = parameters.emplace_back(
          Parameter{.name = cat("w", id), .shape = {side, side}, .data = &state_[id * elements]});
      if (id == trained) break;
      if (script_.memory == GradientMemory::callers) one.gradient = &gradients_[id * elements];
      if (script_.memory == GradientMemory::block) one.block_offset = id * elements;
    }
    ElasticOptions elastic{
        .min_ranks = script_.min_ranks,
        .state = {{"moments", {&state_[moments_at], trained * elements, DType::f32}}},
        .save = [this] { return std::vector<std::byte>(std::size_t(state_[updates_at])); },
        .load = [this](auto bytes) { state_[updates_at] = static_cast<float>(bytes.size()); },
        .on_change = [this](const MembershipChange& change) { life_.changes.push_back(change); }};
    Options options = Ending::options(script_.deadline);
    if (script_.edit) script_.edit(parameters, elastic, options);
    return script_.build(std::move(parameters), std::move(group), std::move(elastic),
                         std::move(options));
  }

  /// Returns whether another follows.
  bool step(Elastic& job) {
    const std::uint64_t number = job.begin_step();
    ReducerBase& reducer = job.reducer();
    if (!life_.steps.empty() && reducer.report().step != number - 1)
      throw std::logic_error("the report is not the last step's");
    if (script_.before_step) script_.before_step(job, number);
    Ending::vote(job, number, life_, script_.settled);
    reducer.skip(trained);
    contribute(reducer, number, 1);
    if (script_.mid_step) script_.mid_step(job, number);
    contribute(reducer, number, 0);

    const bool counted = job.finish();
    for (ParamId id = 0; id < trained; ++id) {
      if (reducer.has_gradient(id) != counted) throw std::logic_error("finish has misled");
      if (counted) apply_gradient(state_, id, reducer.gradient(id).as<float>());
    }
    state_[updates_at] += counted ? 1 : 0;
    life_.steps.push_back({number, counted, job.ranks(), state_});
    if (counted && reducer.report().step != number) throw std::logic_error("the steps differ");
    if (counted && script_.after_counted_step) script_.after_counted_step(job, number);
    if (counted || life_.rank % 2 == 0) reducer.clear();  // a dropped step leaves nothing to clear
    return !counted || !Ending::has_come(job);
  }

  void contribute(ReducerBase& reducer, std::uint64_t step, ParamId id) {
    std::vector<float> own(elements);
    float* place = own.data();
    if (script_.memory == GradientMemory::callers) place = &gradients_[id * elements];
    if (script_.memory == GradientMemory::block)
      place = &reducer.block().as<float>()[id * elements];
    for (std::size_t i = 0; i < elements; ++i)
      place[i] += script_.loss_scale * local_gradient(life_.rank, step, id, i);
    place == own.data() ? reducer.add(id, own) : reducer.declare_final(id);
  }

  Script script_;
  History life_;
  std::vector<float> state_;
  std::vector<float> gradients_ = std::vector<float>(trained * elements);
};

/// Lives on threads.
class Lives {
 public:
  explicit Lives(ElasticGroup group) : group_(std::move(group)) {}

  void start(int rank, Script script) { start(rank, std::move(script), group_); }
  void start(int rank, Script script, ElasticGroup group) {
    running_.emplace_back(std::async(std::launch::async,
                                     [rank, script = std::move(script), group = std::move(group)] {
                                       return Trainer(rank, script).run(group);
                                     }));
  }

  /// Lives are numbered in the order in which they were started.
  const History& await(std::size_t life) { return running_.at(life).get(); }

  std::vector<History> await_all() {
    std::vector<History> all;
    all.reserve(running_.size());
    for (const auto& one : running_) all.push_back(one.get());
    return all;
  }

 private:
  ElasticGroup group_;
  std::vector<std::shared_future<History>> running_;
};

/// Three ranks, of which `victim` dies in step 2 and then comes back as life 3.
inline std::vector<History> death_and_return(const ElasticGroup& group, int victim,
                                             Script script = {}) {
  script.settled = reaches({0, 1, 2}, 3);
  Lives lives(group);
  for (int rank = 0; rank < 3; ++rank) {
    Script own = script;
    if (rank == victim) own.mid_step = dies_at(2);
    lives.start(rank, own);
  }
  lives.await(static_cast<std::size_t>(victim));
  script.is_newcomer = true;
  lives.start(victim, script);
  return lives.await_all();
}

}  // namespace elastic_test
