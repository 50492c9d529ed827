#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <memory>

#include "backend/processes/training.hpp"

namespace processes {
namespace {

/// Whether `body` returns true in a forked child.
template <class Body>
bool holds_in_child(Body body) {
  const pid_t child = fork();
  if (child == 0) {
    alarm(20);
    _exit(body() ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  return status == 0;
}

TEST_SUITE("fork") {
  TEST_CASE("a child reads its parent's gradients, and what it writes stays its own") {
    for (const std::size_t elements : {100U, 100'000U}) {  // copied, and mapped again
      AnyReducer reducer(layers(2, elements), make_backend(Kind::shared));
      check_whole_step(reducer);
      const auto values = reducer.gradient(0).as<float>();
      CHECK(holds_in_child([&] {
        const bool read = has_mean_of_ranks(reducer);
        std::ranges::fill(values, 7);
        const bool inherited = holds_in_child([&] { return std::exchange(values[0], 8) == 7; });
        return read && inherited && values[0] == 7;
      }));
      CHECK(has_mean_of_ranks(reducer));
      check_whole_step(reducer);
    }
  }

  TEST_CASE("a child can destroy its copy of a reducer, and is refused a step") {
    for (const Kind kind : {Kind::mpi, Kind::shared}) {
      auto reducer = std::make_unique<AnyReducer>(layers(2, 100), make_backend(kind));
      check_whole_step(*reducer);
      reducer->clear();
      for (const int passes : {0, 1, 2}) {
        INFO(name_of(kind), ", ", passes);
        CHECK(holds_in_child([&] {
          bool refused = false;
          try {
            if (passes > 0) backward(*reducer, 2);
            if (passes > 1) reducer->finish();
          } catch (const UsageError&) {
            refused = true;
          }
          reducer.reset();
          return refused == (passes == 2);
        }));
      }
      meet();
      check_whole_step(*reducer);
    }
  }
}

}  // namespace
}  // namespace processes
