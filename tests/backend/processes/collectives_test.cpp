#include <algorithm>
#include <cstring>
#include <numeric>
#include <random>

#include "backend/processes/world.hpp"

namespace processes {
namespace {

/// Small integers, so that every sum is exact in every dtype and in any order.
double pattern(int rank, std::size_t index) {
  return static_cast<double>(((index * 7) + (index / 13) + (std::size_t(rank) * 5)) % 17) - 8;
}

void fill_pattern(View view, int rank, std::size_t first = 0) {
  std::vector<double> values(view.count);
  for (std::size_t i = 0; i < view.count; ++i) values[i] = pattern(rank, first + i);
  host_device().transfer({view, values}, {});
}

template <class Expected>
bool holds(ConstView view, Expected expected) {
  std::vector<double> values(view.count);
  host_device().transfer({values, view}, {});
  for (std::size_t i = 0; i < values.size(); ++i) {
    if (values[i] != expected(i)) return false;
  }
  return true;
}

enum class Whose : std::uint8_t { backend, caller, mixed };

/// An open backend, and memory that is its own, the caller's, or the caller's on odd ranks only.
struct Fixture {
  static constexpr std::size_t bytes = 1 << 17;

  Fixture(Kind kind, MPI_Comm comm) : end(make_backend(kind, comm, 192)) {
    end.open(watch);
    allocated = end.allocate(bytes, watch);
  }

  View memory(Whose whose, DType dtype) {
    const bool callers = whose == Whose::caller || (whose == Whose::mixed && end.rank() % 2 == 1);
    return View(callers ? own.data() : allocated.get(), bytes, DType::u8).reinterpret(dtype);
  }

  [[nodiscard]] double half_sum(std::size_t index) const {
    double sum = 0;
    for (int r = 0; r < end.size(); ++r) sum += pattern(r, index);
    return sum / 2;
  }

  Watch watch{{.deadline = Seconds(120)}};
  backend::Any end;
  Buffer allocated;
  std::vector<std::uint8_t> own = std::vector<std::uint8_t>(bytes);
};

void check_all_reduce(Fixture& f, View memory, std::mt19937& random) {
  std::vector<View> views;
  std::vector<std::size_t> starts;
  std::size_t next = 1;
  for (const std::size_t count : {0U, 1U, 3U, 1500U, 0U, 70U, 2U, 64U, 333U}) {
    starts.push_back(next);
    views.push_back(memory.slice(next, count));
    next += count + (random() % 3);
  }
  fill_pattern(memory.slice(0, next + 1), f.end.rank());
  f.end.all_reduce(views, 0.5, f.watch);
  CHECK(holds(memory.slice(0, next + 1), [&](std::size_t i) {
    for (std::size_t v = 0; v < views.size(); ++v) {
      if (i >= starts[v] && i < starts[v] + views[v].count) return f.half_sum(i);
    }
    return pattern(f.end.rank(), i);
  }));
}

void check_slices(Fixture& f, View memory, std::mt19937& random) {
  const int rank = f.end.rank();
  std::vector<std::size_t> bounds{0};
  for (int r = 0; r < f.end.size(); ++r) {
    bounds.push_back(bounds.back() + (random() % 4 == 0 ? 0 : random() % 700));
  }
  const View view = memory.slice(3, bounds.back());
  const View mine = slice_of(view, bounds, rank);
  const std::size_t first = bounds[std::size_t(rank)];

  fill_pattern(view, rank);
  const View rows = memory.slice(8000, mine.count * std::size_t(f.end.size()));
  f.end.all_to_all(view, bounds, rows, f.watch);
  CHECK(holds(rows, [&](std::size_t i) {
    return pattern(static_cast<int>(i / mine.count), first + (i % mine.count));
  }));

  f.end.reduce_scatter(view, bounds, 0.5, f.watch);
  CHECK(holds(mine, [&](std::size_t i) { return f.half_sum(first + i); }));

  f.end.all_gather(view, bounds, f.watch);
  CHECK(holds(view, [&](std::size_t i) { return f.half_sum(i); }));
}

void check_broadcast(Fixture& f, View memory, std::mt19937& random) {
  const int root = static_cast<int>(random() % 8) % f.end.size();
  const View view = memory.slice(5, random() % 900);
  fill_pattern(view, f.end.rank());
  f.end.broadcast(view, root, f.watch);
  CHECK(holds(view, [&](std::size_t i) { return pattern(root, i); }));
}

void check_bits(Fixture& f, std::size_t count) {
  const auto word = [](int rank, std::size_t i) {
    return std::uint64_t{1} << ((i + (std::size_t(rank) * 7)) % 61);
  };
  std::vector<std::uint64_t> words(count);
  std::vector<std::uint64_t> expected(count);
  for (std::size_t i = 0; i < count; ++i) {
    words[i] = word(f.end.rank(), i);
    for (int r = 0; r < f.end.size(); ++r) expected[i] |= word(r, i);
  }
  f.end.combine_bits(words, f.watch);
  CHECK(words == expected);
}

TEST_SUITE("eight ranks") {
  TEST_CASE("collectives are exact over many small chunks, on memory of any owner") {
    for (const int size : {1, 2, 3, 5, 8}) {
      on_ranks(size, [&](MPI_Comm comm) {
        std::mt19937 random(static_cast<unsigned>(size));
        for (const Kind kind :
             {Kind::mpi, Kind::native, Kind::shared, Kind::two_hosts, Kind::three_hosts}) {
          INFO(name_of(kind), ", rank ", rank_in(comm), " of ", size);
          Fixture f(kind, comm);
          for (const auto& [whose, dtype] : {std::pair{Whose::backend, DType::f32},
                                             {Whose::backend, DType::bf16},
                                             {Whose::caller, DType::f64},
                                             {Whose::mixed, DType::f16}}) {
            check_all_reduce(f, f.memory(whose, dtype), random);
            check_slices(f, f.memory(whose, dtype), random);
            check_broadcast(f, f.memory(whose, dtype), random);
          }
          f.end.all_reduce({}, 1, f.watch);
          for (const std::size_t count : {0U, 1U, 100U}) check_bits(f, count);
          if (kind == Kind::shared) check_bits(f, 20'000);
        }
      });
    }
  }

  TEST_CASE("ranks whose views lie at different places of shared memory still get the sum") {
    on_ranks(4, [](MPI_Comm comm) {
      for (const Kind kind : {Kind::shared, Kind::two_hosts}) {
        Fixture f(kind, comm);
        const View view =
            f.memory(Whose::backend, DType::f32).slice(std::size_t(f.end.rank()), 500);
        fill_pattern(view, f.end.rank());
        f.end.all_reduce({&view, 1}, 0.5, f.watch);
        CHECK(holds(view, [&](std::size_t i) { return f.half_sum(i); }));
      }
    });
  }

  TEST_CASE("an empty view, which lies in no shared memory, may be in a collective") {
    on_ranks(4, [](MPI_Comm comm) {
      for (const Kind kind : {Kind::shared, Kind::two_hosts}) {
        Fixture f(kind, comm);
        const View view = f.memory(Whose::backend, DType::f32).slice(0, 500);
        const View empty(nullptr, 0, DType::f32);
        fill_pattern(view, f.end.rank());
        f.end.all_reduce(std::array{empty, view}, 0.5, f.watch);
        CHECK(holds(view, [&](std::size_t i) { return f.half_sum(i); }));
        f.end.all_gather(empty, std::vector<std::size_t>(5, 0), f.watch);
      }
    });
  }

  TEST_CASE("disjoint sets of ranks sum among themselves at the same time") {
    backend::Mpi mpi(MPI_COMM_WORLD, {.chunk_bytes = 64});
    Watch watch;
    mpi.open(watch);
    std::vector<int> ranks;
    for (int r = mpi.rank() % 3; r < mpi.size(); r += 3) ranks.push_back(r);
    std::vector<float> values(1000);
    const View view = values;
    fill_pattern(view, mpi.rank());
    mpi.all_reduce_among(ranks, {&view, 1}, 2, watch);
    CHECK(holds(view, [&](std::size_t i) {
      double sum = 0;
      for (const int r : ranks) sum += 2 * pattern(r, i);
      return sum;
    }));
  }
}

}  // namespace
}  // namespace processes
