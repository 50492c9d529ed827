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

/// Checks what a steady step sends over the link, each way. Returns its reducer.
std::unique_ptr<AnyReducer> check_link_bytes(double per_element, bucketing::Any bucketing,
                                             wire::Any wire) {
  constexpr std::size_t elements = 500'000;
  auto reducer =
      std::make_unique<AnyReducer>(layers(4, elements), make_backend(Kind::shared), Options(),
                                   std::move(bucketing), precision::Native{std::move(wire)});
  std::array<double, 2> crossed{};
  for (const double sign : {-1, 1}) {
    meet();
    reducer->clear();
    backward(*reducer, 4);
    reducer->finish();
    meet();
    crossed[0] += sign * bytes_on_link("tx");
    crossed[1] += sign * bytes_on_link("rx");
  }
  for (const double bytes : crossed) {
    CHECK(bytes >= 4 * elements * per_element);
    CHECK(bytes < 1.15 * 4 * elements * per_element);  // packet headers, the odd retransmission
  }
  return reducer;
}

TEST_SUITE("two hosts") {
  TEST_CASE("whole: each gradient byte crosses the link once each way") {
    check_whole_step(*check_link_bytes(4, bucketing::BySize(), wire::Plain()));
  }

  TEST_CASE("whole: a narrow wire or a sharded bucket crosses once for a host, not for each rank") {
    check_link_bytes(2, bucketing::BySize(), wire::Bf16());
    check_link_bytes(2.0625, bucketing::BySize(), wire::Fp16());
    check_link_bytes(1.0625, bucketing::BySize(), wire::Int8());
    check_link_bytes(2, bucketing::Sharded<>(), wire::Plain());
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
