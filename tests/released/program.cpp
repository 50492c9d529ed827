// A program written against release 0.1. It must build and run unchanged, so do not edit it.

#include <algorithm>
#include <cstdio>
#include <gradsync/adapters/span.hpp>
#include <gradsync/backend/any.hpp>
#include <gradsync/backend/threads.hpp>
#include <gradsync/buffers.hpp>
#include <gradsync/core/errors.hpp>
#include <gradsync/core/trace.hpp>
#include <gradsync/gradsync.hpp>
#include <gradsync/slot.hpp>
#include <gradsync/sparse.hpp>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

using namespace gradsync;
using Floats = std::vector<float>;

void require(bool holds, const char* what) {
  if (!holds) throw std::logic_error(what);
}

struct OwnWire {
  static constexpr WireTraits traits() { return {"own", true, false, false, false, 8}; }
  static std::size_t scratch_bytes(const BucketShape& shape) { return shape.count * 8; }
  static void reduce(Exchange& exchange) {
    const View flat = exchange.scratch(exchange.shape().count, DType::f64);
    exchange.gather(flat, exchange.local_scale());
    exchange.all_reduce({&flat, 1}, exchange.common_scale());
    exchange.scatter(flat);
  }
};

void dense(backend::Threads& ranks) {
  const auto mine = static_cast<float>(ranks.rank());
  Floats a(4, mine), b(4), c(4), d(4);
  const auto trace = std::make_shared<Trace>();
  Reducer made({parameter("a", a), parameter("b", b), parameter("c", c), parameter("d", d)},
               backend::Any(ranks.duplicate()),
               Options{Reduction::weighted_mean, Launch::manual, true, 1, {Seconds(60)}, trace},
               bucketing::Any(bucketing::ByArrival{64, 64}), precision::MainGrad{OwnWire{}},
               unused::Any(unused::KeepAbsent{}));
  auto moved = std::move(made);
  ReducerBase& reducer = moved;
  require(a[0] == 0, "the parameters were broadcast");

  reducer.set_weight(1 + (2 * mine));
  reducer.set_loss_scale(2);
  reducer.set_tag(5);
  reducer.expect(0, 1);
  reducer.skip(3);
  reducer.add(0, Floats(4, 8 * mine));
  Slot slot = reducer.slot(1);
  std::ranges::fill(slot.view().as<float>(), slot.overwrite() && !slot.late() ? 8.0F : -1.0F);
  slot.commit();
  (void)reducer.place(2);
  reducer.declare_final(2);
  reducer.launch_ready();
  const StepReport& report = reducer.finish();
  require(report.outcome == Outcome::reduced && report.total_weight == 4, "the outcome");
  require(reducer.gradient(0).as<float>()[0] == 3 && !reducer.has_gradient(3), "the mean");
  NormGroup(ranks.duplicate()).share({&reducer});
  require(reducer.norm().value == 10, "the norm");
  reducer.clip(5);
  require(reducer.gradient(1).as<float>()[0] == 2, "clipping");
  require(reducer.explain().find("'d'") != std::string::npos && !trace->json().empty(),
          "the report");
  reducer.clear();
  require(reducer.abandon().outcome == Outcome::abandoned, "abandoning");
  require(reducer.join([](const StepReport&) {}) == 1, "joining");
  try {
    reducer.add(0, Floats(5));
    require(false, "a wrong size is refused");
  } catch (const UsageError& error) {
    require(error.parameters() == std::vector<std::string>{"a"}, "the error's parameter");
  }
}

void sharded(backend::Threads& ranks) {
  Floats weight(4);
  Reducer reducer({parameter("weight", weight)}, ranks.duplicate(), {},
                  bucketing::Sharded{bucketing::BySize{}, bucketing::even_shards},
                  precision::Native{wire::Bf16{}});
  reducer.add(0, Floats(4, static_cast<float>(reducer.rank())));
  reducer.start_finish();
  reducer.wait();
  std::ranges::copy(reducer.gradient(0).as<float>(), &weight[reducer.shard(0).offset]);
  reducer.all_gather_parameters();
  reducer.check_replicas();
  require(weight == Floats(4, 0.5F), "sharding");
}

void companions(backend::Threads& ranks) {
  SparseReducer made({{"table", {9, 1}}}, ranks.duplicate(), SparseOptions{Reduction::sum});
  SparseReducer tables = std::move(made);
  tables.add(0, std::vector<std::int64_t>{3, 3}, Floats{1, 2});
  tables.finish();
  const auto [rows, values] = tables.gradient(0);
  require(rows[0] == 3 && values.as<float>()[0] == 6, "sparse rows");

  Floats mean{static_cast<float>(ranks.rank())};
  BufferSync buffers({{"mean", mean, BufferRule::mean}}, ranks.duplicate());
  buffers.apply();
  buffers.apply({});
  buffers.broadcast(1);
  require(mean[0] == 0.5F, "buffers");
}

}  // namespace

int main() try {
  run_threads(2, [](backend::Threads ranks) {
    dense(ranks);
    sharded(ranks);
    companions(ranks);
  });
} catch (const std::exception& error) {
  (void)std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
