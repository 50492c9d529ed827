// Two hosts of two ranks each, which tests/support/two_hosts.sh makes.

#include <cstdlib>
#include <fstream>

#include "backend/processes/faults.hpp"

namespace processes {
namespace {

double bytes_on_link(const std::string& direction) {
  double bytes = -1;
  std::ifstream("/sys/class/net/data/statistics/" + direction + "_bytes") >> bytes;
  REQUIRE(bytes >= 0);
  return bytes;
}

TEST_SUITE("two hosts") {
  TEST_CASE("whole: each gradient byte crosses the link once each way") {
    constexpr std::size_t elements = 500'000;
    AnyReducer reducer(layers(4, elements), make_backend(Kind::shared));
    check_whole_step(reducer);
    meet();
    const double sent = bytes_on_link("tx");
    const double received = bytes_on_link("rx");
    meet();
    check_whole_step(reducer);
    meet();
    constexpr double gradient_bytes = 4.0 * elements * sizeof(float);
    for (const double crossed : {bytes_on_link("tx") - sent, bytes_on_link("rx") - received}) {
      CHECK(crossed >= gradient_bytes);
      CHECK(crossed < 1.15 * gradient_bytes);  // packet headers, and the odd retransmission
    }
  }

  TEST_CASE("cut: when the link goes down in mid-step, each host names the other's ranks") {
    REQUIRE(detail::host_name().starts_with("gradsync-"));
    Doomed doomed({Kind::mpi, Kind::shared});
    doomed.begin_step();
    // NOLINTNEXTLINE(bugprone-command-processor): the command is a constant.
    if (rank_in() == 0) REQUIRE(std::system("ip link set data down") == 0);
    doomed.check_timeouts(rank_in() < 2 ? std::vector{2, 3} : std::vector{0, 1});
  }
}

}  // namespace
}  // namespace processes
