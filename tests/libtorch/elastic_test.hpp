#pragma once

// A job over c10d that loses a rank and takes it in again. torch_test.cpp includes it.

#include <torch/csrc/distributed/c10d/HashStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include "../elastic/trainer.hpp"
#include "gradsync/elastic/c10d.hpp"

#define DOCTEST_CONFIG_NO_SHORT_MACRO_NAMES  // c10 has a CHECK of its own
#include <doctest/doctest.h>

namespace elastic_test {

DOCTEST_TEST_CASE("over c10d rank 0 dies and comes back, with and without shared memory") {
  using Gloo = c10d::ProcessGroupGloo;
  const auto connect = [](const backend::C10d::Store& keys, int rank, int ranks, auto timeout) {
    auto options = Gloo::Options::create(timeout);
    options->devices = {Gloo::createDeviceForInterface("lo")};
    return c10::make_intrusive<Gloo>(keys, rank, ranks, options);
  };
  for (const bool shares : {false, true}) {
    const auto store = c10::make_intrusive<c10d::HashStore>();
    const auto shared = shares ? std::optional(backend::SharedMemoryOptions{}) : std::nullopt;
    const std::vector<History> lives =
        death_and_return(elastic_c10d(store, 0, 3, connect, "127.0.0.1", shared), 0);
    DOCTEST_CHECK(fault_in(lives) == "");
    for (std::size_t life = 1; life < 4; ++life) {
      DOCTEST_CHECK(lives[life].ending() == "");
      DOCTEST_CHECK(lives[life].dropped() == (life < 3 ? 1 : 0));
    }
    DOCTEST_CHECK_THROWS_WITH_AS(elastic_c10d(store, 0, 3, connect, ""),
                                 doctest::Contains("address"), UsageError);
  }
}

}  // namespace elastic_test
