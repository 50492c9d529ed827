#include <gradsync/precision/int8_wire.hpp>
#include <gradsync/precision/narrow_wire.hpp>

#include "support/gpu.hpp"
#include "testing/verdicts.hpp"

namespace gpu {
namespace {

TEST_CASE("NCCL passes the backend suite" * doctest::test_suite("ranks")) {
  once([] {
    on_ranks(3, [](const Rank& me) {
      conformance::check_passes(testing::check_backend([&] { return me.backend(); }));
    });
  });
}

TEST_CASE("the built-in wires pass the precision suite over NCCL" * doctest::test_suite("ranks")) {
  for (const testing::MakePrecision& make : std::vector<testing::MakePrecision>{
           [] { return precision::Native<>{}; }, [] { return precision::MainGrad<wire::Bf16>{}; },
           [] { return precision::Native<wire::Fp16>{}; },
           [] { return precision::MainGrad<wire::Int8>{}; }}) {
    once([&] {
      on_ranks(2, [&](const Rank& me) {
        conformance::check_passes(
            testing::check_precision(make, [&] { return me.backend(); }, {.steps = 6}));
      });
    });
  }
}

}  // namespace
}  // namespace gpu
