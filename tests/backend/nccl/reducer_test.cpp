#include <mutex>
#include <set>

#include "gradsync/norm_group.hpp"
#include "support/gpu_model.hpp"

namespace gpu {
namespace {

// Returns how many steps had repairs. The digest of each step's bits is also the next step's tag,
// which compares it between processes.
std::size_t check_property(int ranks, const support::PropertyCase& test) {
  std::mutex mutex;
  std::set<std::uint64_t> digests;
  std::size_t repairs = 0;
  once([&] {
    on_ranks(ranks, [&](const Rank& me) {
      const std::array<Queue, 3> queues;
      const auto result = support::run_property(me.backend(), test, {queues.begin(), queues.end()});
      CHECK_MESSAGE(result.failure.empty(), result.failure);
      const std::scoped_lock lock(mutex);
      digests.insert(result.digest);
      repairs = result.repairs;
    });
  });
  CHECK(digests.size() == 1);
  return repairs;
}

TEST_CASE("random schedules on NCCL match the reference, at 1 to 8 ranks" *
          doctest::test_suite("ranks")) {
  for (const int ranks : {1, 2, 3, 5, 8}) {
    const support::PropertyCase test{
        .seed = 40U + ranks, .steps = ranks < 5 ? 22U : 8U, .chaos = ranks == 3};
    CHECK(check_property(ranks, test) > 0);
  }
}

// GRADSYNC_EVERY_COMBINATION=1 runs all 144. Otherwise 24 cover every pair of choices.
TEST_CASE("every policy is right on NCCL" * doctest::test_suite("ranks")) {
  const bool every = std::getenv("GRADSYNC_EVERY_COMBINATION") != nullptr;
  std::size_t repairs = 0;
  for (support::PropertyCase test : support::every_combination()) {
    const int wire = static_cast<int>(test.wire);
    const int bucketing = static_cast<int>(test.bucketing);
    const int sharded = test.sharded ? 1 : 0;
    if (!every && (test.main_grad != ((wire + bucketing + sharded) % 2 == 0) ||
                   static_cast<int>(test.unused) != (wire + bucketing + (2 * sharded)) % 3)) {
      continue;
    }
    test.steps = 6;
    test.cap_bytes = 2048;
    test.launch = test.seed % 4 == 0 ? Launch::manual : Launch::automatic;
    repairs += check_property(2 + static_cast<int>(test.seed % 2), test);
  }
  CHECK(repairs > 0);
}

TEST_CASE("a bucket is filled from several streams, in all three ways" *
          doctest::test_suite("ranks")) {
  on_each_schedule([] {
    on_ranks(2, [](const Rank& me) {
      const std::array<Queue, layers + 1> queues;
      const Stream last = queues.back();
      AnyReducer reducer = reducer_on(me.backend(), {.per_bucket = layers});
      const View place = reducer.place(5, queues[5]);
      const Tensor unowned(width, DType::f32);
      for (int step = 0; step < 3; ++step) {
        reducer.clear(queues[5]);
        for (const ParamId id : {0, 1, 2}) hand_over(reducer, id, step, queues[id]);
        fill(unowned.view, local_value(me.rank, 3, step), queues[3]);
        reducer.add(3, unowned.view, queues[3]);
        Slot slot = reducer.slot(4, queues[4]);
        fill(slot.view(), local_value(me.rank, 4, step), queues[4]);
        slot.commit();
        fill(place, local_value(me.rank, 5, step), queues[5]);
        reducer.declare_final(5, queues[5]);
        CHECK(reducer.launched(0) == (step > 0));
        reducer.finish(last);
        check_means(reducer, step, last);
      }
    });
  });
}

TEST_CASE("steps may be queued far ahead of the device" * doctest::test_suite("ranks")) {
  on_each_schedule([] {
    on_ranks(3, [](const Rank& me) {
      const Queue queue;
      AnyReducer reducer = reducer_on(me.backend());
      constexpr int steps = 5;
      const Tensor seen(steps * width, DType::f32);
      for (int step = 0; step < steps; ++step) {
        run_step(reducer, step, queue);
        copy(seen.view.slice(step * width, width), reducer.gradient(step), queue);
      }
      for (int step = 0; step < steps; ++step) {
        check_all(seen.view.slice(step * width, width), mean_value(me.size, step, step), queue);
      }
    });
  });
}

TEST_CASE("the norm, clipping and a loss scale are right on a GPU" * doctest::test_suite("ranks")) {
  on_each_schedule([] {
    on_ranks(2, [](const Rank& me) {
      const Queue queue;
      AnyReducer reducer = reducer_on(me.backend());
      reducer.set_loss_scale(4);
      run_step(reducer, 1, queue);
      double squared = 0;
      for (ParamId id = 0; id < layers; ++id)
        squared += width * std::pow(mean_value(me.size, id, 1) / 4, 2);
      check_all(reducer.squared_norm(queue), squared, queue);
      reducer.clip(std::sqrt(squared) / 2, queue);
      check_all(reducer.gradient(2), mean_value(me.size, 2, 1) / 8, queue);
      CHECK(reducer.norm(queue).finite);

      reducer.clear(queue);
      const Temporary bad(width, DType::f32, me.rank == 0 ? INFINITY : 1, queue);
      reducer.add(0, bad.view, queue);
      reducer.finish(queue);
      CHECK_FALSE(reducer.norm(queue).finite);
    });
  });
}

TEST_CASE("two reducers and the caller's own collectives agree on an order under manual launch" *
          doctest::test_suite("ranks")) {
  on_each_schedule([] {
    on_ranks(2, [](const Rank& me) {
      const Queue queue;
      const Options manual{.launch = Launch::manual, .wait = {.deadline = Seconds(100)}};
      AnyReducer dense = reducer_on(me.backend(), {manual});
      AnyReducer experts = reducer_on(me.backend(), {manual});
      NormGroup norms(me.backend());
      backend::Nccl own = me.backend({.stream = queue});
      Watch watch;
      own.open(watch);
      const Tensor statistic(1, DType::f32);
      for (int step = 0; step < 3; ++step) {
        dense.clear(queue);
        experts.clear(queue);
        for (ParamId i = 0; i < layers; ++i) {
          // Odd ranks run against the plan, so their first buckets are launched half empty.
          const ParamId id = me.rank % 2 == 0 ? layers - 1 - i : i;
          hand_over(me.rank % 2 == 0 ? dense : experts, id, step, queue);
          hand_over(me.rank % 2 == 0 ? experts : dense, id, step, queue);
          fill(statistic.view, 1, queue);
          own.all_reduce({&statistic.view, 1}, 1, watch);
          dense.launch((i + 1) / 2);
          experts.launch((i + 1) / 2);
        }
        dense.start_finish(queue);
        experts.start_finish(queue);
        CHECK(dense.wait(queue).late.empty() == (me.size == 1));
        experts.wait(queue);
        check_means(dense, step, queue);
        check_means(experts, step, queue);
        check_all(statistic.view, me.size, queue);
        const double alone = dense.norm(queue).value;
        norms.share({&dense, &experts}, queue);
        CHECK(experts.norm(queue).value == doctest::Approx(alone * std::sqrt(2.0)));
      }
    });
  });
}

TEST_CASE("the caller's stream, allocator and flat buffer are the ones used" *
          doctest::test_suite("ranks")) {
  on_each_schedule([] {
    on_ranks(2, [](const Rank& me) {
      const Queue queue;
      const Queue communication;
      std::vector<View> given;
      const auto allocator = [&](std::size_t bytes) {
        const Tensor tensor(bytes, DType::u8);
        given.push_back(tensor.view);
        return tensor.memory;
      };
      backend::Nccl nccl = me.backend({.stream = communication, .allocator = allocator});
      CHECK((nccl.stream() == Stream(communication)));
      const Tensor flat(Values(10, 0), DType::f32);
      const View odd = flat.view.slice(1, 7);
      AnyReducer reducer({{"ours", {3}, DType::f32, Memory::cuda},
                          {"theirs", {7}, DType::f32, Memory::cuda, nullptr, odd.data}},
                         std::move(nccl));
      const Temporary ones(3, DType::f32, 1, queue);
      reducer.add(0, ones.view, queue);
      fill(odd, me.rank, queue);
      reducer.finish(queue);
      check_all(odd, (me.size - 1) / 2.0, queue);
      CHECK(values_of(flat.view, queue)[8] == 0);
      const void* ours = reducer.gradient(0).data;
      CHECK(std::any_of(given.begin(), given.end(), [&](View view) { return view.data == ours; }));
    });
  });
}

TEST_CASE("registered buckets work, and their storage may outlive the reducer" *
          doctest::test_suite("ranks")) {
  on_each_schedule([] {
    on_ranks(2, [](const Rank& me) {
      const Queue queue;
      Owner storage;
      View gradient;
      {
        AnyReducer reducer = reducer_on(me.backend({.register_buffers = true}));
        run_step(reducer, 0, queue);
        storage = reducer.storage(1);
        gradient = reducer.gradient(1);
      }
      check_all(gradient, mean_value(me.size, 1, 0), queue);
#ifdef GRADSYNC_SIMULATED
      CHECK(sim::counts(me.rank % device_count()).registered == 3);
#endif
    });
  });
}

TEST_CASE("a block is registered and ready for any stream, and small collectives work beside it" *
          doctest::test_suite("ranks")) {
  on_each_schedule([] {
    on_ranks(2, [](const Rank& me) {
      const Queue queue;
      const Parameter stacked{.name = "w", .shape = {2, 40}, .block_offset = 8};
      AnyReducer reducer({layer_of(stacked, 0), layer_of(stacked, 1)},
                         me.backend({.register_buffers = true}));
      const View block = reducer.block();
      CHECK(block.memory == Memory::cuda);
      for (ParamId layer = 2; layer-- > 0;) {
        fill(block.slice(8 + (40 * layer), 40), 2.0 * me.rank, queue);
        reducer.declare_final(layer, queue);
      }
      reducer.finish(queue);
      check_all(block.slice(0, 8), 0, queue);
      check_all(block.slice(8, 80), me.size - 1, queue);
      CHECK(Collectives(reducer).max(me.rank) == me.size - 1);
#ifdef GRADSYNC_SIMULATED
      CHECK(sim::counts(me.rank % device_count()).registered == 1);  // the one all-reduce
#endif
    });
  });
}

TEST_CASE("parameters are broadcast and compared on a GPU" * doctest::test_suite("ranks")) {
  once([] {
    on_ranks(3, [](const Rank& me) {
      const Tensor values(Values(9, me.rank + 1), DType::bf16);
      AnyReducer reducer({{"w", {9}, DType::bf16, Memory::cuda, values.view.data}}, me.backend(),
                         {.broadcast_parameters = true});
      check_all(values.view, 1, {});
      reducer.check_replicas();
      if (me.size == 1) return;
      if (me.rank == 1) fill(values.view.slice(8, 1), 2);
      check_throws<DriftError>("'w' has other values on rank 1", [&] { reducer.check_replicas(); });
    });
  });
}

}  // namespace
}  // namespace gpu
