// A step on shared memory against the all-reduce of the MPI that this is linked to. For each size
// it prints that and MPI's best slice in KiB, and the median microseconds of MPI at that slice, of
// a step in place and of a step in the caller's own buffer. bench/race.sh runs it.

#include <mpi.h>

#include <algorithm>
#include <cstdio>
#include <functional>
#include <span>
#include <vector>

#include "gradsync/backend/mpi.hpp"
#include "gradsync/backend/shared_memory.hpp"
#include "gradsync/reducer.hpp"

namespace race {

using namespace gradsync;

struct Runner {
  std::function<std::span<float>()> gradient;
  std::function<void()> reduce;
  bool averages = true;
  std::vector<double> microseconds{};

  /// Writing the gradient is backward's work, and is not timed. The slowest rank counts.
  void take_turn(int rank, int ranks) {
    const std::span<float> values = gradient();
    std::ranges::fill(values, static_cast<float>(rank + 1));
    MPI_Barrier(MPI_COMM_WORLD);
    double seconds = -MPI_Wtime();
    reduce();
    seconds += MPI_Wtime();
    const float expected = static_cast<float>((ranks + 1) * (averages ? 1 : ranks)) / 2;
    if (std::ranges::count(values, expected) != std::ssize(values)) {
      (void)std::fprintf(stderr, "rank %d has a result other than %g\n", rank, expected);
      MPI_Abort(MPI_COMM_WORLD, 1);
    }
    MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    microseconds.push_back(1e6 * seconds);
  }

  double median() {
    std::ranges::sort(microseconds);
    return microseconds[microseconds.size() / 2];
  }
};

Runner step_of(ReducerBase& reducer) {
  return {[&] {
            reducer.assume_cleared();
            return reducer.place(0).as<float>();
          },
          [&] {
            reducer.declare_final(0);
            reducer.finish();
          }};
}

Runner all_reduce_of(std::span<float> values, std::size_t slice) {
  return {[=] { return values; },
          [=] {
            for (std::size_t first = 0; first < values.size(); first += slice) {
              const auto count = static_cast<int>(std::min(slice, values.size() - first));
              MPI_Allreduce(MPI_IN_PLACE, &values[first], count, MPI_FLOAT, MPI_SUM,
                            MPI_COMM_WORLD);
            }
          },
          false};
}

void run(std::size_t kibibytes, int rounds) {
  const std::size_t count = kibibytes * 256;
  const Shape shape{static_cast<std::int64_t>(count)};
  std::vector<float> own(count);
  Reducer in_place({{"gradient", shape}}, backend::SharedMemory(backend::Mpi()));
  Reducer in_own({{.name = "gradient", .shape = shape, .gradient = own.data()}},
                 backend::SharedMemory(backend::Mpi()));
  // MPI is faster on huge pages, which the host device gives to a block that is large enough.
  const Buffer block = host_device().allocate(std::max<std::size_t>(4 * count, 8U << 20U));

  std::vector<Runner> runners;
  std::vector<std::size_t> slices;
  for (const std::size_t slice : {64U, 256U, 1024U, 4096U, 25U * 1024}) {
    slices.push_back(std::min(slice, kibibytes));
    runners.push_back(all_reduce_of(View(block.get(), count, DType::f32).as<float>(), 256 * slice));
    if (slice >= kibibytes) break;
  }
  runners.push_back(step_of(in_place));
  runners.push_back(step_of(in_own));
  for (int round = 0; round < rounds; ++round) {
    for (Runner& runner : runners) runner.take_turn(in_place.rank(), in_place.size());
  }

  std::size_t best = 0;
  for (std::size_t i = 1; i < slices.size(); ++i) {
    if (runners[i].median() < runners[best].median()) best = i;
  }
  if (in_place.rank() != 0) return;
  std::printf("%zu %zu %.2f %.2f %.2f\n", kibibytes, slices[best], runners[best].median(),
              runners[slices.size()].median(), runners.back().median());
}

}  // namespace race

int main() {
  const gradsync::backend::MpiSession session;
  race::run(16, 2001);
  race::run(1024, 301);
  race::run(std::size_t{100} * 1024, 21);
  return 0;
}
