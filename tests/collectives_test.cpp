#include <barrier>
#include <cmath>
#include <latch>
#include <numeric>

#include "support/counting.hpp"
#include "support/heap.hpp"
#include "support/small_model.hpp"

using namespace support;

TEST_CASE("numbers are summed in rank order, averaged and compared") {
  run_threads(3, [](Threads end) {
    const auto rank = static_cast<std::size_t>(end.rank());
    Reducer reducer(letters(1), std::move(end));
    Collectives ranks(reducer);
    const double mine = std::array{1e16, 1.0, -1e16}[rank];
    CHECK(ranks.sum(mine) == 0);  // 1e16 + 1 rounds to 1e16
    CHECK(ranks.mean(std::array{0.0, 2.0, 7.0}[rank]) == 3);
    CHECK(ranks.min(mine) == -1e16);
    CHECK(ranks.max(-1.0 - static_cast<double>(rank)) == -1);
    CHECK(ranks.sum(0x1p51 + 1) == 0x3p51 + 3);
    CHECK(ranks.max(rank == 1 ? INFINITY : 0) == INFINITY);
    const auto all_ones = detail::same_bits<double>(~std::uint64_t{0});
    for (const Combine how : {Combine::sum, Combine::mean, Combine::min, Combine::max}) {
      std::array values{rank == 1 ? all_ones : 1.0};
      ranks.all_reduce(values, how);
      CHECK(std::isnan(values[0]));
    }

    std::vector<double> many(7000);  // several exchanges
    std::iota(many.begin(), many.end(), static_cast<double>(rank));
    ranks.all_reduce(many, Combine::mean);
    std::vector<double> expected(many.size());
    std::iota(expected.begin(), expected.end(), 1.0);
    CHECK(many == expected);
    ranks.all_reduce({}, Combine::sum);
  });
}

TEST_CASE("a broadcast copies any number of bytes, and a barrier waits for every rank") {
  std::atomic<int> arrived = 0;
  run_threads(3, [&](Threads end) {
    const int rank = end.rank();
    Collectives ranks(std::move(end));
    for (const std::size_t length : {0U, 5U, 70001U}) {
      std::vector<std::uint8_t> expected(length + 1, 9);
      std::iota(expected.begin(), expected.end() - 1, 1);
      auto bytes = rank == 2 ? expected : std::vector<std::uint8_t>(length + 1, 9);
      ranks.broadcast({bytes.data(), length}, 2);
      CHECK(bytes == expected);
    }
    if (rank == 1) std::this_thread::sleep_for(Seconds(0.02));
    ++arrived;
    ranks.barrier();
    CHECK(arrived == 3);
  });
}

TEST_CASE("ranks in different small collectives are told what each is in") {
  run_threads(2, [](Threads end) {
    const int rank = end.rank();
    Reducer reducer(letters(1), end.duplicate());
    Collectives ranks(reducer);
    const auto error =
        expect_error<MismatchError>([&] { rank == 0 ? ranks.barrier() : (void)ranks.max(1); },
                                    {"rank 0 is in a barrier", "rank 1 is in a max of 1 number."});
    CHECK(error.ranks() == Ranks{1});
    expect_error<MismatchError>([&] { reducer.finish(); });

    Collectives own(std::move(end));
    std::array<std::int32_t, 1> seed{};
    expect_error<MismatchError>([&] { own.broadcast(seed, rank); }, {"4 bytes from rank 1"});
  });
}

TEST_CASE("a small collective that is misused sends nothing") {
  auto reducer = std::make_unique<Reducer<>>(letters(1), Threads());
  Collectives ranks(*reducer);
  double value = 1;
  expect_error<UsageError>([&] { ranks.broadcast({&value, 1}, 1); }, {"rank 1 of 1"});
  expect_error<UsageError>([&] { ranks.broadcast({&value, 1, Memory::cuda}); }, {"host memory"});
  expect_error<UsageError>([&] { ranks.all_reduce({&value, 1}, static_cast<Combine>(9)); },
                           {"9 is none"});
  give(*reducer, 0, 1);
  expect_error<UsageError>([&] { ranks.barrier(); }, {"barrier", "middle of a step"});
  reducer->finish();
  CHECK(ranks.sum(2) == 2);
  reducer.reset();
  expect_error<UsageError>([&] { ranks.barrier(); }, {"destroyed"});
}

TEST_CASE("a small collective names a rank that is gone or does not come" *
          doctest::test_suite("faults")) {
  std::latch timed_out(1);
  run_threads(2, [&](Threads end) {
    const int rank = end.rank();
    {
      Collectives ranks(end.duplicate());
      if (rank == 0)
        CHECK(expect_error<PeerError>([&] { (void)ranks.sum(1); }).ranks() == Ranks{1});
    }
    Collectives ranks(std::move(end), {.deadline = Seconds(0.05), .stall_warning = Seconds(9)});
    if (rank == 1) return timed_out.wait();
    CHECK(expect_error<TimeoutError>([&] { ranks.barrier(); }, {"barrier"}).ranks() == Ranks{1});
    timed_out.count_down();
  });
}

TEST_CASE("metrics travel with the record, over the ranks that set them") {
  using Metrics = std::vector<std::optional<double>>;
  run_threads(3, [](Threads end) {
    const int rank = end.rank();
    Reducer reducer(
        letters(1), std::move(end),
        {.metrics = {
             {"loss"}, {"tokens", Combine::sum}, {"least", Combine::min}, {"most", Combine::max}}});
    reducer.set_metric(0, 99);
    give(reducer, 0, 1);
    for (std::size_t i = 0; i < 4; ++i) reducer.set_metric(i, rank * 2);
    CHECK(reducer.finish().metrics == Metrics{2, 6, 0, 4});
    reducer.clear();

    if (rank > 0) reducer.set_metric(2, rank);
    CHECK((rank == 1 ? reducer.abandon() : reducer.finish()).metrics == Metrics{{}, {}, 1, {}});
    expect_error<UsageError>([&] { reducer.set_metric(4, 0); }, {"only 4 metrics"});

    const auto check = [](const StepReport& report) { CHECK(report.metrics[0] == 1.5); };
    if (rank > 0) {
      reducer.set_metric(0, rank);
      check(reducer.finish());
    }
    reducer.join(check);
  });
}

TEST_CASE("a metric costs a word for each rank, and neither it nor a small sum allocates") {
  std::barrier everyone(2);
  run_threads(2, [&](Threads end) {
    Traffic bare;
    Traffic traffic;
    Reducer without(letters(1), Counting(end.duplicate(), bare));
    Reducer with(letters(1), Counting(std::move(end), traffic), {.metrics = {{"loss"}}});
    bare = traffic = {};
    without.finish();
    with.finish();
    CHECK(traffic.control_bytes == bare.control_bytes + 16);

    Collectives ranks(with);
    const auto steps = [&] {
      for (int step = 0; step < 3; ++step) {
        with.set_metric(0, ranks.sum(1));
        with.finish();
      }
      everyone.arrive_and_wait();
      const std::size_t allocations = heap_allocations();
      everyone.arrive_and_wait();
      return allocations;
    };
    const std::size_t before = steps();
    CHECK(steps() == before);
  });
}

TEST_CASE("ranks must name the same metrics, and not too many") {
  run_threads(2, [](Threads end) {
    const Combine how = end.rank() == 0 ? Combine::sum : Combine::max;
    expect_error<MismatchError>(
        [&] { Reducer(letters(1), end.duplicate(), {.metrics = {{"n", how}}}); },
        {"'n' as a sum", "'n' as a max"});
    expect_error<ResourceError>(
        [&] { Reducer(letters(1), end.duplicate(), {.metrics = std::vector<Metric>(65)}); },
        {"limit of 64"});
  });
}
