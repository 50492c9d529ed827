#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <csignal>
#include <filesystem>
#include <thread>
#include <utility>

#include "c_api/calls.hpp"

namespace c_api {
namespace {

#define TRY(call)                               \
  do {                                          \
    const gradsync_status status_ = (call);     \
    if (status_ != GRADSYNC_OK) return status_; \
  } while (0)

using Ranks = std::vector<int>;

struct Change {
  explicit Change(const gradsync_membership& now)
      : step(now.step),
        ranks(now.ranks, now.ranks + now.rank_count),
        lost(now.lost, now.lost + now.lost_count),
        joined(now.joined, now.joined + now.joined_count) {}
  bool operator==(const Change&) const = default;

  std::uint64_t step;
  Ranks ranks, lost, joined;
};

/// One life of a rank. Its gradient is 6 times its number, and an update adds the mean to each
/// weight, counts itself in the registered state, and appends to the saved text.
struct Life {
  explicit Life(int rank) : weights(width, 100.0F * static_cast<float>(rank)) {
    gradsync_parameter parameter = tensor("w");
    parameter.data = weights.data();
    parameter.in_block = 1;
    OK(gradsync_model_add(model.handle, &parameter, nullptr));
    const gradsync_view state{sizeof state, &updates, 1, GRADSYNC_I64, 0};
    OK(gradsync_model_add_state(model.handle, "updates", &state));
    options.broadcast_parameters = 1;
    options.deadline_seconds = 60;
    options.log = [](void* /*context*/, const char* /*message*/) {};
    elastic.rank = rank;
    elastic.context = this;
    elastic.save = [](void* self, const void** saved, std::size_t* bytes) {
      *saved = static_cast<Life*>(self)->text.data();
      *bytes = static_cast<Life*>(self)->text.size();
      return 0;
    };
    elastic.load = [](void* self, const void* saved, std::size_t bytes) {
      static_cast<Life*>(self)->text.assign(static_cast<const char*>(saved), bytes);
      return 0;
    };
    elastic.on_change = [](void* self, const gradsync_membership* now) {
      static_cast<Life*>(self)->changes.emplace_back(*now);
    };
  }
  Life(const Life&) = delete;
  ~Life() { leave(); }

  gradsync_status enter(const gradsync_elastic_group* group) {
    TRY(gradsync_elastic_create(group, model.handle, &options, &elastic, &job));
    reducer = gradsync_elastic_reducer(job);
    return GRADSYNC_OK;
  }

  void leave() { gradsync_elastic_destroy(std::exchange(job, nullptr)); }

  void backward(float* gradients, std::uint64_t number) {
    last_step = number;
    for (std::int64_t i = 0; i < width; ++i)
      gradients[i] += 6.0F * static_cast<float>(elastic.rank);
  }

  void update(const float* gradients) {
    for (std::size_t i = 0; i < width; ++i) weights[i] += gradients[i];
    ++updates;
    text += 'x';
  }

  /// docs/c.md shows its body, so that is C.
  gradsync_status step() {
    void* const stream = nullptr;
    auto block = sized<gradsync_view>();
    uint64_t number = 0;
    TRY(gradsync_elastic_begin_step(job, stream, &number));
    TRY(gradsync_block(reducer, &block));
    backward((float*)block.data, number);
    int has_gradients = 0;
    TRY(gradsync_elastic_finish(job, stream, &has_gradients));
    if (has_gradients) update((float*)block.data);
    TRY(gradsync_clear(reducer, stream));
    return GRADSYNC_OK;
  }

  /// Runs steps until one has had this many ranks.
  gradsync_status train_until(std::size_t ranks) {
    for (int tries = 0; tries < 3000; ++tries) {
      TRY(step());
      if (changes.back().ranks.size() == ranks && changes.back().step <= last_step) return 0;
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
    }
    return 1;
  }

  /// Whether the state is that of three ranks for one step, a dropped step, ranks 1 and 2 until
  /// rank 0 is back, and then one step of all.
  [[nodiscard]] bool has_state_after_return() const {
    const std::uint64_t back = changes.back().step;
    const double expected = 6 + (9 * static_cast<double>(back - 2)) + 6;
    return last_step == back && std::cmp_equal(updates, back) && text == std::string(back, 'x') &&
           std::ranges::all_of(weights, [&](float one) { return std::abs(one - expected) < 1e-2; });
  }

  std::vector<float> weights;
  std::int64_t updates = 0;
  std::string text;
  std::uint64_t last_step = 0;
  std::vector<Change> changes;
  Model model{std::initializer_list<gradsync_parameter>{}};
  gradsync_options options = sized<gradsync_options>();
  gradsync_elastic_options elastic = sized<gradsync_elastic_options>();
  gradsync_elastic* job = nullptr;
  gradsync_reducer* reducer = nullptr;
};

void as_ranks(int ranks, const std::function<void(int)>& body) {
  on_threads(ranks, [&](gradsync_backend* /*unused*/, int rank) { body(rank); });
}

TEST_CASE("a rank leaves and comes back, and the reducer's handle follows each change") {
  const ElasticGroup group(3);
  as_ranks(3, [&](int rank) {
    auto life = std::make_unique<Life>(rank);
    OK(life->enter(group));
    OK(life->step());
    auto report = sized<gradsync_report>();
    if (rank == 0) {
      life->leave();
      life = std::make_unique<Life>(0);
      OK(life->enter(group));
    } else {
      OK(life->step());
      CHECK(life->updates == 1);
      CHECK(gradsync_rank(life->reducer) == rank - 1);
      refused(gradsync_get_report(life->reducer, &report), "step");
      double sum = rank;
      OK(gradsync_all_reduce(life->reducer, &sum, 1, GRADSYNC_SUM));
      CHECK(sum == 3);
      const Change& loss = life->changes.back();
      CHECK((loss.step == 2 && loss.ranks == Ranks{1, 2} && loss.lost == Ranks{0}));
    }
    OK(life->train_until(3));
    CHECK(life->has_state_after_return());
    auto now = sized<gradsync_membership>();
    OK(gradsync_elastic_membership(life->job, &now));
    CHECK((now.generation == 3 && Change(now) == life->changes.back()));
    CHECK((Change(now).joined == Ranks{0} && now.lost_count == 0));
    OK(gradsync_get_report(life->reducer, &report));
    CHECK((report.step == now.step && report.total_weight == 3));
    OK(gradsync_barrier(life->reducer));
  });
}

TEST_CASE("a killed process comes back through its folder, with and without shared memory") {
  const std::string folder =
      std::filesystem::temp_directory_path() / ("gradsync-c-job-" + std::to_string(getpid()));
  gradsync_elastic_group* group = nullptr;
  if ((gradsync_features() & GRADSYNC_WITH_GLOO) == 0) {
    return refused(gradsync_elastic_gloo(3, folder.c_str(), "lo", 0, &group), "built without Gloo");
  }
  refused(gradsync_elastic_gloo(3, nullptr, "lo", 0, &group), "folder");
  refused(gradsync_elastic_gloo(3, folder.c_str(), "nothing0", 0, &group), "nothing0");
  for (const int shared_memory : {0, 1}) {
    const auto live = [&](int rank, bool dies) {
      TRY(gradsync_elastic_gloo(3, folder.c_str(), "lo", shared_memory, &group));
      Life life(rank);
      TRY(life.enter(group));
      gradsync_elastic_group_destroy(group);
      TRY(life.step());
      if (dies) (void)std::raise(SIGKILL);
      if (rank > 0) TRY(life.step());
      if (rank > 0) TRY(life.train_until(3));
      return life.has_state_after_return() ? 0 : 1;
    };
    const auto start = [&](int rank, bool dies) {
      const pid_t child = fork();
      REQUIRE(child >= 0);
      if (child > 0) return child;
      (void)prctl(PR_SET_PDEATHSIG, SIGKILL);
      _exit(live(rank, dies));
    };
    const auto status_of = [](pid_t child) {
      int status = -1;
      return waitpid(child, &status, 0) == child ? status : -1;
    };
    const std::array survivors{start(1, false), start(2, false)};
    CHECK(status_of(start(0, true)) == SIGKILL);
    CHECK(status_of(start(0, false)) == 0);
    for (const pid_t child : survivors) CHECK(status_of(child) == 0);
    std::filesystem::remove_all(folder);
  }
}

TEST_CASE("below min_ranks every call gives the membership's status") {
  const ElasticGroup group(2);
  as_ranks(2, [&](int rank) {
    Life life(rank);
    life.elastic.min_ranks = 2;
    OK(life.enter(group));
    OK(life.step());
    if (rank == 0) return;
    auto slot = sized<gradsync_slot>();
    OK(gradsync_slot_open(life.reducer, 0, nullptr, &slot));
    const auto stops = [](gradsync_status status) {
      fails(status, GRADSYNC_ERROR_MEMBERSHIP, "min_ranks is 2");
    };
    stops(gradsync_elastic_abandon(life.job, nullptr));
    CHECK((gradsync_last_error()->step == 1 && blamed() == Ranks{1}));
    stops(life.step());
    stops(gradsync_barrier(life.reducer));
    stops(gradsync_clear(life.reducer, nullptr));
    refused(gradsync_slot_commit(life.reducer, &slot), "no reducer");
    refused(gradsync_slot_commit(life.reducer, &slot), "'w' has a slot");
    CHECK(life.weights == std::vector<float>(width, 3));
  });
}

TEST_CASE("a rank that comes too late, or finds no peer, gets the status of a failed join") {
  const ElasticGroup group(2);
  as_ranks(2, [&](int rank) {
    Life life(rank);
    OK(life.enter(group));
    OK(life.step());
  });
  for (const int restarted : {1, 0}) {
    Life late(0);
    late.options.deadline_seconds = 0.3;
    late.elastic.restarted = restarted;
    fails(late.enter(group), GRADSYNC_ERROR_JOIN, restarted != 0 ? "has finished" : "lacks rank 1");
    CHECK(late.job == nullptr);
  }
}

TEST_CASE("a failed callback, or other state, ends only that rank's membership") {
  const ElasticGroup group(2);
  as_ranks(3, [&](int rank) {
    Life life(rank);
    if (rank == 0) life.elastic.save = [](void*, const void**, std::size_t*) { return 7; };
    if (rank == 2) {
      Life other(2);
      const gradsync_view more{sizeof more, other.weights.data(), 1, GRADSYNC_U8, 0};
      OK(gradsync_model_add_state(other.model.handle, "more", &more));
      fails(other.enter(group), GRADSYNC_ERROR_MISMATCH, "'more'");
      Life failing(2);
      failing.elastic.load = [](void*, const void*, std::size_t) { return 8; };
      fails(failing.enter(group), GRADSYNC_ERROR_ABORTED, "'load' returned 8");
    }
    OK(life.enter(group));
    if (rank == 0) return fails(life.train_until(3), GRADSYNC_ERROR_ABORTED, "'save' returned 7");
    if (rank == 1) OK(life.train_until(1));
    OK(life.train_until(2));
    CHECK(life.changes.back().ranks == Ranks{1, 2});
    CHECK(std::cmp_equal(life.updates, life.last_step + 1));
  });
}

TEST_CASE("the reducer of a gradsync_elastic ends no step, has no optimizer and is not destroyed") {
  Life life(0);
  life.options.unused = GRADSYNC_UNUSED_FORBID;
  life.elastic.first_step = 40;
  OK(life.enter(ElasticGroup(1)));
  for (const auto end : {gradsync_finish, gradsync_abandon, gradsync_start_finish,
                         gradsync_start_abandon, gradsync_wait}) {
    refused(end(life.reducer, nullptr), "gradsync_elastic_finish");
  }
  refused(gradsync_start_joined(life.reducer, 0, nullptr), "gradsync_elastic_finish");
  gradsync_optimizer* optimizer = nullptr;
  refused(gradsync_optimizer_adamw(life.reducer, nullptr, nullptr, &optimizer), "lost with a rank");
  gradsync_reducer_destroy(life.reducer);

  auto report = sized<gradsync_report>();
  int has_gradients = 1;
  OK(gradsync_skip(life.reducer, 0));
  fails(gradsync_elastic_finish(life.job, nullptr, &has_gradients),
        GRADSYNC_ERROR_UNUSED_PARAMETER);
  OK(gradsync_get_report(life.reducer, &report));
  CHECK((has_gradients == 0 && report.outcome == GRADSYNC_OUTCOME_REJECTED));
  OK(gradsync_elastic_abandon(life.job, nullptr));
  OK(gradsync_get_report(life.reducer, &report));
  CHECK(report.outcome == GRADSYNC_OUTCOME_ABANDONED);
  OK(life.step());
  CHECK((life.last_step == 42 && life.updates == 1));
}

TEST_CASE("bad arguments for a gradsync_elastic are refused before it waits for a peer") {
  const ElasticGroup group(2);
  const auto refuses = [&](const char* words, const std::function<void(Life&)>& spoil) {
    Life life(0);
    life.options.deadline_seconds = 1;
    spoil(life);
    refused(life.enter(group), words);
  };
  auto nccl = sized<gradsync_nccl_options>();
  nccl.id_file = "id";
  refuses("struct_size", [](Life& life) { life.elastic.struct_size = 8; });
  refuses("no rank -1", [](Life& life) { life.elastic.rank = -1; });
  refuses("min_ranks is 3", [](Life& life) { life.elastic.min_ranks = 3; });
  refuses("both save and load", [](Life& life) { life.elastic.load = nullptr; });
  refuses("id_file NULL", [&](Life& life) { life.elastic.nccl = &nccl; });
  refuses("GRADSYNC_SHARDS_NONE", [](Life& life) { life.options.shards = GRADSYNC_SHARDS_EVEN; });
  refuses("'unused'", [](Life& life) { life.options.unused = 9; });
  refuses("'wire'", [](Life& life) { life.options.wire = 9; });
  refuses("'v' has no data", [](Life& life) {
    const gradsync_parameter bare = tensor("v");
    OK(gradsync_model_add(life.model.handle, &bare, nullptr));
  });

  Life life(0);
  gradsync_model* model = life.model.handle;
  gradsync_view state{sizeof state, &life.updates, 1, 9, 0};
  refused(gradsync_model_add_state(model, "s", &state), "'dtype'");
  state = {sizeof state, &life.updates, SIZE_MAX, GRADSYNC_I64, 0};
  refused(gradsync_model_add_state(model, "s", &state), "negative");
  refused(gradsync_model_add_state(model, nullptr, &state), "'name'");
  refused(gradsync_model_add_state(model, "s", nullptr), "NULL");
  gradsync_elastic_group* none = nullptr;
  refused(gradsync_elastic_threads(0, &none), "not 0");
  refused(life.enter(nullptr), "'group' is NULL");
  refused(life.enter(reinterpret_cast<gradsync_elastic_group*>(model)),
          "not a gradsync_elastic_group");
  refused(gradsync_elastic_create(group, nullptr, nullptr, &life.elastic, &life.job), "'model'");
  refused(gradsync_elastic_create(group, model, nullptr, nullptr, &life.job), "NULL");

  OK(life.enter(ElasticGroup(1)));
  refused(gradsync_elastic_begin_step(life.job, nullptr, nullptr), "'step'");
  refused(gradsync_elastic_finish(life.job, nullptr, nullptr), "'has_gradients'");
  refused(gradsync_elastic_membership(life.job, nullptr), "NULL");
  auto* const wrong = reinterpret_cast<gradsync_elastic*>(life.reducer);
  refused(gradsync_elastic_abandon(wrong, nullptr), "not a gradsync_elastic");
  CHECK(gradsync_elastic_reducer(wrong) == nullptr);
  gradsync_elastic_destroy(wrong);
  OK(life.step());
  CHECK(life.last_step == 0);
}

#undef TRY

}  // namespace
}  // namespace c_api
