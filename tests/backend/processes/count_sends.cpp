// A PMPI shim, linked into the tests and preloaded into the example trainer. With BYTES_SENT_FILE
// set, each rank appends its total to that file when it ends MPI.

#include "backend/processes/count_sends.hpp"

#include <mpi.h>

#include <atomic>
#include <cstdlib>
#include <fstream>

namespace {

std::atomic<std::size_t> bytes_given = 0;

void count_bytes(int count, MPI_Datatype type) {
  int size = 0;
  PMPI_Type_size(type, &size);
  bytes_given += static_cast<std::size_t>(count) * static_cast<std::size_t>(size);
}

}  // namespace

std::size_t bytes_given_to_mpi() { return bytes_given; }

int MPI_Isend(const void* data, int count, MPI_Datatype type, int peer, int tag, MPI_Comm comm,
              MPI_Request* request) {
  count_bytes(count, type);
  return PMPI_Isend(data, count, type, peer, tag, comm, request);
}

int MPI_Iallreduce(const void* from, void* to, int count, MPI_Datatype type, MPI_Op operation,
                   MPI_Comm comm, MPI_Request* request) {
  count_bytes(count, type);
  return PMPI_Iallreduce(from, to, count, type, operation, comm, request);
}

int MPI_Finalize() {
  if (const char* path = std::getenv("BYTES_SENT_FILE")) {
    std::ofstream(path, std::ios::app) << bytes_given << '\n';
  }
  return PMPI_Finalize();
}
