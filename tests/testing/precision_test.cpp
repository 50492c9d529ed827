#include <atomic>
#include <cmath>
#include <gradsync/gradsync.hpp>
#include <map>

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
  two_dimensions,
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
    for (const auto& [piece, position, owner] : shape.segments) {
      const Shape& extents = shape.parameters[piece.id].shape;
      if (flaw != WireFlaw::two_dimensions || extents.size() < 2) continue;
      for (std::size_t i = extents[0] * extents[1]; i < piece.count; ++i) {
        flat.as<float>()[position + i] = 0;
      }
    }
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

enum class StateFlaw : std::uint8_t {
  none,
  unrepeatable,
  kept_at_once,
  ignores_gate,
  reset_by_plan,
  not_saved,
  not_replicated,
};

/// An all-reduce that adds a trace of each parameter's past, and keeps that past wrongly in one
/// way.
struct Remembering {
  StateFlaw flaw;
  std::array<float, 16> kept{};
  std::array<float, 16> pending{};
  std::map<ParamId, std::size_t> bucket_of{};

  static constexpr WireTraits traits() {
    return {.name = "remembering", .host_only = true, .whole_tensors = true};
  }
  static std::size_t scratch_bytes(const BucketShape& shape) { return 4 * shape.count; }
  [[nodiscard]] StateShape state_shape(const Parameter& /*parameter*/) const {
    return {.count = 1, .replicated = flaw == StateFlaw::not_replicated};
  }

  void reduce(Exchange& exchange) {
    static std::atomic<int> calls = 0;
    const View flat = exchange.scratch(exchange.shape().count, DType::f32);
    exchange.gather(flat, exchange.local_scale());
    for (const auto& [piece, position, owner] : exchange.shape().segments) {
      const ParamId id = piece.id;
      const bool own = flaw == StateFlaw::kept_at_once || flaw == StateFlaw::ignores_gate ||
                       flaw == StateFlaw::not_saved;
      float past = own ? kept.at(id) : exchange.state(id).as<float>()[0];
      if (flaw == StateFlaw::unrepeatable) past *= static_cast<float>(++calls % 1009) / 1009;
      if (flaw == StateFlaw::reset_by_plan) {
        const auto [known, added] = bucket_of.try_emplace(id, exchange.index());
        if (known->second != exchange.index()) known->second = forgotten;
        if (known->second == forgotten) past = 0;
      }
      float& first = flat.as<float>()[position];
      pending.at(id) = (past / 2) + first;
      exchange.next_state(id).as<float>()[0] = pending.at(id);
      if (flaw == StateFlaw::kept_at_once) kept.at(id) = pending.at(id);
      first += past / 1024;
    }
    exchange.all_reduce({&flat, 1}, exchange.common_scale());
    exchange.scatter(flat);
  }

  void accept(Device& device, Stream stream, Gate gate) {
    const Transfer keep{kept, pending};
    device.transfer({&keep, 1}, stream, flaw == StateFlaw::ignores_gate ? Gate{} : gate);
  }

  static constexpr std::size_t forgotten = ~std::size_t{0};
};

/// Dithers with a counter of its own, which no checkpoint has.
struct Dithering {
  std::size_t state_count = 0;
  int calls = 0;

  static constexpr WireTraits traits() { return {.name = "dithering", .host_only = true}; }
  static std::size_t scratch_bytes(const BucketShape& /*shape*/) { return 0; }
  [[nodiscard]] StateShape state_shape(const Parameter& /*parameter*/) const {
    return {.count = state_count};
  }
  void reduce(Exchange& exchange) {
    const double dither = 1 + (1e-6 * ++calls);
    exchange.all_reduce(exchange.in_place(exchange.local_scale()),
                        dither * exchange.common_scale());
  }
};

struct SumsInIntegers {
  wire::Plain wire;
  static DType accumulation_type(DType /*dtype*/) { return DType::i32; }
};

/// Rank 1's report. It takes a third of the time that 1, 2 and 3 ranks do.
testing::Report on_two_ranks(const testing::MakePrecision& make, bool strict = true) {
  testing::Report report;
  run_threads(2, [&](backend::Threads end) {
    testing::Report mine =
        testing::check_precision(make, [&] { return end.duplicate(); }, {.strict = strict});
    if (end.rank() == 1) report = std::move(mine);
  });
  return report;
}

template <class W>
void check_wire_passes() {
  check_passes(testing::check_precision([] { return precision::Native<W>{}; }, {.strict = true}));
  check_passes(on_two_ranks([] { return precision::MainGrad<W>{}; }));
}

TEST_CASE("every built-in precision policy passes its suite") {
  check_wire_passes<wire::Plain>();
  check_wire_passes<wire::Bf16>();
  check_wire_passes<wire::Fp16>();
  check_wire_passes<wire::Int8>();
}

TEST_CASE("the precision suite finds each flaw of a wire, under the rule that it breaks") {
  const auto report = [](WireFlaw flaw) {
    return on_two_ranks([=] { return precision::Native{FlawedWire{flaw}}; });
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
  check_breaks(report(WireFlaw::two_dimensions), "matrices", "relative error");
  check_breaks(testing::check_precision([] { return SumsInIntegers{}; }), "accumulation", "int32");
  check_breaks(
      testing::check_precision([] { return precision::Native<wire::Bf16>{}; }, {.tolerance = 1e-4}),
      "the mean", "the tolerance is 0.0001");
}

TEST_CASE("a wire may keep state in its members, unless it declares state or the check is strict") {
  const auto report = [](std::size_t state_count, bool strict) {
    return on_two_ranks([=] { return precision::Native{Dithering{state_count}}; }, strict);
  };
  check_passes(report(0, false));
  check_breaks(report(0, true), "restored", "next_state()");
  check_breaks(report(1, false), "restored", "next_state()");
}

TEST_CASE("the precision suite finds each way to keep state wrongly, and blames no other rule") {
  const auto check = [](StateFlaw flaw, const std::vector<std::string>& rules, const char* words) {
    const testing::Report report =
        on_two_ranks([=] { return precision::Native{Remembering{flaw}}; }, false);
    for (const std::string& rule : rules) check_breaks(report, rule, words);
    const auto failed = [](const testing::Report::Rule& rule) { return !rule.failure.empty(); };
    CHECK_MESSAGE(std::ranges::count_if(report.rules, failed) == rules.size(), report.text());
  };
  check(StateFlaw::none, {}, "");
  check(StateFlaw::kept_at_once, {"dropped step", "with a NaN", "restored"}, "later steps differ");
  check(StateFlaw::ignores_gate, {"with a NaN", "restored"}, "later steps differ");
  check(StateFlaw::reset_by_plan, {"survives a new plan"}, "not by bucket");
  check(StateFlaw::not_saved, {"restored"}, "next_state()");
  check(StateFlaw::not_replicated, {"restored"}, "should be replicated");
  check(StateFlaw::unrepeatable, {"equal runs", "dropped", "with a NaN", "new plan", "restored"},
        "differ");
}

}  // namespace
}  // namespace conformance
