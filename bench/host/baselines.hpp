#pragma once

// What gradsync is measured against. None of it uses gradsync's loops.

#include <mpi.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <span>

#ifdef __x86_64__
#define BENCH_VECTORISED __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define BENCH_VECTORISED
#endif

namespace bench {

/// In place, on slices of the size of a bucket.
inline void mpi_all_reduce(std::span<float> values) {
  constexpr std::size_t slice = (std::size_t{25} << 20U) / sizeof(float);
  for (std::size_t first = 0; first < values.size(); first += slice) {
    const auto count = static_cast<int>(std::min(slice, values.size() - first));
    MPI_Allreduce(MPI_IN_PLACE, &values[first], count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
  }
}

BENCH_VECTORISED static void sum_into_both(float* __restrict a, float* __restrict b,
                                           std::size_t count) {
  for (std::size_t i = 0; i < count; ++i) a[i] = b[i] = a[i] + b[i];
}

BENCH_VECTORISED static void add_bf16(float* __restrict sums, const std::uint16_t* __restrict terms,
                                      std::size_t count) {
  for (std::size_t i = 0; i < count; ++i) {
    sums[i] += std::bit_cast<float>(std::uint32_t{terms[i]} << 16U);
  }
}

BENCH_VECTORISED static void sum_eight_rows(float* __restrict sums, const float* __restrict rows,
                                            std::size_t count) {
  for (std::size_t i = 0; i < count; ++i) {
    float sum = rows[i];
    for (std::size_t row = 1; row < 8; ++row) sum += rows[(row * count) + i];
    sums[i] = sum;
  }
}

/// The least that two ranks can do: each sums its half of two shared buffers into both.
class BareSum {
 public:
  BareSum(std::size_t count, int rank) : count_(count), rank_(rank) {
    const auto bytes = static_cast<MPI_Aint>((count * sizeof(float)) + page);
    void* own = nullptr;
    MPI_Win_allocate_shared(bytes, 1, MPI_INFO_NULL, MPI_COMM_WORLD, static_cast<void*>(&own),
                            &window_);
    for (int r = 0; r < 2; ++r) {
      MPI_Aint size = 0;
      int unit = 0;
      std::byte* base = nullptr;
      MPI_Win_shared_query(window_, r, &size, &unit, static_cast<void*>(&base));
      const std::size_t to_page = (page - (reinterpret_cast<std::uintptr_t>(base) % page)) % page;
      buffers_.at(static_cast<std::size_t>(r)) = reinterpret_cast<float*>(base + to_page);
    }
  }
  BareSum(const BareSum&) = delete;
  BareSum& operator=(const BareSum&) = delete;
  ~BareSum() { MPI_Win_free(&window_); }

  [[nodiscard]] std::span<float> own() const {
    return {buffers_.at(static_cast<std::size_t>(rank_)), count_};
  }

  void run() const {
    const std::size_t half = count_ / 32 * 16;
    const std::size_t first = rank_ == 0 ? 0 : half;
    sum_into_both(buffers_[0] + first, buffers_[1] + first, rank_ == 0 ? half : count_ - half);
    MPI_Barrier(MPI_COMM_WORLD);
  }

 private:
  static constexpr std::size_t page = 4096;

  std::size_t count_;
  int rank_;
  MPI_Win window_ = MPI_WIN_NULL;
  std::array<float*, 2> buffers_{};
};

}  // namespace bench
