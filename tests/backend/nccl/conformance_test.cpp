#include <gradsync/precision/int8_wire.hpp>
#include <gradsync/precision/narrow_wire.hpp>

#include "support/gpu.hpp"
#include "testing/verdicts.hpp"

namespace gpu {
namespace {

// Over a network, NCCL may find a peer's connections closed before the host backend hears why.
struct SeesTheBreakFirst : backend::Nccl {
  void combine_bits(std::span<std::uint64_t> words, Watch& watch) {
    try {
      Nccl::combine_bits(words, watch);
    } catch (const PeerError&) {
      if (rank() == 0 && queued) throw BackendError("remote error");
      throw;
    }
  }
  void all_reduce(std::span<const View> views, double scale, Watch& watch) {
    queued = true;
    Nccl::all_reduce(views, scale, watch);
  }
  bool queued = false;
};

// Not among the tests for processes, which have no host backend to carry an abort.
TEST_CASE("NCCL passes the backend suite") {
  once([] {
    on_ranks(3, [](const Rank& me) {
      conformance::check_passes(
          testing::check_backend([&] { return SeesTheBreakFirst{me.backend()}; }));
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
        conformance::check_passes(testing::check_precision(make, [&] { return me.backend(); },
                                                           {.steps = 6, .strict = true}));
      });
    });
  }
}

}  // namespace
}  // namespace gpu
