#include <array>
#include <random>

#include "backend/processes/training.hpp"

namespace processes {
namespace {

bool is_same_on_all(std::uint64_t value, MPI_Comm comm) {
  std::array<std::uint64_t, 2> bits{value, ~value};
  meet(comm);
  MPI_Allreduce(MPI_IN_PLACE, bits.data(), 2, MPI_UINT64_T, MPI_BOR, comm);
  return (bits[0] & bits[1]) == 0;
}

/// Returns the steps that had a repair.
std::size_t check_property(Kind kind, MPI_Comm comm, const support::PropertyCase& test) {
  INFO(name_of(kind));
  const std::size_t chunk = test.seed % 2 == 0 ? 128 : backend::MpiOptions{}.chunk_bytes;
  const auto result = support::run_property(make_backend(kind, comm, chunk), test);
  CHECK(result.failure == "");
  CHECK(result.reduced > 0);
  CHECK(is_same_on_all(result.digest, comm));
  return result.repairs;
}

/// The bits of one step's result, for values that round differently in any other order.
std::uint64_t digest_of_step(backend::Any end, std::size_t cap_bytes) {
  std::vector<Parameter> parameters;
  for (const DType dtype : {DType::f32, DType::bf16, DType::f64, DType::f16}) {
    for (const std::int64_t count : {1, 777, 3001}) {
      parameters.push_back({"p" + std::to_string(parameters.size()), {count}, dtype});
    }
  }
  AnyReducer reducer(parameters, std::move(end), {}, bucketing::BySize{cap_bytes, 64});
  std::mt19937 random(static_cast<unsigned>(reducer.rank()));
  std::uniform_real_distribution<double> uniform(-1, 1);
  for (ParamId id = 0; id < parameters.size(); ++id) {
    std::vector<double> values(parameters[id].count());
    for (double& value : values) value = uniform(random);
    Slot slot = reducer.slot(id);
    host_device().transfer({slot.view(), values}, {});
    slot.commit();
  }
  reducer.finish();
  detail::Hash digest;
  for (ParamId id = 0; id < parameters.size(); ++id) {
    const View gradient = reducer.gradient(id);
    digest.add({static_cast<const char*>(gradient.data), gradient.bytes()});
  }
  return digest.value();
}

TEST_SUITE("property") {
  TEST_CASE("random schedules match a float64 reference at 1 to 8 ranks") {
    for (int size = 1; size <= 8; ++size) {
      on_ranks(size, [&](MPI_Comm comm) {
        for (const Kind kind :
             {Kind::mpi, Kind::shared, size % 3 == 0 ? Kind::native : Kind::two_hosts}) {
          const std::uint64_t seed = 500 + (10 * std::uint64_t(size)) + std::uint64_t(kind);
          CHECK(check_property(kind, comm, {.seed = seed + std::uint64_t(size), .steps = 16}) > 0);
        }
      });
    }
  }

  TEST_CASE("random schedules match it under each wire, sharded or not") {
    const std::vector<support::PropertyCase> cases = support::every_combination();
    on_ranks(3, [&](MPI_Comm comm) {
      std::size_t repairs = 0;
      // The stride meets each wire both sharded and not, and the other policies in turn.
      for (std::size_t n = 0; n < 96; n += 7) {
        support::PropertyCase test = cases[n];
        test.steps = 10;
        for (const Kind kind : {Kind::mpi, n % 3 == 0 ? Kind::two_hosts : Kind::shared}) {
          repairs += check_property(kind, comm, test);
        }
      }
      CHECK(repairs > 0);
    });
  }

  TEST_CASE("Threads, shared memory and MPI give the same bits at any bucket and chunk size") {
    for (const int size : {3, 7}) {
      on_ranks(size, [&](MPI_Comm comm) {
        std::uint64_t expected = 0;
        if (rank_in(comm) == 0) {
          run_threads(size, [&](backend::Threads end) {
            const bool first = end.rank() == 0;
            const std::uint64_t digest = digest_of_step(std::move(end), 4096);
            if (first) expected = digest;
          });
        }
        meet(comm);
        MPI_Bcast(&expected, 1, MPI_UINT64_T, 0, comm);
        for (const std::size_t cap : {std::size_t{1000}, std::size_t{1} << 20U}) {
          CHECK(digest_of_step(make_backend(Kind::shared, comm), cap) == expected);
          CHECK(digest_of_step(make_backend(Kind::mpi, comm), cap) == expected);
          CHECK(digest_of_step(make_backend(Kind::mpi, comm, 64), cap) == expected);
        }
      });
    }
  }
}

}  // namespace
}  // namespace processes
