#pragma once

#include <cstddef>

/// The bytes that this process has given MPI to send, as count_sends.cpp has seen them.
std::size_t bytes_given_to_mpi();
