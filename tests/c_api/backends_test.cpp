#include <unistd.h>

#include <array>
#include <atomic>
#include <barrier>
#include <csignal>
#include <cstring>
#include <filesystem>
#include <thread>

#include "c_api/calls.hpp"

namespace c_api {
namespace {

gradsync_status try_processes(int ranks, RankMain body) {
  return gradsync_run_processes(ranks, call_rank, &body, nullptr);
}

int two_reducers(gradsync_backend* backend) {
  const Reducer first(backend);
  return mean_of_ranks(backend);
}

TEST_CASE("a backend of threads or processes serves several reducers") {
  const auto body = [](gradsync_backend* backend, int /*rank*/) { return two_reducers(backend); };
  OK(try_threads(3, body));
  OK(try_processes(3, body));

  std::array<gradsync_backend*, 2> ends{};
  refused(gradsync_backend_threads(0, ends.data()), "not 0");
  OK(gradsync_backend_threads(2, ends.data()));
  CHECK(gradsync_backend_size(ends[1]) == 2);
  std::thread other([&] { CHECK(two_reducers(ends[1]) == 0); });
  CHECK(two_reducers(ends[0]) == 0);
  other.join();
  gradsync_backend_destroy(ends[1]);
  gradsync_reducer* none = nullptr;
  fails(gradsync_reducer_create(ends[0], nullptr, nullptr, &none), GRADSYNC_ERROR_PEER);
  gradsync_backend_destroy(ends[0]);
}

TEST_CASE("a rank's failure comes back whole, even if it leaves its reducer behind") {
  for (const auto start : {try_threads, try_processes}) {
    std::array<gradsync_reducer*, 2> left{};
    fails(start(2,
                [&](gradsync_backend* backend, int rank) {
                  OK(gradsync_reducer_create(backend, Model().handle, nullptr, &left.at(rank)));
                  return rank == 0 ? gradsync_barrier(left[0])
                                   : gradsync_declare_final(left[1], 1, nullptr);
                }),
          GRADSYNC_ERROR_USAGE, "'b' is not a stable place");
    CHECK(gradsync_last_error()->parameter_count == 1);
    for (gradsync_reducer* reducer : left) gradsync_reducer_destroy(reducer);

    fails(start(2,
                [](gradsync_backend* backend, int rank) {
                  gradsync_reducer* none = nullptr;
                  return rank == 1 ? 5 : gradsync_reducer_create(backend, nullptr, nullptr, &none);
                }),
          GRADSYNC_ERROR_ABORTED, "rank 1 returned 5");
  }
  fails(try_processes(2, [](gradsync_backend* /*backend*/,
                            int rank) { return rank == 1 ? std::raise(SIGKILL) : 0; }),
        GRADSYNC_ERROR_PEER);
  CHECK(blamed() == std::vector{1});
}

TEST_CASE("Gloo meets in a folder, alone or under shared memory") {
  auto options = sized<gradsync_gloo_options>();
  const std::string folder =
      std::filesystem::temp_directory_path() / ("gradsync-c-" + std::to_string(getpid()));
  options.size = 2;
  options.folder = folder.c_str();
  options.network_interface = "lo";
  gradsync_backend* gloo = nullptr;
  if ((gradsync_features() & GRADSYNC_WITH_GLOO) == 0) {
    return refused(gradsync_backend_gloo(&options, &gloo), "built without Gloo");
  }
  OK(try_processes(2, [&](gradsync_backend* /*forked*/, int rank) {
    options.rank = rank;
    gradsync_backend* shared = nullptr;
    if (const auto status = gradsync_backend_gloo(&options, &gloo)) return status;
    if (const auto status = two_reducers(gloo)) return status;
    if (const auto status = gradsync_backend_shared_memory(gloo, nullptr, &shared)) return status;
    gradsync_backend_destroy(gloo);
    return two_reducers(shared);
  }));
  std::filesystem::remove_all(folder);
}

/// Two threads that show each other their memory.
struct Pair {
  struct End {
    Pair* pair;
    int rank;
    std::string told{};
    bool destroyed = false;
  };

  /// A copy of the other rank's bytes.
  template <class T>
  static std::vector<T> swap(void* context, const void* data, std::size_t count) {
    const End& end = *static_cast<End*>(context);
    end.pair->shown.at(end.rank) = data;
    end.pair->meeting.arrive_and_wait();
    const auto* theirs = static_cast<const T*>(end.pair->shown.at(1 - end.rank));
    std::vector<T> copy(theirs, theirs + count);
    end.pair->meeting.arrive_and_wait();
    return copy;
  }

  static int rank_of(void* context) { return static_cast<End*>(context)->rank; }

  static int sum(void* context, void* data, std::size_t count, int dtype,
                 gradsync_watch* /*watch*/) {
    auto* mine = static_cast<float*>(data);
    for (const float theirs : swap<float>(context, data, count)) *mine++ += theirs;
    return dtype == GRADSYNC_F32 ? 0 : 1;
  }

  gradsync_callbacks callbacks(int rank) {
    auto table = sized<gradsync_callbacks>();
    table.context = &ends.at(rank);
    table.rank = rank;
    table.size = 2;
    table.all_reduce = sum;
    table.broadcast = [](void* context, void* data, std::size_t bytes, int root, gradsync_watch*) {
      const auto theirs = swap<char>(context, data, bytes);
      if (rank_of(context) != root) std::memcpy(data, theirs.data(), bytes);
      return 0;
    };
    table.combine_bits = [](void* context, std::uint64_t* words, std::size_t count,
                            gradsync_watch*) {
      for (const auto theirs : swap<std::uint64_t>(context, words, count)) *words++ |= theirs;
      return 0;
    };
    table.reduce_scatter = [](void* context, void* data, const std::size_t* bounds, int dtype,
                              gradsync_watch* watch) {
      return sum(context, data, bounds[2], dtype, watch);
    };
    table.all_gather = [](void* context, void* data, const std::size_t* bounds, int dtype,
                          gradsync_watch*) {
      const std::size_t size = gradsync_dtype_size(dtype);
      const auto theirs = swap<char>(context, data, bounds[2] * size);
      const std::size_t* other = bounds + 1 - rank_of(context);
      std::memcpy(static_cast<char*>(data) + (other[0] * size), theirs.data() + (other[0] * size),
                  (other[1] - other[0]) * size);
      return 0;
    };
    table.all_to_all = [](void* context, const void* send, const std::size_t* bounds, void* receive,
                          int dtype, gradsync_watch*) {
      const std::size_t size = gradsync_dtype_size(dtype);
      const auto theirs = swap<char>(context, send, bounds[2] * size);
      const int me = rank_of(context);
      const std::size_t bytes = (bounds[me + 1] - bounds[me]) * size;
      for (int from = 0; from < 2; ++from) {
        const char* source = from == me ? static_cast<const char*>(send) : theirs.data();
        std::memcpy(static_cast<char*>(receive) + (from * bytes), source + (bounds[me] * size),
                    bytes);
      }
      return 0;
    };
    table.abort = [](void* context, const char* reason) {
      static_cast<End*>(context)->told = reason;
    };
    table.destroy = [](void* context) { static_cast<End*>(context)->destroyed = true; };
    return table;
  }

  std::barrier<> meeting{2};
  std::array<const void*, 2> shown{};
  std::array<End, 2> ends{End{this, 0}, End{this, 1}};
};

TEST_CASE("callbacks are a backend, for one reducer at a time") {
  Pair pair;
  on_threads(2, [&](gradsync_backend* /*threads*/, int rank) {
    const gradsync_callbacks table = pair.callbacks(rank);
    gradsync_backend* backend = nullptr;
    OK(gradsync_backend_callbacks(&table, &backend));
    auto options = sized<gradsync_options>();
    for (const int wire : {GRADSYNC_WIRE_PLAIN, GRADSYNC_WIRE_BF16}) {
      for (const int shards : {GRADSYNC_SHARDS_NONE, GRADSYNC_SHARDS_EVEN}) {
        options.wire = wire;
        options.shards = shards;
        CHECK(mean_of_ranks(backend, options) == 0);
      }
    }
    {
      std::vector<float> values(width, static_cast<float>(7 + rank));
      gradsync_parameter parameter = tensor("w");
      parameter.data = values.data();
      options.broadcast_parameters = 1;
      const Reducer reducer(backend, options, {parameter});
      CHECK(values.back() == 7);
      gradsync_reducer* second = nullptr;
      refused(gradsync_reducer_create(backend, nullptr, nullptr, &second), "in use");
      gradsync_backend_destroy(backend);
      CHECK_FALSE(pair.ends.at(rank).destroyed);
    }
    CHECK(pair.ends.at(rank).destroyed);
  });
}

TEST_CASE("a callback's failure becomes a typed error, and the peers are told") {
  using Combine = int (*)(void*, std::uint64_t*, std::size_t, gradsync_watch*);
  const auto check = [](Combine combine, gradsync_status expected, std::string_view words) {
    Pair pair;
    gradsync_callbacks table = pair.callbacks(0);
    table.combine_bits = combine;
    gradsync_backend* backend = nullptr;
    OK(gradsync_backend_callbacks(&table, &backend));
    auto options = sized<gradsync_options>();
    options.deadline_seconds = 0.01;
    options.stall_warning_seconds = 9;
    gradsync_reducer* none = nullptr;
    fails(gradsync_reducer_create(backend, nullptr, &options, &none), expected, words);
    CHECK(pair.ends[0].told == gradsync_last_error()->message);
    gradsync_backend_destroy(backend);
  };
  check([](auto...) { return 3; }, GRADSYNC_ERROR_BACKEND, "combine_bits returned 3");
  check([](auto, auto, auto, auto watch) { return gradsync_watch_fail(watch, 1, "closed"); },
        GRADSYNC_ERROR_PEER, "rank 1 is gone: closed");
  CHECK(blamed() == std::vector{1});
  check(
      [](auto, auto, auto, auto watch) {
        while (gradsync_watch_check(watch) == GRADSYNC_OK) std::this_thread::yield();
        return gradsync_last_error()->status;
      },
      GRADSYNC_ERROR_TIMEOUT, "deadline of 0.01 s");

  Pair pair;
  gradsync_backend* backend = nullptr;
  gradsync_callbacks table = pair.callbacks(0);
  table.all_gather = nullptr;
  refused(gradsync_backend_callbacks(&table, &backend), "or none");
  table.broadcast = nullptr;
  refused(gradsync_backend_callbacks(&table, &backend), "need all_reduce, broadcast");
  table.rank = 2;
  refused(gradsync_backend_callbacks(&table, &backend), "rank 2 of 2");
  CHECK_FALSE(pair.ends[0].destroyed);
}

}  // namespace
}  // namespace c_api
