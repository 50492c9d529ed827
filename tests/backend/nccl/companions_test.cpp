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

TEST_CASE("buffer rules hold over NCCL" * doctest::test_suite("ranks")) {
  std::uint64_t seed = 0;
  on_each_schedule([&] { run_on_two_streams<support::BufferRun>(seed++, 4); });
}

}  // namespace
}  // namespace gpu
