#include <cmath>
#include <gradsync/gradsync.hpp>

#include "testing/verdicts.hpp"

namespace conformance {
namespace {

enum class WireFlaw : std::uint8_t {
  none,
  no_name,
  no_local_scale,
  own_divisor,
  rank_dependent,
  hides_nan,
  remembers_nan,
  divides_by_zero,
  state_by_bucket,
  no_residual,
  greedy,
  secret_slices,
  not_shardable,
};

/// An fp32 all-reduce, with one thing wrong.
struct FlawedWire {
  WireFlaw flaw;
  float remembered = 0;
  std::vector<std::size_t> counts{};

  [[nodiscard]] WireTraits traits() const {
    return {.name = flaw == WireFlaw::no_name ? "" : "flawed",
            .shardable = true,
            .error_feedback = flaw == WireFlaw::no_residual,
            .host_only = true};
  }

  [[nodiscard]] std::size_t scratch_bytes(const BucketShape& shape) const {
    return 4 * shape.count;
  }

  void reduce(Exchange& exchange) {
    const BucketShape& shape = exchange.shape();
    const View flat = exchange.scratch(shape.count, DType::f32);
    if (flaw == WireFlaw::greedy) (void)exchange.scratch(1 << 20, DType::f32);
    exchange.gather(flat, flaw == WireFlaw::no_local_scale ? 1 : exchange.local_scale());
    for (float& value : flat.as<float>()) spoil(value);
    const double scale =
        flaw == WireFlaw::own_divisor ? 1.0 / shape.ranks() : exchange.common_scale();
    if (!shape.sharded || flaw != WireFlaw::not_shardable) exchange.all_reduce({&flat, 1}, scale);
    if (flaw == WireFlaw::secret_slices) exchange.all_gather(flat, shape.bounds);
    if (flaw == WireFlaw::rank_dependent && exchange.rank() == 1) flat.as<float>()[0] *= 1.000001F;
    if (flaw == WireFlaw::state_by_bucket) {
      if (exchange.index() == counts.size()) counts.push_back(shape.count);
      if (counts[exchange.index()] != shape.count) flat.as<float>()[0] = 1000;
    }
    exchange.scatter(flat);
  }

  void spoil(float& value) {
    if (flaw == WireFlaw::hides_nan && std::isnan(value)) value = 0;
    if (flaw == WireFlaw::remembers_nan) value += remembered += 0 * value;
    if (flaw == WireFlaw::divides_by_zero && value == 0) value = std::nanf("");
    if (flaw == WireFlaw::no_residual) value = std::round(value * 50) / 50;
  }
};

struct SumsInIntegers {
  wire::Plain wire;
  static DType accumulation_type(DType /*dtype*/) { return DType::i32; }
};

template <class W>
void check_wire_passes() {
  check_passes(testing::check_precision([] { return precision::Native<W>{}; }));
  check_passes(testing::check_precision([] { return precision::MainGrad<W>{}; }));
}

TEST_CASE("every built-in precision policy passes its suite") {
  check_wire_passes<wire::Plain>();
  check_wire_passes<wire::Bf16>();
  check_wire_passes<wire::Fp16>();
  check_wire_passes<wire::Int8>();
}

TEST_CASE("the precision suite finds each flaw of a wire, under the rule that it breaks") {
  const auto report = [](WireFlaw flaw) {
    return testing::check_precision([=] { return precision::Native{FlawedWire{flaw}}; });
  };
  check_passes(report(WireFlaw::none));
  check_breaks(report(WireFlaw::no_name), "traits", "no name");
  check_breaks(report(WireFlaw::no_local_scale), "weights", "local_scale()");
  check_breaks(report(WireFlaw::own_divisor), "weights", "relative error");
  check_breaks(report(WireFlaw::rank_dependent), "same bits", "at 2 ranks");
  check_breaks(report(WireFlaw::hides_nan), "NaN", "it was lost");
  check_breaks(report(WireFlaw::remembers_nan), "NaN", "own state");
  check_breaks(report(WireFlaw::divides_by_zero), "zeros", "nan");
  check_breaks(report(WireFlaw::state_by_bucket), "plan may change", "relative error");
  check_breaks(report(WireFlaw::no_residual), "error feedback", "and still");
  check_breaks(report(WireFlaw::greedy), "the mean", "more scratch");
  check_breaks(report(WireFlaw::secret_slices), "without slices", "no reduce_scatter");
  check_breaks(report(WireFlaw::not_shardable), "its shard", "relative error");
  check_breaks(testing::check_precision([] { return SumsInIntegers{}; }), "accumulation", "int32");
  check_breaks(
      testing::check_precision([] { return precision::Native<wire::Bf16>{}; }, {.tolerance = 1e-4}),
      "the mean", "the tolerance is 0.0001");
}

}  // namespace
}  // namespace conformance
