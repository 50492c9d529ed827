#pragma once

#include <doctest/doctest.h>
#include <mpi.h>

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <fstream>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "gradsync/backend/any.hpp"
#include "gradsync/backend/mpi.hpp"
#include "gradsync/backend/shared_memory.hpp"

namespace processes {

using namespace gradsync;
using SharedMpi = backend::SharedMemory<backend::Mpi>;

inline int rank_in(MPI_Comm comm = MPI_COMM_WORLD) {
  int rank = 0;
  MPI_Comm_rank(comm, &rank);
  return rank;
}

inline int size_in(MPI_Comm comm = MPI_COMM_WORLD) {
  int size = 0;
  MPI_Comm_size(comm, &size);
  return size;
}

/// A barrier that sleeps, so that idle ranks leave the cores to the others.
inline void meet(MPI_Comm comm = MPI_COMM_WORLD) {
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Ibarrier(comm, &request);
  for (int done = 0; MPI_Test(&request, &done, MPI_STATUS_IGNORE), done == 0;) {
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
}

/// The ranks of the world for which `member` is true. The others get MPI_COMM_NULL.
inline MPI_Comm group_of(bool member) {
  MPI_Comm comm = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, member ? 0 : MPI_UNDEFINED, 0, &comm);
  return comm;
}

/// Calls `body(comm)` on the last `size` ranks, so that its ranks are not those of the world.
template <class Body>
void on_ranks(int size, Body body) {
  REQUIRE(size <= size_in());
  MPI_Comm comm = group_of(rank_in() >= size_in() - size);
  if (comm != MPI_COMM_NULL) {
    body(comm);
    MPI_Comm_free(&comm);
  }
  meet();
}

enum class Kind : std::uint8_t { mpi, native, shared, two_hosts, three_hosts };

inline std::string name_of(Kind kind) {
  return std::vector<std::string>{"MPI", "MPI's all-reduce", "shared memory", "two hosts",
                                  "three hosts"}[static_cast<std::size_t>(kind)];
}

/// Pretended hosts take ranks in turn, so they are not contiguous and may be of unequal size.
inline backend::Any make_backend(Kind kind, MPI_Comm comm = MPI_COMM_WORLD,
                                 std::size_t chunk = backend::MpiOptions{}.chunk_bytes) {
  backend::Mpi mpi(comm, {.chunk_bytes = chunk, .native_all_reduce = kind == Kind::native});
  if (kind == Kind::mpi || kind == Kind::native) return mpi;
  if (kind == Kind::shared) return SharedMpi(std::move(mpi));
  const int host = rank_in(comm) % (kind == Kind::two_hosts ? 2 : 3);
  return SharedMpi(std::move(mpi), {.host = "host " + std::to_string(host)});
}

/// The lines of this process's memory map that are gradsync's shared memory.
inline std::vector<std::string> shared_mappings() {
  std::vector<std::string> lines;
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    if (line.find("/memfd:gradsync-") != std::string::npos) lines.push_back(line);
  }
  return lines;
}

/// The error of this type that `call` throws.
template <class ErrorType, class Call>
ErrorType thrown_by(Call call) {
  try {
    call();
  } catch (const ErrorType& error) {
    return error;
  }
  FAIL("nothing was thrown");
  return ErrorType("");
}

inline bool mentions(const std::string& text, const std::string& part) {
  if (text.find(part) != std::string::npos) return true;
  MESSAGE("no \"" << part << "\" in: " << text);
  return false;
}

}  // namespace processes
