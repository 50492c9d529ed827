#pragma once

#include <concepts>
#include <functional>
#include <string>
#include <utility>

#include "gradsync/benchmarking/detail/program.hpp"

namespace gradsync {
namespace detail::bench {
struct Internals;
}  // namespace detail::bench

/// The program behind `bench/run.sh --model`, with rows for policies and backends of your own.
/// Link `gradsync::mpi` and Google Benchmark. Every rank must add the same names in one order.
///
/// A name has letters, digits, `-`, `_` and `.`, and becomes a value of its kind's flag. Where that
/// flag is not given, the table has the built-in default and all that was added. A bad or repeated
/// name throws `UsageError`.
class Benchmark {
 public:
  /// Adds a wire, or a bucketing, precision or unused-parameter policy. Each reducer gets a copy.
  /// For one that cannot be copied, pass a function that makes it. A precision policy keeps its own
  /// wire, and a bucketing its own sizes.
  template <class Policy>
  void add(const std::string& name, Policy policy) {
    if constexpr (std::invocable<const Policy&>) {
      choices_.add(name, std::move(policy));
    } else {
      static_assert(std::copy_constructible<Policy>,
                    "gradsync: pass Benchmark::add a function that makes this policy");
      choices_.add(name, [policy = std::move(policy)] { return policy; });
    }
  }

  /// Adds a backend for host memory. Each MPI rank calls `connect` once for each of its rows.
  void add_backend(const std::string& name,
                   std::function<backend::Any(int rank, int size)> connect) {
    if (!connect) throw UsageError("add_backend needs a function that makes the backend.");
    choices_.backends.add(name, {.connect = std::move(connect)});
  }

  /// Reads the flags, which `--help` lists, starts the ranks or joins those of `mpirun`, and prints
  /// the table. Returns the status for `main`: 0, or with a message on standard error, 1 for a
  /// failure or a wrong result and 2 for bad input. Call it once.
  [[nodiscard]] int run(int argc, char** argv) const {
    return detail::bench::run_program(choices_, argc, argv);
  }

 private:
  friend struct detail::bench::Internals;
  detail::bench::Choices choices_;
};

namespace detail::bench {

/// How gradsync's optional backends become built-in choices.
struct Internals {
  static Choices& choices(Benchmark& benchmark) noexcept { return benchmark.choices_; }
};

}  // namespace detail::bench
}  // namespace gradsync
