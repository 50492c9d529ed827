// The program of `bench/run.sh --model` and `--sweep`, where there is a GPU.

#include "gradsync/benchmarking/nccl.cuh"

int main(int argc, char** argv) {
  gradsync::Benchmark table;
  gradsync::add_nccl(table);
  return table.run(argc, argv);
}
