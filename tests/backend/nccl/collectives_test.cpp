#include "support/gpu.hpp"

namespace gpu {
namespace {

// Small whole numbers, whose sums are exact in every dtype.
Values numbers_of(int rank, std::size_t count) {
  Values values(count);
  for (std::size_t i = 0; i < count; ++i)
    values[i] = static_cast<double>(((i * 7) + (rank * 3UL)) % 11);
  return values;
}

Values sum_of_numbers(int size, std::size_t count, double scale) {
  Values sum(count);
  for (int rank = 0; rank < size; ++rank) {
    const Values values = numbers_of(rank, count);
    for (std::size_t i = 0; i < count; ++i) sum[i] += scale * values[i];
  }
  return sum;
}

Values part_of(const Values& values, Bounds bounds, int rank) {
  return {values.data() + bounds[rank], values.data() + bounds[rank + 1]};
}

void check_slices(backend::Nccl& nccl, Watch& watch, Bounds bounds, DType dtype) {
  const int rank = nccl.rank();
  const std::size_t count = bounds.back();
  const Values sum = sum_of_numbers(nccl.size(), count, 0.5);
  const Tensor data(numbers_of(rank, count), dtype);
  const View own = slice_of(data.view, bounds, rank);
  const Tensor rows(own.count * static_cast<std::size_t>(nccl.size()), dtype);

  nccl.all_to_all(data.view, bounds, rows.view, watch);
  Values expected;
  for (int peer = 0; peer < nccl.size(); ++peer) {
    for (const double value : part_of(numbers_of(peer, count), bounds, rank))
      expected.push_back(value);
  }
  CHECK((values_of(rows.view, nccl.stream()) == expected));

  nccl.reduce_scatter(data.view, bounds, 0.5, watch);
  CHECK((values_of(own, nccl.stream()) == part_of(sum, bounds, rank)));
  nccl.all_gather(data.view, bounds, watch);
  CHECK((values_of(data.view, nccl.stream()) == sum));
}

void check_collectives(backend::Nccl nccl) {
  Watch watch({.deadline = Seconds(100)});
  nccl.open(watch);
  const int rank = nccl.rank();
  const int size = nccl.size();
  std::vector<std::size_t> equal{0};
  std::vector<std::size_t> unequal{0};
  for (int r = 0; r < size; ++r) {
    equal.push_back(equal.back() + 24);
    unequal.push_back(unequal.back() + (r == 1 ? 0 : 13 + r));
  }
  for (const DType dtype : floating) {
    const Tensor data(numbers_of(rank, 300), dtype);
    const std::array views{data.view.slice(0, 101), data.view.slice(101, 0),
                           data.view.slice(101, 199)};
    nccl.all_reduce(views, 0.25, watch);
    CHECK((values_of(data.view, nccl.stream()) == sum_of_numbers(size, 300, 0.25)));

    const Tensor copy(numbers_of(rank, 33), dtype);
    nccl.broadcast(copy.view, size - 1, watch);
    CHECK((values_of(copy.view, nccl.stream()) == numbers_of(size - 1, 33)));

    check_slices(nccl, watch, equal, dtype);
    check_slices(nccl, watch, unequal, dtype);
  }
  std::vector<std::uint64_t> words{1U << static_cast<unsigned>(rank), 0, ~std::uint64_t{0}};
  if (rank == size - 1) words[1] = 0x8000000000000001U;
  nccl.combine_bits(words, watch);
  CHECK((words == std::vector<std::uint64_t>{(1U << static_cast<unsigned>(size)) - 1,
                                             0x8000000000000001U, ~std::uint64_t{0}}));
  nccl.drain(watch);
}

NcclBootstrap sharing_ids_over(backend::Threads& end) {
  return {end.rank(), end.size(), [&end](ncclUniqueId& id, Watch& watch) {
            end.broadcast(View(&id, sizeof(id), DType::u8), 0, watch);
          }};
}

TEST_CASE("NCCL collectives are right on equal, unequal and empty slices" *
          doctest::test_suite("ranks")) {
  for (const int ranks : {1, 3}) {
    on_each_schedule(
        [&] { on_ranks(ranks, [](const Rank& me) { check_collectives(me.backend()); }); });
  }
}

TEST_CASE("fp16 values near the limit are scaled before NCCL adds them" *
          doctest::test_suite("ranks")) {
  once([] {
    on_ranks(4, [](const Rank& me) {
      backend::Nccl nccl = me.backend();
      Watch watch;
      nccl.open(watch);
      const Tensor data(Values(40, 49152), DType::f16);
      nccl.all_reduce({&data.view, 1}, 1.0 / me.size, watch);
      for (const double value : values_of(data.view, nccl.stream())) {
        CHECK(value == doctest::Approx(49152).epsilon(0.005));
      }
    });
  });
}

TEST_CASE("NCCL starts from a callback that shares the id or that combines bits") {
  once([] {
    run_threads(std::min(3, device_count()), [](backend::Threads end) {
      const NcclOptions options{.device = end.rank()};
      ok(cudaSetDevice(end.rank()));
      check_collectives(backend::Nccl(sharing_ids_over(end), options));
      const auto combine = [&](std::span<std::uint64_t> words, Watch& watch) {
        end.combine_bits(words, watch);
      };
      check_collectives(backend::Nccl(NcclBootstrap{end.rank(), end.size(), {}, combine}, options));
    });
  });
}

TEST_CASE("a record longer than the staging buffer crosses NCCL in parts") {
  once([] {
    run_threads(std::min(2, device_count()), [](backend::Threads end) {
      backend::Nccl nccl(sharing_ids_over(end), {.device = end.rank()});
      Watch watch;
      nccl.open(watch);
      std::vector<std::uint64_t> words(detail::gpu::BitStaging::most_words + 1);
      std::vector<std::uint64_t> expected = words;
      words.back() = words.front() = 1U + end.rank();
      expected.back() = expected.front() = end.size() == 1 ? 1 : 3;
      nccl.combine_bits(words, watch);
      CHECK((words == expected));
    });
  });
}

TEST_CASE("the caller's communicator, blocking or not, serves gradsync and stays the caller's") {
  for (const int blocking : {1, 0}) {
    once([&] {
      run_threads(std::min(2, device_count()), [&](backend::Threads end) {
        ok(cudaSetDevice(end.rank()));
        Watch watch;
        ncclUniqueId id{};
        CHECK(ncclGetUniqueId(&id) == ncclSuccess);
        sharing_ids_over(end).share_id(id, watch);
        ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
        config.blocking = blocking;
        ncclComm_t communicator = nullptr;
        ncclResult_t state =
            ncclCommInitRankConfig(&communicator, end.size(), id, end.rank(), &config);
        const auto settle = [&] {
          while (state == ncclInProgress) ncclCommGetAsyncError(communicator, &state);
          CHECK(state == ncclSuccess);
        };
        settle();

        check_throws<UsageError>("is on GPU",
                                 [&] { backend::Nccl wrong(communicator, {.device = 99}); });
        check_collectives(backend::Nccl(communicator));

        const Tensor one(Values{1}, DType::f32);
        state = ncclAllReduce(one.view.data, one.view.data, 1, ncclFloat32, ncclSum, communicator,
                              nullptr);
        settle();
        CHECK(values_of(one.view)[0] == end.size());
        state = ncclCommFinalize(communicator);
        settle();
        ncclCommDestroy(communicator);
      });
    });
  }
}

TEST_CASE("an NCCL backend refuses a bad way to start") {
  once([] {
    check_throws<UsageError>("no rank 2 in a group of 2",
                             [] { backend::Nccl nccl(NcclBootstrap{2, 2}); });
    check_throws<UsageError>("needs share_id", [] { backend::Nccl nccl(NcclBootstrap{0, 2}); });
    check_throws<UsageError>("is null", [] { backend::Nccl nccl(ncclComm_t{}); });
    check_throws<UsageError>(
        "host memory", [] { backend::Nccl nccl(backend::Any(backend::Nccl(backend::Threads{}))); });
    check_throws<UsageError>("cudaStreamPerThread", [] {
      backend::Nccl nccl(backend::Threads{}, {.stream = Stream(cudaStreamPerThread)});
    });
    check_throws<UsageError>("open the NCCL backend", [] {
      Watch watch;
      backend::Nccl(backend::Threads{}).drain(watch);
    });
  });
}

}  // namespace
}  // namespace gpu
