#include <latch>
#include <limits>

#include "support/buffer_property.hpp"
#include "support/counting.hpp"

namespace support {
namespace {

TEST_CASE("every buffer rule is right for every dtype at 1 to 7 ranks, with equal bits") {
  for (std::uint64_t seed = 0; seed < 14; ++seed) {
    run_threads(1 + static_cast<int>(seed / 2), [&](backend::Threads end) {
      BufferRun([&] { return end.duplicate(); }, seed, {Stream()}).run(6);
    });
  }
}

TEST_CASE("buffers that forward leaves alone keep their bits, at the ends of their range too") {
  run_threads(7, [](backend::Threads end) {
    using Limits = std::numeric_limits<std::int64_t>;
    const std::vector<float> floats{0.1F, 1.0F / 3, 3e38F, -1e-42F, 7.7F};
    const std::vector<std::int64_t> integers{Limits::min(), Limits::max(), -1, (1LL << 53) + 1};
    for (const BufferRule rule : {BufferRule::mean, BufferRule::sum_of_changes}) {
      auto f = floats;
      auto i = integers;
      BufferSync sync({{"f", f, rule}, {"i", i, rule}}, end.duplicate());
      for (int step = 0; step < 3; ++step) sync.apply(step);
      CHECK((f == floats));
      CHECK((i == integers));
    }
  });
}

TEST_CASE("the mean of fp64 buffers does not overflow where their sum would") {
  for (const int ranks : {2, 3}) {
    run_threads(ranks, [](backend::Threads end) {
      std::vector<double> values{0x1.8p1023, end.rank() == 0 ? 0 : -0x1.8p1023};
      const double others = (end.size() - 1.0) / end.size();
      BufferSync({{"m", values, BufferRule::mean}}, std::move(end)).apply();
      CHECK(values[0] * 0x1p-1023 == doctest::Approx(1.5).epsilon(1e-15));
      CHECK(values[1] * 0x1p-1023 == doctest::Approx(-1.5 * others).epsilon(1e-15));
    });
  }
}

TEST_CASE("a broadcast is counted once, by the backend if it keeps a count") {
  struct OnePerBroadcast : backend::Threads {
    explicit OnePerBroadcast(Threads end) : Threads(std::move(end)) {}
    void broadcast(View view, int root, Watch& watch) {
      Threads::broadcast(view, root, watch);
      ++sent;
    }
    [[nodiscard]] std::size_t total_bytes_sent() const { return sent; }
    std::size_t sent = 0;
  };
  run_threads(3, [](backend::Threads end) {
    std::vector<float> values(16);
    const std::vector<ModuleBuffer> buffers{{"values", values}};
    BufferSync plain(buffers, end.duplicate());
    BufferSync counting(buffers, OnePerBroadcast(end.duplicate()));
    for (int step = 0; step < 2; ++step) {
      plain.apply(1);
      counting.apply(1);
      CHECK(plain.bytes_sent() == (end.rank() == 1 ? 2 * 64 : 0));
      CHECK(counting.bytes_sent() == 1);
    }
  });
}

TEST_CASE("hundreds of buffers share two collectives, and a large one passes in parts") {
  run_threads(2, [](backend::Threads end) {
    const int rank = end.rank();
    std::vector<float> statistics(600, static_cast<float>(rank));
    std::vector<std::int64_t> counters(100, 5);
    std::vector<ModuleBuffer> buffers;
    for (std::size_t i = 0; i < 100; ++i) {
      buffers.push_back({detail::cat("mean", i), {&statistics[6 * i], 3}, BufferRule::mean});
      buffers.push_back({detail::cat("features", i), {&statistics[(6 * i) + 3], 3}});
      buffers.push_back({detail::cat("count", i), {&counters[i], 1}, BufferRule::sum_of_changes});
    }
    Traffic traffic;
    BufferSync sync(buffers, Counting(end.duplicate(), traffic));
    counters[99] += rank + 1;
    sync.apply(1);
    CHECK(traffic.collectives == 2);
    CHECK(sync.bytes_sent() == (300 * 8) + (100 * 16) + (rank == 1 ? 1200 : 0));
    CHECK(statistics[596] == 0.5F);
    CHECK(statistics[599] == 1);
    CHECK(counters[99] == 8);

    std::vector<std::uint8_t> mask((std::size_t{4} << 20U) + 3, static_cast<std::uint8_t>(rank));
    BufferSync(std::vector<ModuleBuffer>{{"mask", mask}}, Counting(end.duplicate(), traffic))
        .apply(1);
    CHECK(traffic.collectives == 4);
    CHECK((mask == std::vector<std::uint8_t>(mask.size(), 1)));
  });
}

TEST_CASE("local buffers may differ in size and place, and cost no collective") {
  run_threads(2, [](backend::Threads end) {
    std::vector<float> cache(static_cast<std::size_t>(end.rank()) + 1);
    Traffic traffic;
    BufferSync sync({{"cache", cache, BufferRule::local}}, Counting(std::move(end), traffic));
    traffic = {};
    sync.rebind(0, View());
    sync.apply();
    CHECK(traffic.collectives + traffic.control_bytes == 0);
  });
}

TEST_CASE("bad buffers and calls are refused by name, and the next call works") {
  std::vector<float> values{1, 2, 3, 4};
  const View all = values;
  const auto refusal = [](const std::vector<ModuleBuffer>& buffers) {
    return message_of<UsageError>([&] { BufferSync(buffers, backend::Threads()); });
  };
  CHECK_MENTIONS(refusal({{"a", all.slice(0, 2)}, {"a", all.slice(2, 2)}}), "'a' is listed twice");
  CHECK_MENTIONS(refusal({{"a", all}, {"b", all.slice(3, 1)}}), "'a' shares memory with 'b'");
  CHECK_MENTIONS(refusal({{"a", {nullptr, 1, DType::f32}}}), "'a' was given a null pointer");
  CHECK_MENTIONS(refusal({{"a", {values.data(), 4, Memory::cuda}}}), "CUDA memory");
  CHECK_MENTIONS(refusal({{"a", all, static_cast<BufferRule>(9)}}), "unknown rule");

  BufferSync sync({{"a", all.slice(0, 2), BufferRule::mean}, {"b", all.slice(2, 2)}},
                  backend::Threads());
  CHECK_MENTIONS(message_of<UsageError>([&] { sync.rebind(0, all); }),
                 "'a' had 2 fp32 elements, but now has 4");
  CHECK_MENTIONS(message_of<UsageError>([&] { sync.rebind(2, all); }), "only 2 buffers");
  CHECK_MENTIONS(message_of<UsageError>([&] { sync.apply(1); }), "no root 1");
  sync.rebind(0, all.slice(2, 2));
  CHECK_MENTIONS(message_of<UsageError>([&] { sync.apply(); }), "shares memory");
  sync.rebind(1, all.slice(0, 2));
  sync.apply();
  CHECK((values == std::vector<float>{1, 2, 3, 4}));
}

TEST_CASE("ranks that differ in a rule, a size or the root all get a MismatchError") {
  run_threads(3, [](backend::Threads end) {
    const bool odd = end.rank() == 1;
    std::vector<float> values(4, static_cast<float>(end.rank()));
    const auto mismatch = [&](const ModuleBuffer& buffer) {
      return message_of<MismatchError>(
          [&] { BufferSync({buffer}, end.duplicate()).apply(odd ? 2 : 0); });
    };
    CHECK_MENTIONS(mismatch({"m", values, odd ? BufferRule::mean : BufferRule::broadcast}),
                   "rank 1 has buffer 0 'm' (mean, 4 fp32 elements)");
    CHECK_MENTIONS(mismatch({"m", {values.data(), odd ? 3U : 4U}}), "3 fp32 elements");
    CHECK_MENTIONS(mismatch({"m", values}), "but rank 1 called apply with root 2");
    CHECK(values[0] == static_cast<float>(end.rank()));
  });
}

TEST_CASE("a rank that never applies the buffer rules is named at the deadline") {
  std::latch done(1);
  run_threads(2, [&](backend::Threads end) {
    const int rank = end.rank();
    std::vector<float> values(1);
    BufferSync sync({{"m", values}}, std::move(end), {Seconds(rank == 0 ? 2 : 100), Seconds(100)});
    if (rank == 1) return done.wait();
    const std::string message = message_of<TimeoutError>([&] { sync.apply(); });
    done.count_down();
    CHECK_MENTIONS(message, "step 0, the module buffers: rank 1 (of 2) did not come");
  });
}

}  // namespace
}  // namespace support
