// The program of `bench/run.sh --model` and `--sweep`, for host memory.

#include "gradsync/benchmarking/benchmark.hpp"
#ifdef GRADSYNC_BENCH_GLOO
#include "gradsync/backend/gloo.hpp"
#endif

int main(int argc, char** argv) {
  using namespace gradsync;
  Benchmark table;
#ifdef GRADSYNC_BENCH_GLOO
  auto& backends = detail::bench::Internals::choices(table).backends;
  backends.offer("gloo", {.connect = [](int, int) { return backend::Gloo::from_environment(); }});
  backends.offer("shm-gloo", {.connect = [](int, int) { return backend::from_environment(); }});
#endif
  return table.run(argc, argv);
}
