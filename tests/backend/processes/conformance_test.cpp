#include "backend/processes/world.hpp"
#include "support/buffer_property.hpp"
#include "support/sparse_property.hpp"
#include "testing/verdicts.hpp"

namespace processes {
namespace {

TEST_SUITE("conformance") {
  TEST_CASE("MPI and shared memory pass the backend suite") {
    for (const Kind kind : {Kind::mpi, Kind::native, Kind::shared, Kind::two_hosts}) {
      INFO(name_of(kind));
      conformance::check_passes(testing::check_backend([&] { return make_backend(kind); }));
    }
  }

  TEST_CASE("sparse rows and buffer rules are right between processes") {
    for (const Kind kind : {Kind::mpi, Kind::shared, Kind::two_hosts}) {
      INFO(name_of(kind));
      const support::Connect connect = [&] { return make_backend(kind); };
      const auto seed = static_cast<std::uint64_t>(kind);
      support::SparseRun(connect, seed, {Stream()}).run(10);
      support::BufferRun(connect, seed, {Stream()}).run(4);
    }
  }
}

}  // namespace
}  // namespace processes
