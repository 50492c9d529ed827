// Counts what one steady step costs through the C++ API, on the simulated runtime with sizes only.
//
// It reads lines of words: the form, each parameter's number of elements, the parameters that get a
// late contribution, and for each rank the parameters in the order in which their gradients arrive.
// It prints the counts of each rank, as a line of JSON. native_test.py judges them.

#include <dlfcn.h>
#include <pthread.h>

#include <atomic>
#include <barrier>
#include <iostream>
#include <iterator>
#include <optional>
#include <sstream>
#include <stdexcept>

#include "gradsync/adamw.cuh"
#include "gradsync/backend/nccl.cuh"
#include "gradsync/bucketing/by_arrival.hpp"
#include "gradsync/bucketing/sharded.hpp"
#include "gradsync/detail/util/bits.hpp"
#include "gradsync/precision/narrow_wire.hpp"
#include "gradsync/reducer.hpp"
#include "sim/sim.hpp"

namespace {

using namespace gradsync;
using Numbers = std::vector<std::size_t>;
using AnyReducer = Reducer<bucketing::Any, precision::Any, unused::KeepAbsent, backend::Any>;

std::atomic<std::size_t> threads_started = 0;
thread_local std::size_t round_trips = 0;

/// The channel between the hosts, of which the NCCL backend uses only this collective.
struct CountingHost : backend::Threads {
  explicit CountingHost(Threads end) : Threads(std::move(end)) {}

  void combine_bits(std::span<std::uint64_t> words, Watch& watch) {
    ++round_trips;
    Threads::combine_bits(words, watch);
  }
};

struct Case {
  std::string form;
  Numbers sizes;
  Numbers late;
  std::vector<Numbers> arrivals;

  [[nodiscard]] DType dtype() const { return form == "main grad" ? DType::bf16 : DType::f32; }
  [[nodiscard]] bool sharded() const { return form == "sharded" || form == "optimizer"; }

  [[nodiscard]] bucketing::Any bucketing() const {
    if (sharded()) return bucketing::Sharded{};
    if (form == "by arrival") return bucketing::ByArrival{};
    return {};
  }

  [[nodiscard]] precision::Any precision() const {
    if (form == "main grad") return precision::MainGrad<>{};
    if (form == "bf16 wire") return precision::Native{wire::Bf16{}};
    return {};
  }
};

Case read_case(std::istream& input) {
  std::string form;
  std::getline(input, form);
  std::vector<Numbers> lines;
  for (std::string line; std::getline(input, line);) {
    std::istringstream words(line);
    lines.emplace_back(std::istream_iterator<std::size_t>(words),
                       std::istream_iterator<std::size_t>());
  }
  if (lines.size() < 3) throw std::invalid_argument("the input has no ranks");
  return {form, lines[0], lines[1], {lines.begin() + 2, lines.end()}};
}

/// A tensor for each parameter, aligned as PyTorch's allocator would.
struct Tensors {
  explicit Tensors(const Case& test) {
    Numbers offsets{0};
    for (const std::size_t size : test.sizes) {
      offsets.push_back(offsets.back() + detail::round_up(size * size_of(test.dtype()), 512));
    }
    void* data = nullptr;
    detail::gpu::check(cudaMalloc(&data, offsets.back()), "cudaMalloc");
    memory = {data, [](void* block) { (void)cudaFree(block); }};
    for (ParamId id = 0; id < test.sizes.size(); ++id) {
      views.emplace_back(static_cast<char*>(data) + offsets[id], test.sizes[id], test.dtype(),
                         Memory::cuda);
    }
  }

  Buffer memory;
  std::vector<View> views;
};

std::string count_on_rank(const Case& test, backend::Threads end, std::barrier<>& all_ranks) {
  const int rank = end.rank();
  detail::gpu::check(cudaSetDevice(rank), "cudaSetDevice");
  const Tensors values(test);
  const Tensors gradients(test);
  std::vector<Parameter> model;
  model.reserve(test.sizes.size());
  for (const View& view : values.views) {
    model.push_back({"w" + std::to_string(model.size()),
                     {static_cast<std::int64_t>(view.count)},
                     view.dtype,
                     Memory::cuda,
                     view.data});
  }
  AnyReducer reducer(std::move(model), backend::Nccl(CountingHost(std::move(end))), {},
                     test.bucketing(), test.precision());
  std::optional<ShardedOptimizer> optimizer;
  if (test.form == "optimizer") optimizer.emplace(reducer, cuda_adamw(reducer));

  const Numbers& arrivals = test.arrivals[static_cast<std::size_t>(rank)];
  std::vector<bool> used(test.sizes.size());
  for (const ParamId id : arrivals) used.at(id) = true;
  const auto step = [&](const Numbers& late) {
    reducer.clear();
    for (ParamId id = 0; id < used.size(); ++id) {
      if (!used[id]) reducer.skip(id);
    }
    for (const ParamId id : arrivals) reducer.add(id, gradients.views[id], {}, gradients.memory);
    for (const ParamId id : late) reducer.add(id, gradients.views.at(id), {}, gradients.memory);
    if (reducer.finish().late != late) throw std::logic_error("other parameters were late");
    if (test.form == "sharded") reducer.all_gather_parameters();
    if (optimizer) optimizer->step({.learning_rate = 1e-3, .max_norm = 1});
  };
  const auto settle = [&] {
    reducer.synchronize();
    detail::gpu::check(cudaDeviceSynchronize(), "cudaDeviceSynchronize");
    all_ranks.arrive_and_wait();
  };

  step({});
  step({});
  settle();
  const sim::Counts before = sim::counts(rank);
  const std::size_t threads_before = threads_started;
  round_trips = 0;
  all_ranks.arrive_and_wait();
  step(test.late);
  const std::size_t waits = sim::counts(rank).syncs - before.syncs;
  const std::size_t trips = round_trips;
  settle();
  const sim::Counts after = sim::counts(rank);
  const std::size_t threads = threads_started - threads_before;
  all_ranks.arrive_and_wait();  // destroying a reducer may start a thread

  const auto more = [&](std::size_t sim::Counts::* count) { return after.*count - before.*count; };
  using sim::Counts;
  return detail::cat(R"({"read": )", more(&Counts::bytes_read), R"(, "written": )",
                     more(&Counts::bytes_written), R"(, "launches": )",
                     more(&Counts::kernels) + more(&Counts::copies) + more(&Counts::collectives),
                     R"(, "calls": )", more(&Counts::nccl_calls), R"(, "sent": )",
                     more(&Counts::bytes_sent), R"(, "waits": )", waits, R"(, "threads": )",
                     more(&Counts::threads) + threads, R"(, "trips": )", trips, "}");
}

}  // namespace

// Every thread of the process starts here.
// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): glibc's names are reserved
extern "C" int pthread_create(pthread_t* thread, const pthread_attr_t* attributes,
                              void* (*body)(void*), void* argument) noexcept {
  static const auto next =
      reinterpret_cast<decltype(&pthread_create)>(dlsym(RTLD_NEXT, "pthread_create"));
  ++threads_started;
  return next(thread, attributes, body, argument);
}

int main() try {
  const Case test = read_case(std::cin);
  const auto ranks = static_cast<int>(test.arrivals.size());
  std::vector<std::string> lines(test.arrivals.size());
  std::barrier all_ranks(ranks);
  const auto faults = sim::run({.schedule = sim::Schedule::lazy, .sizes_only = true}, [&] {
    run_threads(ranks, [&](backend::Threads end) {
      std::string& line = lines[static_cast<std::size_t>(end.rank())];
      try {
        line = count_on_rank(test, std::move(end), all_ranks);
      } catch (...) {
        all_ranks.arrive_and_drop();
        throw;
      }
    });
  });
  if (!faults.empty()) throw std::runtime_error(faults.front());
  if (threads_started == 0) throw std::logic_error("the starts of threads are not being counted");
  for (const std::string& line : lines) std::cout << line << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
