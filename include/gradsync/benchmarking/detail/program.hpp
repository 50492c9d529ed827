#pragma once

// Starts the ranks, and turns errors into a message and an exit status.

#include <cstdio>
#include <cstdlib>
#include <exception>
#include <string>
#include <vector>

#include "gradsync/backend/processes.hpp"
#include "gradsync/backend/threads.hpp"
#include "gradsync/benchmarking/detail/driver.hpp"
#include "gradsync/benchmarking/detail/local_group.hpp"
#include "gradsync/benchmarking/detail/mpi_group.hpp"

namespace gradsync::detail::bench {

/// What Open MPI's or MPICH's launcher says of this process, before MPI has started.
inline double launcher_number(const char* open_mpi, const char* mpich) {
  const char* text = std::getenv(std::getenv(open_mpi) != nullptr ? open_mpi : mpich);
  return text == nullptr ? 0 : decimal(text);
}

inline void run_on_own_ranks(const Choices& choices, const Flags& flags) {
  constexpr int most_ranks = 1024;
  const int ranks = flags.ranks == 0 ? 2 : flags.ranks;
  if (ranks > most_ranks)
    throw UsageError(cat("this backend starts at most ", most_ranks, " ranks."));
  const auto rank_main = [&](auto backend) {
    LocalGroup group([&] { return backend.duplicate(); });
    run_rank(choices, flags, group);
  };
  if (flags.chosen.at("backend").front() == "threads") return run_threads(ranks, rank_main);
  run_processes(ranks, rank_main);
}

/// Of an error that all ranks have, only rank 0 tells, once MPI has ended in order.
inline void run_on_mpi_ranks(const Choices& choices, const Flags& flags) {
  std::exception_ptr common;
  {
    const backend::MpiSession session;
    MpiGroup group;
    try {
      if (flags.ranks != 0 && flags.ranks != group.size()) {
        throw Refusal(cat("--ranks is ", flags.ranks, ", but MPI has ", group.size(),
                          ". Start this program with mpirun -n ", flags.ranks, "."));
      }
      run_rank(choices, flags, group);
    } catch (const Refusal&) {
      if (group.rank() == 0) common = std::current_exception();
    } catch (const WrongResult&) {
      if (group.rank() == 0) common = std::current_exception();
    }
  }
  if (common) std::rethrow_exception(common);
}

inline int run_program(const Choices& choices, int argc, char** argv) {
  const auto fail = [](const std::exception& error, int status) {
    (void)std::fprintf(stderr, "benchmark: %s\n", error.what());
    return status;
  };
  const bool speaks = !(launcher_number("OMPI_COMM_WORLD_RANK", "PMI_RANK") > 0);
  Flags flags;
  bool own_ranks = false;
  try {
    flags = parse_flags(choices, {argv + (argc > 0 ? 1 : 0), argv + argc});
    if (flags.help) {
      if (speaks)
        std::printf("Times a step of gradsync beside a baseline.\n%s", help_text(choices).c_str());
      return 0;
    }
    start_google_benchmark(flags.for_google_benchmark);
    own_ranks = starts_own_ranks(flags.chosen.at("backend").front());
    if (own_ranks && launcher_number("OMPI_COMM_WORLD_SIZE", "PMI_SIZE") > 1) {
      throw UsageError("this backend starts its own ranks. Run it without mpirun.");
    }
  } catch (const UsageError& error) {
    // A rank that failed first would make the launcher end rank 0 before it has said why.
    return speaks ? fail(error, 2) : 0;
  }
  try {
    own_ranks ? run_on_own_ranks(choices, flags) : run_on_mpi_ranks(choices, flags);
    return 0;
  } catch (const UsageError& error) {
    return fail(error, 2);
  } catch (const std::exception& error) {
    return fail(error, 1);
  }
}

}  // namespace gradsync::detail::bench
