#pragma once

#include <mpi.h>

#include <algorithm>
#include <cstddef>
#include <memory>
#include <span>
#include <string_view>

#include "gradsync/backend/mpi.hpp"
#include "gradsync/backend/shared_memory.hpp"
#include "gradsync/benchmarking/detail/group.hpp"

namespace gradsync::detail::bench {

class MpiPlatform final : public Platform {
 public:
  [[nodiscard]] std::string_view baseline_name() const override { return "MPI_Allreduce"; }
  [[nodiscard]] bool sums_16_bits() const override { return false; }

  /// MPI is faster on huge pages, which the host device gives only to a block of 8 MiB or more.
  Buffer allocate(std::size_t bytes) override {
    return device().allocate(std::max(bytes, std::size_t{8} << 20U));
  }
  void all_reduce(View view) override {
    MPI_Allreduce(MPI_IN_PLACE, view.data, static_cast<int>(view.count),
                  view.dtype == DType::f64 ? MPI_DOUBLE : MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
  }
};

/// The ranks of `MPI_COMM_WORLD`, on which an error ends the job.
class MpiGroup final : public Group {
 public:
  MpiGroup() {
    MPI_Comm_rank(MPI_COMM_WORLD, &rank_);
    MPI_Comm_size(MPI_COMM_WORLD, &size_);
    MPI_Comm host = MPI_COMM_NULL;
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, rank_, MPI_INFO_NULL, &host);
    MPI_Comm_rank(host, &local_rank_);
    MPI_Comm_size(host, &local_size_);
    MPI_Comm_free(&host);
  }

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return size_; }
  [[nodiscard]] int local_rank() const override { return local_rank_; }
  [[nodiscard]] int local_size() const override { return local_size_; }

  void line_up() override { MPI_Barrier(MPI_COMM_WORLD); }
  void take_largest(std::span<double> values) override {
    MPI_Allreduce(MPI_IN_PLACE, values.data(), static_cast<int>(values.size()), MPI_DOUBLE, MPI_MAX,
                  MPI_COMM_WORLD);
  }
  void broadcast(View view, int root) override {
    MPI_Bcast(view.data, static_cast<int>(view.bytes()), MPI_BYTE, root, MPI_COMM_WORLD);
  }

  backend::Any connect() override { return backend::SharedMemory(backend::Mpi()); }
  std::shared_ptr<Platform> platform() override { return std::make_shared<MpiPlatform>(); }

 private:
  int rank_ = 0;
  int size_ = 0;
  int local_rank_ = 0;
  int local_size_ = 0;
};

}  // namespace gradsync::detail::bench
