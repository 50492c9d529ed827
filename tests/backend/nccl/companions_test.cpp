#include <gradsync/norm_group.hpp>

#include "support/buffer_property.hpp"
#include "support/gpu.hpp"
#include "support/sparse_property.hpp"

namespace gpu {
namespace {

template <class Run>
void run_on_two_streams(std::uint64_t seed, std::size_t steps) {
  on_ranks(3, [&](const Rank& me) {
    const Queue first;
    const Queue second;
    Run([&] { return me.backend(); }, seed, {first, second}).run(steps);
  });
}

TEST_CASE("sparse rows from several streams are reduced over NCCL" * doctest::test_suite("ranks")) {
  std::uint64_t seed = 0;
  on_each_schedule([&] { run_on_two_streams<support::SparseRun>(seed++, 10); });
}

TEST_CASE("dense and sparse gradients are clipped by one norm over NCCL" *
          doctest::test_suite("ranks")) {
  on_each_schedule([] {
    on_ranks(2, [](const Rank& me) {
      const Queue queue;
      NormGroup group(me.backend());
      SparseReducer tables({{"words", {9, 1}}}, me.backend());
      Reducer dense({{"w", {1}}}, me.backend());
      const Tensor rows(Values{3 * 64, 4 * 64}, DType::f32);
      const Tensor weight(Values{12}, DType::f32);
      tables.set_loss_scale(64);
      tables.add(0, std::vector<std::int64_t>{1, 7}, rows.view, queue);
      dense.add(0, weight.view, queue);
      dense.finish(queue);
      tables.finish(queue);
      group.share({&dense, &tables}, queue);
      tables.clip(6.5, queue);
      CHECK(values_of(tables.gradient(0).values, queue) == Values{1.5, 2});
      CHECK(dense.norm(queue).value == doctest::Approx(13));
    });
  });
}

TEST_CASE("buffer rules hold over NCCL" * doctest::test_suite("ranks")) {
  std::uint64_t seed = 0;
  on_each_schedule([&] { run_on_two_streams<support::BufferRun>(seed++, 4); });
}

}  // namespace
}  // namespace gpu
