// A whole step of two ranks on one host, against MPI and against the memory's own speed.

#include <cstring>

#include "baselines.hpp"
#include "contest.hpp"

namespace bench {
namespace {

/// Writing the gradients is backward's work, so no contender is timed for it. Each sums in the
/// order in which it wrote, so all find the same share of their data in the cache.
double in_place_step(ReducerBase& reducer) {
  const std::size_t count = reducer.parameters().size();
  reducer.assume_cleared();
  for (ParamId id = count; id-- > 0;) fill(reducer.place(id), own_value());
  const double seconds = seconds_together([&] {
    for (ParamId id = count; id-- > 0;) reducer.declare_final(id);
    reducer.finish();
  });
  for (ParamId id = 0; id < count; ++id) require_value(reducer.gradient(id), mean_value());
  return seconds;
}

void step(benchmark::State& state, const std::string& set) {
  std::vector<Parameter> parameters = read_set(set);
  const Tensors gradients(parameters, DType::f32, own_value());
  const Tensors bucket(parameters, DType::f32, 0);
  std::vector<float> small_pages(bucket.flat().count);
  const BareSum bare(bucket.flat().count, world_rank());
  AnyReducer shared(parameters, shared_memory());
  AnyReducer handed(parameters, shared_memory());
  AnyReducer plain(parameters, backend::Mpi());
  for (ParamId id = 0; id < parameters.size(); ++id) parameters[id].gradient = bucket[id].data;
  AnyReducer own_buffer(parameters, backend::Mpi());

  const auto summing = [](View view, auto work) {
    return [view, work] {
      fill(view, own_value());
      const double seconds = seconds_together(work);
      require_value(view, 2 * mean_value());
      return seconds;
    };
  };
  Contest contest(set);
  contest.enter("mpi", summing(bucket.flat(), [&] { mpi_all_reduce(bucket.flat().as<float>()); }));
  contest.enter("mpi_small_pages", summing(small_pages, [&] { mpi_all_reduce(small_pages); }));
  contest.enter("plain_mpi", [&] { return in_place_step(plain); });
  contest.enter("own_buffer", [&] { return in_place_step(own_buffer); });
  contest.enter("floor", summing(bare.own(), [&] { bare.run(); }));
  contest.enter("in_place", [&] { return in_place_step(shared); });
  contest.enter("copy_and_mpi", summing(bucket.flat(), [&] {
                  for (ParamId id = gradients.size(); id-- > 0;) {
                    std::memcpy(bucket[id].data, gradients[id].data, gradients[id].bytes());
                  }
                  mpi_all_reduce(bucket.flat().as<float>());
                }));
  contest.enter("handed_over", [&] { return handed_over_step(handed, gradients); });
  contest.run(state);

  contest.compare("in_place_vs_mpi", "mpi", "in_place");
  contest.compare("in_place_vs_mpi_4k", "mpi_small_pages", "in_place");
  contest.compare("floor_vs_mpi", "mpi", "floor");
  contest.compare("in_place_vs_floor", "in_place", "floor");
  contest.compare("handed_over_vs_mpi", "copy_and_mpi", "handed_over");
  contest.compare("plain_mpi_vs_mpi", "mpi", "plain_mpi");
  contest.compare("own_buffer_vs_mpi", "mpi", "own_buffer");
}

/// A micro-batch after the first: bf16 gradients are added to the fp32 sums.
void main_grad(benchmark::State& state, const std::string& set) {
  const std::vector<Parameter> parameters = read_set(set, DType::bf16);
  const Tensors gradients(parameters, DType::bf16, 1);
  const Tensors sums(parameters, DType::f32, 0);
  AnyReducer reducer(parameters, backend::Mpi(), {}, {}, precision::MainGrad<>());
  reducer.set_accumulating(true);
  float batches = 0;

  Contest contest(set);
  contest.enter("main_grad", [&] {
    ++batches;
    return seconds_together([&] {
      for (ParamId id = gradients.size(); id-- > 0;) reducer.add(id, gradients[id]);
    });
  });
  contest.enter("main_grad_floor", [&] {
    return seconds_together([&] {
      for (ParamId id = gradients.size(); id-- > 0;) {
        add_bf16(sums[id].as<float>().data(), static_cast<std::uint16_t*>(gradients[id].data),
                 sums[id].count);
      }
    });
  });
  contest.run(state);
  reducer.finish();
  require_value(reducer.gradient(0), batches);
  require_value(sums.flat(), batches);
  contest.compare("main_grad_vs_floor", "main_grad", "main_grad_floor");
}

/// The sum that each of eight ranks would take of a bucket, since two cores cannot time eight
/// ranks.
void eight_rows(benchmark::State& state) {
  constexpr std::size_t count = 800'000;
  const std::vector<float> rows(8 * count, 1);
  std::vector<float> sums(count);
  const auto summing = [&](auto work) {
    return [&, work] {
      fill(sums, 0);
      const double seconds = seconds_together(work);
      require_value(sums, 8);
      return seconds;
    };
  };
  Contest contest("-");
  contest.enter("eight_rows", summing([&] { host_device().sum_rows(sums, rows, 1, {}); }));
  contest.enter("eight_rows_floor",
                summing([&] { sum_eight_rows(sums.data(), rows.data(), count); }));
  contest.run(state);
  contest.compare("eight_rows_vs_floor", "eight_rows", "eight_rows_floor");
}

/// 100,000 arrivals of 16 elements: as one step of a large model, or as 100 steps of a small one.
void arrivals(benchmark::State& state) {
  constexpr std::size_t total = 100'000;
  const std::vector<float> gradient(16, own_value());
  Contest contest("-");
  for (const std::size_t count : {std::size_t{1000}, total}) {
    std::vector<Parameter> parameters;
    parameters.reserve(count);
    for (std::size_t id = 0; id < count; ++id) parameters.push_back({std::to_string(id), {16}});
    const auto reducer = std::make_shared<AnyReducer>(parameters, shared_memory());
    contest.enter("arrivals_" + std::to_string(count), [&gradient, reducer, count] {
      double seconds = 0;
      for (std::size_t done = 0; done < total; done += count) {
        reducer->clear();
        seconds += seconds_of([&] {
          for (ParamId id = count; id-- > 0;) reducer->add(id, gradient);
        });
        reducer->finish();
      }
      require_value(reducer->gradient(0), mean_value());
      return seconds;
    });
  }
  contest.run(state);
  contest.compare("arrival_scaling", "arrivals_100000", "arrivals_1000");
}

BENCHMARK_CAPTURE(step, resnet50, "resnet50")->Iterations(21);
BENCHMARK_CAPTURE(step, bert_base, "bert-base")->Iterations(11);
BENCHMARK(eight_rows)->Name("step/eight_rows")->Iterations(21);
BENCHMARK_CAPTURE(main_grad, resnet50, "resnet50")->Iterations(21);
BENCHMARK_CAPTURE(main_grad, bert_base, "bert-base")->Iterations(11);
BENCHMARK(arrivals)->Iterations(21);

}  // namespace
}  // namespace bench
