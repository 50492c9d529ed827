#include <atomic>
#include <barrier>
#include <chrono>
#include <gradsync/adamw.hpp>
#include <gradsync/adapter_access.hpp>

#include "support/heap.hpp"
#include "support/optimizer_property.hpp"
#include "support/small_model.hpp"

namespace support::optimizing {
namespace {

using Parts = std::vector<std::vector<std::byte>>;

/// Parameters "a", "b", ... of 16 ones, each in a bucket of its own and split evenly.
struct Trainee {
  explicit Trainee(backend::Any backend, std::vector<Parameter> model = letters(3),
                   Options options = {}, precision::Any precision = {})
      : values(model.size(), std::vector<float>(32, 1)),
        reducer(with_values(std::move(model)), std::move(backend), std::move(options),
                bucketing::Sharded{one_each, bucketing::even_shards}, std::move(precision)) {}

  std::vector<Parameter> with_values(std::vector<Parameter> model) {
    for (ParamId id = 0; id < model.size(); ++id) model[id].data = values[id].data();
    return model;
  }

  void backward(double gradient = 1) {
    reducer.clear();
    give_all(reducer, gradient);
    reducer.finish();
  }

  std::vector<std::vector<float>> values;
  AnyReducer reducer;
};

/// A rule with no state that calls `visit` for each shard.
UpdateRule visiting(std::function<void(const ShardUpdate&)> visit) {
  return {{}, [visit = std::move(visit)](auto shards, const UpdateContext& /*context*/) {
            for (const ShardUpdate& shard : shards) visit(shard);
          }};
}

/// The parts of a save by two ranks, after one step of AdamW.
Parts saved_after(double gradient, const std::vector<Parameter>& model = letters(3)) {
  Parts parts(2);
  run_threads(2, [&](Threads end) {
    Trainee trainee(std::move(end), model, {}, precision::MainGrad{});
    ShardedOptimizer optimizer(trainee.reducer, adamw(trainee.reducer));
    trainee.backward(gradient);
    optimizer.step({0.1});
    parts[static_cast<std::size_t>(trainee.reducer.rank())] = optimizer.save();
  });
  return parts;
}

/// Tells of each all-gather before it begins.
struct Announcing : Threads {
  Announcing(Threads end, std::function<void()> call)
      : Threads(std::move(end)), announce(std::move(call)) {}
  void all_gather(View view, Bounds bounds, Watch& watch) {
    announce();
    Threads::all_gather(view, bounds, watch);
  }
  std::function<void()> announce;
};

TEST_CASE("a sharded optimizer follows an unsharded fp64 one, through a load on other ranks") {
  check_optimizer_property(
      16,
      [](int ranks, const auto& body) {
        run_threads(ranks, [&](Threads end) { body(std::move(end), std::array{Stream()}); });
      },
      adamw);
}

TEST_CASE("the manual's optimizers train") {
  run_threads(2, [](Threads ranks) {
    std::vector<BFloat16> weight(6000, BFloat16(1.0F));
    std::vector<BFloat16> bias(100, BFloat16(1.0F));
    Reducer reducer({parameter("weight", weight, {100, 60}), parameter("bias", bias)},
                    std::move(ranks), {}, bucketing::Sharded{}, precision::MainGrad{});
    const auto no_decay_of_vectors = [](ParamId, const Parameter& tensor, AdamWOptions& own) {
      if (tensor.shape.size() < 2) own.weight_decay = 0;
    };
    ShardedOptimizer optimizer(reducer, adamw(reducer, {.weight_decay = 1}, no_decay_of_vectors));

    give_all(reducer, 3);  // backward
    reducer.finish();
    optimizer.step({.learning_rate = 0.25, .max_norm = 1});
    reducer.clear();

    CHECK(static_cast<float>(weight[0]) == 0.5F);
    CHECK(static_cast<float>(weight[5999]) == 0.5F);
    CHECK(static_cast<float>(bias[0]) == 0.75F);

    const auto update = [](std::span<const ShardUpdate> shards, const UpdateContext& context) {
      const auto rate = static_cast<float>(context.options.learning_rate);
      for (const ShardUpdate& shard : shards) {
        const auto gradient = shard.gradient.as<float>();
        const auto weights = shard.weights.as<float>();
        const auto momentum = shard.state[0].as<float>();
        for (std::size_t i = 0; i < weights.size(); ++i) {
          momentum[i] = (0.9F * momentum[i]) + gradient[i];
          weights[i] -= rate * momentum[i];
        }
      }
    };
    ShardedOptimizer sgd(reducer, {.state = {"momentum"}, .update = update});

    give_all(reducer, 2);
    reducer.finish();
    sgd.step({0.125});
    CHECK(static_cast<float>(weight[5999]) == 0.25F);
    CHECK(static_cast<float>(bias[0]) == 0.5F);
  });
}

TEST_CASE("buckets are updated in forward order, each while the one before is gathered") {
  run_threads(2, [](Threads end) {
    std::atomic<std::size_t> updates = 0;
    std::atomic<std::size_t> gathers = 0;
    // Neither ends before the other has begun, so a step that ran them in turn would give up.
    const auto await = [](const std::atomic<std::size_t>& count, std::size_t least) {
      const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(20);
      while (count < least && std::chrono::steady_clock::now() < deadline) {
        std::this_thread::yield();
      }
      CHECK(count >= least);
    };
    Trainee trainee(Announcing(std::move(end),
                               [&] { await(updates, std::min<std::size_t>(++gathers + 1, 3)); }),
                    letters(4));
    Ids order;
    backend::Channel& channel = AdapterAccess(trainee.reducer).channel();
    ShardedOptimizer optimizer(trainee.reducer, visiting([&](const ShardUpdate& shard) {
                                 order.push_back(shard.id);
                                 expect_error<UsageError>([&] { channel.broadcast({}, 0); },
                                                          {"is using its channel"});
                                 await(gathers, updates++);
                               }));
    for (const ParamId id : {3U, 1U, 0U}) give(trainee.reducer, id, 1);
    trainee.reducer.finish();
    optimizer.step({1});
    CHECK(order == Ids{0, 1, 3});
    CHECK(gathers == 3);
  });
}

TEST_CASE("a rank that has joined keeps updating its shards") {
  run_threads(2, [](Threads end) {
    Trainee trainee(std::move(end));
    ShardedOptimizer optimizer(trainee.reducer, adamw(trainee.reducer));
    for (int step = 0; step < 1 + (2 * trainee.reducer.rank()); ++step) {
      trainee.backward();
      optimizer.step({0.25});
    }
    trainee.reducer.join([&](const StepReport& /*report*/) { optimizer.step({0.25}); });
    CHECK(optimizer.step_count(0) == 3);
    for (const std::size_t i : {0U, 15U}) CHECK(trainee.values[0][i] == doctest::Approx(0.25));
  });
}

TEST_CASE("an optimizer's steady step allocates nothing, and its state is 12 / N bytes in bf16") {
  constexpr std::size_t count = 1 << 16;
  std::barrier everyone(2);
  const auto together = [&](std::size_t (*measure)()) {
    everyone.arrive_and_wait();
    const std::size_t measured = measure();
    everyone.arrive_and_wait();
    return measured;
  };
  run_threads(2, [&](Threads end) {
    std::vector<BFloat16> values(3 * count, BFloat16(1.0F));
    const std::vector<float> gradient(count, 1);
    std::vector<Parameter> model = letters(3, count, DType::bf16);
    for (ParamId id = 0; id < 3; ++id) model[id].data = &values[id * count];
    model[2].frozen = true;
    AnyReducer reducer(model, std::move(end), {}, bucketing::Sharded{}, precision::MainGrad{});
    const std::size_t before = together(heap_bytes_in_use);
    ShardedOptimizer fused(reducer, adamw(reducer));
    const auto held = static_cast<double>(together(heap_bytes_in_use) - before);
    CHECK(held / (2 * count) == doctest::Approx(12).epsilon(0.02));  // on both ranks

    ShardedOptimizer unfused(reducer, visiting([](const ShardUpdate& /*shard*/) {}));
    const auto run = [&] {
      for (int step = 0; step < 3; ++step) {
        for (const ParamId id : {1U, 0U}) reducer.add(id, gradient);
        reducer.finish();
        for (ShardedOptimizer* optimizer : {&fused, &unfused}) optimizer->step({0.1, 1});
        reducer.clear();
      }
      return together(heap_allocations);
    };
    const std::size_t warm = run();
    CHECK(run() == warm);
  });
}

TEST_CASE("an optimizer refuses bad settings and calls out of order, and changes nothing") {
  const double nan = std::numeric_limits<double>::quiet_NaN();
  Trainee trainee{Threads()};
  ReducerBase& reducer = trainee.reducer;
  const auto refused = [](std::string_view words, const std::function<void()>& call) {
    expect_error<UsageError>(call, {words});
  };
  refused("'a' has beta2 = 1", [&] { adamw(reducer, {.beta2 = 1}); });
  refused("epsilon = 0", [&] { adamw(reducer, {.epsilon = 0}); });
  refused("'b' has weight_decay = -1", [&] {
    adamw(reducer, {}, [](ParamId id, auto&, auto& own) { own.weight_decay = id == 1 ? -1 : 0; });
  });
  refused("no update function", [&] { ShardedOptimizer(reducer, {}); });
  refused("two arrays named 'master'",
          [&] { ShardedOptimizer(reducer, {{"master"}, adamw(reducer).update}); });
  AnyReducer bare(letters(1), Threads());
  refused("'a' was given with no data", [&] { ShardedOptimizer(bare, adamw(bare)); });

  ShardedOptimizer optimizer(reducer, adamw(reducer));
  refused("after finish and before clear", [&] { optimizer.step({1}); });
  give_all(reducer, 1);
  refused("in the middle of a step", [&] { optimizer.step({1}); });
  reducer.finish();
  refused("the learning rate is", [&] { optimizer.step({nan}); });
  refused("max_norm is -1", [&] { optimizer.step({1, -1}); });
  refused("loss scale", [&] { optimizer.step({1, 0, 0}); });
  reducer.clip(1);
  refused("clipped twice", [&] { optimizer.step({1, 1}); });
  refused("clip did not know", [&] { optimizer.step({1, 0, 2}); });
  refused("no state named 'x'", [&] { optimizer.state(0, "x"); });
  refused("only 3 parameters", [&] { optimizer.step_count(3); });
  reducer.clear();
  reducer.set_loss_scale(4);
  trainee.backward(4);
  refused("removed twice", [&] { optimizer.step({1, 0, 4}); });
  CHECK(optimizer.step_count(0) == 0);
  optimizer.step({0.5});
  refused("twice after one finish", [&] { optimizer.step({0.5}); });
  CHECK(trainee.values[0][0] == doctest::Approx(0.5));

  Trainee narrow(Threads(), letters(1), {}, precision::Native{wire::Int8{}});
  ShardedOptimizer other(narrow.reducer, adamw(narrow.reducer));
  narrow.backward();
  refused("this wire keeps state", [&] { other.step({1, 0, 4}); });
  ShardedOptimizer misled(reducer, adamw(narrow.reducer));
  refused("made for another reducer", [&] { misled.step({1}); });
}

TEST_CASE("ranks whose rules, settings or learning rates differ get one error") {
  for (const std::string_view words : {"state 'other'", "betas 0.5", "the learning rate 2, max"}) {
    run_threads(2, [&](Threads end) {
      const char odd = end.rank() == 1 ? words.front() : ' ';
      Trainee trainee(std::move(end));
      UpdateRule rule = adamw(trainee.reducer, {.beta1 = odd == 'b' ? 0.5 : 0.9});
      if (odd == 's') rule.state[1] = "other";
      const auto train = [&] {
        ShardedOptimizer optimizer(trainee.reducer, rule);
        trainee.backward();
        optimizer.step({odd == 't' ? 2.0 : 1.0});
      };
      CHECK(expect_error<MismatchError>(train, {words}).ranks() == Ranks{1});
      CHECK(trainee.values[0][0] == 1);
    });
  }
}

TEST_CASE("an update that throws, as by calling the reducer, fails every rank") {
  run_threads(3, [](Threads end) {
    Trainee trainee(std::move(end));
    const bool culprit = trainee.reducer.rank() == 1;
    ShardedOptimizer optimizer(trainee.reducer, visiting([&](const ShardUpdate& shard) {
                                 if (culprit && shard.id == 1) trainee.reducer.clear();
                               }));
    trainee.backward();
    const std::string words = "clear was called from an optimizer's update";
    if (culprit) expect_error<UsageError>([&] { optimizer.step({1}); }, {words});
    if (!culprit) CHECK(expect_error<PeerError>([&] { optimizer.step({1}); }).ranks() == Ranks{1});
    expect_error<Error>([&] { optimizer.save(); }, {words});
  });
}

TEST_CASE("a gather that waits for a rank can be interrupted") {
  std::atomic<bool> stalled = false;
  std::barrier both(2);
  run_threads(2, [&](Threads end) {
    const bool slow = end.rank() == 1;
    Trainee trainee(std::move(end), letters(1),
                    {.wait = {.interrupted = [&] { return !slow && stalled; }}});
    ShardedOptimizer optimizer(trainee.reducer, visiting([&](const ShardUpdate& /*shard*/) {
                                 if (!slow) stalled = true;
                                 if (slow) both.arrive_and_wait();
                               }));
    trainee.backward();
    if (slow) return (void)expect_error<Error>([&] { optimizer.step({1}); });
    expect_error<AbortedError>([&] { optimizer.step({1}); }, {"interrupted on rank 0"});
    both.arrive_and_wait();
  });
}

TEST_CASE("state that does not fit is refused on every rank by name, and nothing changes") {
  const auto changed = [](const std::function<void(std::vector<Parameter>&)>& change) {
    std::vector<Parameter> model = letters(3);
    change(model);
    return saved_after(1, model);
  };
  const auto edited = [](Parts parts, std::size_t index) {
    parts[1][index] ^= std::byte{2};
    return parts;
  };
  const Parts good = saved_after(1);
  const Parts other_run = saved_after(2);
  const std::vector<std::pair<std::string, Parts>> cases{
      {"'x' is in the saved state, but not", changed([](auto& model) { model[1].name = "x"; })},
      {"'c' is not in the saved state", changed([](auto& model) { model.pop_back(); })},
      {"'b' is [16] fp32, but was saved as [4, 4] fp32",
       changed([](auto& model) { model[1].shape = {4, 4}; })},
      {"saved as [16] bf16", changed([](auto& model) { model[2].dtype = DType::bf16; })},
      {"'a' has no saved state for its element", {good[0]}},
      {"part 1: it is from another step or another run", {good[0], other_run[1]}},
      {"'c' has damaged state", edited(good, good[1].size() - 12)},
      {"part 1: the saved state is damaged", edited(good, 34)},
      {"has version 3", edited(good, 8)},
      {"did not come from an optimizer's save", edited(good, 0)},
      {"damaged or incomplete", {good[0], {good[1].begin(), good[1].end() - 1}}},
      {"no parts", {}}};
  run_threads(3, [&](Threads end) {
    Trainee trainee(std::move(end));
    ShardedOptimizer optimizer(trainee.reducer, adamw(trainee.reducer));
    trainee.backward(3);
    optimizer.step({0.1});
    const std::vector<std::byte> before = optimizer.save();
    const bool last = trainee.reducer.rank() == 2;
    for (const auto& one : cases) {
      expect_error<UsageError>([&] { optimizer.load(last ? one.second : good); }, {one.first});
    }
    expect_error<UsageError>([&] { optimizer.load(last ? other_run : good); },
                             {"on rank 2 is from another step or another run"});
    CHECK(optimizer.save() == before);
    ShardedOptimizer stateless(trainee.reducer, visiting([](const ShardUpdate& /*shard*/) {}));
    expect_error<UsageError>([&] { stateless.load(good); }, {"has the arrays ['exp_avg'"});

    // Rank 0's shards lie within the first part.
    optimizer.load(trainee.reducer.rank() == 0 ? Parts{good[0]} : good);
    CHECK(optimizer.state(2, "exp_avg").as<float>().back() == doctest::Approx(0.1));
  });
}

TEST_CASE("a load finds parameters in any order, and resets those that had no state") {
  std::vector<Parameter> model = letters(3);
  model[0].frozen = true;
  Trainee first(Threads(), model);
  ShardedOptimizer saver(first.reducer, adamw(first.reducer));
  for (const ParamId id : {2U, 1U}) give(first.reducer, id, 10.0 * static_cast<double>(id));
  first.reducer.finish();
  saver.step({0.1});

  model = letters(3);
  std::ranges::reverse(model);
  Trainee second(Threads(), model);
  ShardedOptimizer loader(second.reducer, adamw(second.reducer));
  second.backward(5);
  loader.step({0.1});
  loader.load(Parts{saver.save()});
  for (ParamId id = 0; id < 3; ++id) {
    CHECK(loader.state(id, "exp_avg").as<float>()[0] == doctest::Approx(2 - id));
    CHECK(loader.step_count(id) == (id < 2 ? 1 : 0));
  }
}

}  // namespace
}  // namespace support::optimizing
