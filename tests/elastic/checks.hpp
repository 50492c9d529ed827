#pragma once

#include <doctest/doctest.h>

#include <atomic>
#include <gradsync/elastic/threads.hpp>

#include "elastic/trainer.hpp"

namespace elastic_test {

/// Checks that the life has ended with this error.
template <class ErrorType>
void check_ending(const History& life, const char* words) {
  const std::string text = life.ending<ErrorType>();
  CHECK_MESSAGE(text.find(words) != std::string::npos,
                cat("rank ", life.rank, " lacks '", words, "' in ", text, ": ", life.ending()));
}

/// Checks that the life has reached the job's end, and has lost this many steps.
inline void check_survived(const History& life, std::ptrdiff_t dropped) {
  INFO("rank ", life.rank);
  CHECK(life.ending() == "");
  CHECK(life.dropped() == dropped);
}

/// Checks the result of `death_and_return`.
inline void check_return(const std::vector<History>& lives, int victim, Expectation expected = {}) {
  CHECK(fault_in(lives, expected) == "");
  for (int rank = 0; rank < 3; ++rank) {
    if (rank != victim) check_survived(lives[static_cast<std::size_t>(rank)], 1);
  }
  check_survived(lives.back(), 0);
  CHECK(lives.back().steps.size() == 2);
}

/// Jobs spend most of their time waiting, so several run at once.
inline void side_by_side(const std::vector<std::function<void()>>& jobs) {
  std::atomic<std::size_t> next = 0;
  detail::JoiningThreads threads;
  for (int i = 0; i < 8; ++i) {
    threads.all.emplace_back([&] {
      for (std::size_t job = next++; job < jobs.size(); job = next++) CHECK_NOTHROW(jobs[job]());
    });
  }
}

}  // namespace elastic_test
