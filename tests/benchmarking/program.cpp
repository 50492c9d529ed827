// The programs under test in one, so that the benchmark compiles once. PROGRAM chooses.

#include <cstdlib>
#include <memory>
#include <span>
#include <string>
#include <thread>

#include "../../examples/policies/by_layer.hpp"
#include "gradsync/benchmarking/benchmark.hpp"

#pragma push_macro("main")
#undef main
#define main example_program
#include "../../examples/policies/benchmark.cpp"
#undef main
#ifdef GRADSYNC_TEST_NCCL
#define main nccl_program
#include "../../bench/table/main_nccl.cu"
#endif
#pragma pop_macro("main")

namespace faulty {

using namespace gradsync;

/// Forgets to divide by the number of ranks.
struct Summing : backend::Mpi {
  void all_reduce(std::span<const View> views, double /*scale*/, Watch& watch) {
    Mpi::all_reduce(views, 1, watch);
  }
};

/// A wire that cannot be copied. It takes 2 ms longer than the plain one, and is 25% too large.
struct Slow : wire::Plain {
  std::unique_ptr<int> unique;
  static void reduce(Exchange& exchange) {
    std::this_thread::sleep_for(Seconds(0.002));
    exchange.all_reduce(exchange.in_place(1.25), exchange.common_scale());
  }
};

struct Throwing : wire::Plain {
  static void reduce(Exchange& exchange) {
    if (exchange.rank() == 1) throw BackendError("the cable is cut");
    Plain::reduce(exchange);
  }
};

int program(int argc, char** argv) try {
  Benchmark table;
  table.add("slow", [] { return Slow(); });
  table.add("throwing", Throwing());
  table.add("by-layer", ByLayer());
  table.add("fp32-sums", precision::MainGrad<wire::Fp16>());
  table.add("strict", unused::Forbid());
  table.add_backend("summing", [](int, int) { return Summing(); });
  table.add_backend("alone", [](int, int) { return backend::Threads(); });
  if (const char* name = std::getenv("WIRE_NAME")) table.add(name, wire::Plain());
  return table.run(argc, argv);
} catch (const UsageError& error) {
  (void)std::fputs(error.what(), stderr);
  return 3;
}

}  // namespace faulty

int main(int argc, char** argv) {
  const char* variable = std::getenv("PROGRAM");
  const std::string program = variable == nullptr ? "" : variable;
  if (program == "example") return example_program(argc, argv);
  if (program == "faulty") return faulty::program(argc, argv);
#ifdef GRADSYNC_TEST_NCCL
  if (program == "nccl") return nccl_program(argc, argv);
#endif
  return gradsync::Benchmark().run(argc, argv);
}
