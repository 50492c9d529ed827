// What a reducer does differently when ranks share memory: wires in parts, sums within a host
// before the wire, and the norm taken while summing.

#include <cmath>
#include <random>

#include "backend/processes/training.hpp"

namespace processes {
namespace {

struct WireCase {
  wire::Any (*make)();
  double tolerance;
};
const std::array<WireCase, 4> wire_cases{{{[] { return wire::Any(wire::Plain()); }, 1e-6},
                                          {[] { return wire::Any(wire::Bf16()); }, 5e-3},
                                          {[] { return wire::Any(wire::Fp16()); }, 7e-4},
                                          {[] { return wire::Any(wire::Int8()); }, 1.2e-2}}};

/// The last spans several stripes and staging areas, and none is a whole number of blocks.
constexpr std::array<std::size_t, 3> counts{3, 1001, 140'001};

std::vector<float> gradient_of(int rank, ParamId id) {
  std::mt19937 random((static_cast<ParamId>(rank) * counts.size()) + id);
  std::vector<float> values(counts[id]);
  for (float& value : values) value = std::uniform_real_distribution<float>(-1, 1)(random);
  return values;
}

/// A reducer for `counts`, and the float64 mean that it should give.
struct Job {
  Job(backend::Any end, const WireCase& wire, bool sharded, bool own_buffer, Options options = {})
      : reducer(model(own_buffer), std::move(end), std::move(options),
                sharded ? bucketing::Any(bucketing::Sharded<>()) : bucketing::BySize(),
                precision::Native{wire.make()}) {
    for (ParamId id = 0; id < counts.size(); ++id) {
      means.emplace_back(counts[id]);
      for (int rank = 0; rank < reducer.size(); ++rank) {
        const std::vector<float> theirs = gradient_of(rank, id);
        for (std::size_t i = 0; i < counts[id]; ++i) {
          means[id][i] += double(theirs[i]) / reducer.size();
        }
      }
    }
  }

  std::vector<Parameter> model(bool own_buffer) {
    std::vector<Parameter> parameters;
    for (const std::size_t count : counts) {
      parameters.push_back({detail::cat("p", count), {static_cast<std::int64_t>(count)}});
      if (own_buffer) parameters.back().gradient = buffers.emplace_back(count).data();
    }
    return parameters;
  }

  /// Returns this rank's part of the result, in one piece.
  std::vector<double> step() {
    reducer.clear();
    for (ParamId id = counts.size(); id-- > 0;) reducer.add(id, gradient_of(reducer.rank(), id));
    reducer.finish();
    std::vector<double> result;
    for (ParamId id = 0; id < counts.size(); ++id) {
      for (const float value : reducer.gradient(id).as<float>()) result.push_back(value);
    }
    return result;
  }

  [[nodiscard]] double relative_error(const std::vector<double>& result) const {
    double error = 0;
    double size = 0;
    auto next = result.begin();
    for (ParamId id = 0; id < counts.size(); ++id) {
      const Shard mine = reducer.shard(id);
      for (const double mean : std::span(means[id]).subspan(mine.offset, mine.count)) {
        error += std::pow(*next++ - mean, 2);
        size += mean * mean;
      }
    }
    return std::sqrt(error / size);
  }

  std::vector<std::vector<float>> buffers;
  AnyReducer reducer;
  std::vector<std::vector<double>> means;
};

/// Calls `body(wire, sharded)` for each wire, sharded and not.
template <class Body>
void for_each_wire(Body body) {
  for (const WireCase& wire : wire_cases) {
    for (const bool sharded : {false, true}) {
      INFO(wire.make().traits().name, (sharded ? ", sharded" : ""));
      body(wire, sharded);
    }
  }
}

TEST_SUITE("host stage") {
  TEST_CASE("on one host each wire gives the bits of Threads, in a caller's own buffer too") {
    for (const int size : {2, 3}) {
      on_ranks(size, [&](MPI_Comm comm) {
        for_each_wire([&](const WireCase& wire, bool sharded) {
          const int me = rank_in(comm);
          std::vector<double> expected;
          run_threads(size, [&](backend::Threads end) {
            Job job(std::move(end), wire, sharded, false);
            job.step();
            const std::vector<double> second = job.step();  // which has error feedback in it
            if (job.reducer.rank() == me) expected = second;
          });
          for (const bool own_buffer : {false, true}) {
            Job job(make_backend(Kind::shared, comm), wire, sharded, own_buffer);
            job.step();
            CHECK((job.step() == expected));
          }
        });
      });
    }
  }

  TEST_CASE("across unequal hosts each wire is as exact as its format") {
    for (const Kind kind : {Kind::two_hosts, Kind::three_hosts}) {
      for_each_wire([&](const WireCase& wire, bool sharded) {
        for (const bool own_buffer : {false, true}) {
          Job job(make_backend(kind), wire, sharded, own_buffer);
          CHECK(job.relative_error(job.step()) < wire.tolerance);
        }
      });
    }
  }

  TEST_CASE("across hosts, what Int8 loses in one step comes in later ones") {
    constexpr int steps = 20;
    for (const bool sharded : {false, true}) {
      Job job(make_backend(Kind::two_hosts), wire_cases.back(), sharded, false);
      std::vector<double> mean = job.step();
      const double first_error = job.relative_error(mean);
      for (int done = 1; done < steps; ++done) {
        const std::vector<double> next = job.step();
        for (std::size_t i = 0; i < mean.size(); ++i) mean[i] += (next[i] - mean[i]) / (done + 1);
      }
      CHECK(job.relative_error(mean) < first_error / 5);
    }
  }

  TEST_CASE("the norm that finish measures is that of the result") {
    for (const Kind kind : {Kind::shared, Kind::two_hosts}) {
      for_each_wire([&](const WireCase& wire, bool sharded) {
        Job job(make_backend(kind), wire, sharded, false, {.measure_norm = true});
        for (const bool late : {false, false, true}) {
          ReducerBase& reducer = job.reducer;
          reducer.clear();
          for (ParamId id = counts.size(); id-- > 0;) reducer.add(id, gradient_of(rank_in(), id));
          if (late) {
            reducer.launch(reducer.plan().size());
            reducer.add(1, gradient_of(0, 1));
          }
          reducer.finish();
          double squares = 0;
          for (ParamId id = 0; id < counts.size(); ++id) {
            for (float& value : reducer.gradient(id).as<float>()) {
              squares += std::pow(double(std::exchange(value, 0.0F)), 2);
            }
          }
          if (sharded) squares = Collectives(reducer).sum(squares);
          CHECK(reducer.norm().value == doctest::Approx(std::sqrt(squares)).epsilon(1e-9));
        }
      });
    }
  }

  TEST_CASE("a wire that breaks the rules of in_parts is refused by name") {
    struct Whole {
      static WireTraits traits() { return {.name = "whole", .needs_slices = true}; }
      static std::size_t scratch_bytes(const BucketShape& /*shape*/) { return 0; }
      static void reduce(Exchange& exchange) {
        exchange.in_parts([](Exchange& part) { (void)part.in_place(1); });
      }
    };
    AnyReducer reducer(layers(1, 1000), make_backend(Kind::shared), {}, bucketing::BySize(),
                       precision::Native<Whole>());
    backward(reducer, 1);
    CHECK(mentions(thrown_by<Error>([&] { reducer.finish(); }).what(), "in_place within in_parts"));
  }
}

}  // namespace
}  // namespace processes
