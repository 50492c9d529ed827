#include <fstream>

#include "backend/processes/training.hpp"
#include "support/heap.hpp"

namespace processes {
namespace {

/// This process's memory in MiB. A page that several processes map is split between them.
double proportional_mib() {
  std::ifstream summary("/proc/self/smaps_rollup");
  double kib = -1;
  for (std::string word; kib < 0 && summary >> word;) {
    if (word == "Pss:") summary >> kib;
  }
  REQUIRE(kib > 0);
  return kib / 1024;
}

TEST_SUITE("memory") {
  // MPI is written in C, so its own allocations are not counted.
  TEST_CASE("a steady step makes no heap allocation") {
    const std::vector<float> gradient(3000, 1);
    for (const Kind kind : {Kind::mpi, Kind::native, Kind::shared, Kind::two_hosts}) {
      for (const bool narrow : {false, true}) {
        INFO(name_of(kind), narrow ? ", bf16 wire" : "");
        const std::size_t unbuilt = support::heap_allocations();
        AnyReducer reducer(layers(5, 3000), make_backend(kind, MPI_COMM_WORLD, 1024), {},
                           bucket_each(3000),
                           precision::Native{narrow ? wire::Any(wire::Bf16()) : wire::Any()});
        const auto run = [&](int steps) {
          for (int step = 0; step < steps; ++step) {
            for (ParamId id = 5; id-- > 0;) reducer.add(id, gradient);
            reducer.finish();
            reducer.clear();
          }
          return support::heap_allocations();
        };
        const std::size_t warm = run(3);
        const std::size_t steady = run(5);
        CHECK(warm > unbuilt);
        CHECK(steady == warm);
      }
    }
  }

  TEST_CASE("a rank holds one copy of the gradients, and none of a caller's buffer") {
    constexpr std::size_t count = 16;
    constexpr std::size_t elements = 1 << 20;
    constexpr double gradient_mib = count * elements * sizeof(float) / double(1 << 20);
    std::vector<float> flat(count * elements);
    for (const auto& [kind, callers] :
         {std::pair{Kind::mpi, false}, {Kind::shared, false}, {Kind::shared, true}}) {
      INFO(name_of(kind), callers ? ", the caller's buffer" : "");
      std::vector<Parameter> parameters = layers(count, elements);
      for (ParamId id = 0; callers && id < count; ++id)
        parameters[id].gradient = &flat[id * elements];
      const std::vector<float> gradient(elements, 1);
      meet();
      const double before = proportional_mib();
      AnyReducer reducer(parameters, make_backend(kind));
      for (ParamId id = count; id-- > 0;) reducer.add(id, gradient);
      reducer.finish();
      meet();
      const double grown = proportional_mib() - before;
      meet();
      CHECK(reducer.gradient(0).as<float>()[0] == 1);
      CHECK(grown < (callers ? 0 : 1.05 * gradient_mib) + 32);
      CHECK(grown > (callers ? 0 : 0.9 * gradient_mib));
    }
  }
}

// It needs 9 GiB, so ctest does not run it. See docs/backends.md.
TEST_CASE("a tensor of more than 2^31 elements is summed as one view" *
          doctest::test_suite("huge")) {
  constexpr std::size_t count = (std::size_t{1} << 31U) + 1001;
  const auto value = [](std::size_t index, int rank) {
    return float((index % 61) + (2 * std::size_t(rank)));
  };
  for (const Kind kind : {Kind::mpi, Kind::shared}) {
    AnyReducer reducer({{"huge", {std::int64_t{count}}, DType::bf16}}, make_backend(kind), {},
                       bucketing::Groups{{{0}}});
    const std::span<BFloat16> gradient = reducer.place(0).as<BFloat16>();
    const int rank = reducer.rank();
    for (std::size_t i = 0; i < count; ++i) gradient[i] = BFloat16(value(i, rank));
    reducer.finish();
    const auto mean = float(reducer.size() - 1);
    std::size_t wrong = 0;
    for (std::size_t i = 0; i < count; ++i)
      wrong += float(gradient[i]) != value(i, 0) + mean ? 1 : 0;
    CHECK(wrong == 0);
  }
}

}  // namespace
}  // namespace processes
