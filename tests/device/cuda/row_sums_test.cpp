#include <cmath>
#include <numeric>

#include "support/gpu.hpp"
#ifdef GRADSYNC_SIMULATED
#include "gradsync/sparse.hpp"
#endif

namespace gpu {
namespace {

using Keys = std::vector<std::uint32_t>;

/// Shuffled. Odd keys never come, key 2 is half of all, and key 4 comes exactly a chunk's times.
Keys skewed_keys(std::size_t count, std::size_t rows) {
  std::mt19937_64 random(count);
  Keys keys(count, 2);
  for (std::size_t i = 0; i < count / 2; ++i) {
    keys[i] = i < 64 ? 4 : 6 + (2 * (random() % ((rows - 5) / 2)));
  }
  std::shuffle(keys.begin(), keys.end(), random);
  return keys;
}

TEST_CASE("rows are added up by key and rounded once, and rows with no key are zeros") {
  once([] {
    CudaDevice device;
    const Queue queue;
    const auto sums = device.make_row_sums(queue);
    struct Case {
      std::size_t count;
      std::size_t rows;
      std::size_t width;
    };
    for (const DType dtype : floating) {
      for (const Case& one :
           {Case{0, 9, 3}, {1, 9, 1}, {128, 9, 8}, {333, 41, 7}, {5000, 513, 2}}) {
        INFO(name_of(dtype), ", ", one.count, " keys");
        const Keys keys = skewed_keys(one.count, one.rows);
        // Sums of these are exact in fp32, so the result has one right value.
        const Values values = random_values(one.count * one.width, DType::bf16, one.count);
        Values terms;
        for (const double value : values) terms.push_back(std::round(value * 256) / 256);
        Values expected(one.rows * one.width);
        for (std::size_t i = 0; i < terms.size(); ++i) {
          expected[(keys[i / one.width] * one.width) + (i % one.width)] += terms[i] / 4;
        }
        const Tensor from(terms, dtype == DType::f64 ? dtype : DType::f32);
        const Tensor to(expected.size(), dtype);
        sums->reserve(one.count, one.width, queue);
        sums->sum(to.view, from.view, keys, one.width, 0.25, queue);
        CHECK((values_of(to.view, queue) == rounded(expected, dtype)));
      }
    }
  });
}

TEST_CASE("sums that are queued far ahead of the device each get their own keys") {
  on_each_schedule([] {
    CudaDevice device;
    const Queue queue;
    const auto sums = device.make_row_sums(queue);
    constexpr std::uint32_t rows = 12;
    const Tensor one(Values{1}, DType::f32);
    const Tensor identity(std::size_t{rows} * rows, DType::f32);
    Values expected(identity.view.count);
    for (std::uint32_t key = 0; key < rows; ++key) {
      const std::size_t first = std::size_t{key} * rows;
      sums->reserve(std::size_t{4000} * (key + 1), 1, queue);
      sums->sum(identity.view.slice(first, rows), one.view, Keys{key}, 1, 1, queue);
      expected[first + key] = 1;
    }
    CHECK((values_of(identity.view, queue) == expected));
  });
}

#ifdef GRADSYNC_SIMULATED
using RowIds = std::vector<std::int64_t>;

TEST_CASE("a bf16 row that comes thousands of times loses nothing, in one call or in many") {
  for (const std::size_t calls : {1, 1024}) {
    once([&] {
      const Queue queue;
      SparseReducer reducer({{"table", {9, 2}, DType::bf16}}, backend::Nccl(backend::Threads()));
      const RowIds rows(4096 / calls, 7);
      const Tensor values(Values(rows.size() * 2, 0x1.02p0), DType::bf16);
      for (std::size_t i = 0; i < calls; ++i) reducer.add(0, rows, values.view, queue);
      reducer.finish(queue);
      CHECK((values_of(reducer.gradient(0).values, queue) == Values(2, 0x1.02p12)));
    });
  }
}

TEST_CASE("a steady sparse step has few launches, and no wait or allocation, whatever its rows") {
  on_each_schedule([] {
    on_ranks(2, [](const Rank& me) {
      const Queue queue;
      SparseReducer reducer({{"table", {1 << 20, 1}}}, me.backend(), {.reduction = Reduction::sum});
      const Tensor ones(Values(5000, 1), DType::f32);
      // The ranks' rows interleave, so each has a gap to zero after every row of its own.
      const auto kernels_of = [&](std::size_t different, std::size_t repeats, bool steady = true) {
        RowIds rows(different * repeats);
        for (std::size_t i = 0; i < rows.size(); ++i) {
          rows[i] = static_cast<std::int64_t>((different - (i % different)) * 2) + me.rank;
        }
        const sim::Counts before = sim::counts(me.rank);
        reducer.clear(queue);
        reducer.add(0, rows, ones.view.slice(0, rows.size()), queue);
        reducer.finish(queue);
        const sim::Counts after = sim::counts(me.rank);
        if (steady) {
          CHECK(after.syncs == before.syncs);
          CHECK(after.allocations == before.allocations);
        }
        CHECK((values_of(reducer.gradient(0).values, queue) ==
               Values(me.size * different, static_cast<double>(repeats))));
        return after.kernels - before.kernels;
      };
      (void)kernels_of(1000, 5, false);
      // The copy into the log, the sort, and the two sums.
      CHECK(kernels_of(64, 1) == 4);
      CHECK(kernels_of(1, 2000) == 4);
      CHECK(kernels_of(1000, 1) == 4);
      // Beyond one tile the sort takes two launches, and one for each 8 bits: six at most.
      CHECK(kernels_of(500, 10) == 7);
    });
  });
}

TEST_CASE("a sparse log grows with no wait, and may be destroyed with its work still queued") {
  on_each_schedule([] {
    const Queue queue;
    const Tensor ones(Values(100, 1), DType::f32);
    SparseReducer reducer({{"table", {1200, 1}}}, backend::Nccl(backend::Threads()));
    const std::size_t syncs = sim::counts(0).syncs;
    RowIds rows(100);
    for (int call = 0; call < 12; ++call) {
      std::iota(rows.begin(), rows.end(), call * 100);
      reducer.add(0, rows, ones.view, queue);
    }
    CHECK(sim::counts(0).syncs == syncs);
  });
}
#endif

}  // namespace
}  // namespace gpu
