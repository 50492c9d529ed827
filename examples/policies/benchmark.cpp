// Two wires and a backend of your own, in the benchmark's table:
//
//   bench/run.sh --program examples/policies/benchmark.cpp --model resnet50 --backend shm

#include <gradsync/backend/mpi.hpp>
#include <gradsync/benchmarking/benchmark.hpp>

#include "power_sgd.hpp"
#include "top_k.hpp"

int main(int argc, char** argv) {
  gradsync::Benchmark table;
  table.add("top-k", TopK(16));
  table.add("powersgd", PowerSgd(4));
  table.add_backend("mpi-native", [](int /*rank*/, int /*size*/) {
    return gradsync::backend::Mpi(MPI_COMM_WORLD, {.native_all_reduce = true});
  });
  return table.run(argc, argv);
}
