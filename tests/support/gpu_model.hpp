#pragma once

// A small model on a GPU whose reduced gradients are known in closed form.

#include "support/gpu.hpp"
#include "support/property.hpp"

namespace gpu {

using support::AnyReducer;

inline constexpr std::size_t layers = 6;
inline constexpr std::size_t width = 64;

struct Setup {
  Options options{.wait = {.deadline = Seconds(100)}};
  precision::Any precision{};
  std::size_t per_bucket = 2;
};

/// `layers` fp32 parameters, named w0, w1 and so on.
inline AnyReducer reducer_on(backend::Any backend, Setup setup = {}) {
  std::vector<Parameter> model;
  model.reserve(layers);
  for (std::size_t id = 0; id < layers; ++id) {
    model.push_back({"w" + std::to_string(id), {width}, DType::f32, Memory::cuda});
  }
  const std::size_t cap = setup.per_bucket * width * sizeof(float);
  return {std::move(model), std::move(backend), std::move(setup.options),
          bucketing::BySize{cap, cap}, std::move(setup.precision)};
}

inline double local_value(int rank, ParamId id, int step) {
  return (rank * 2.0) + static_cast<double>(id) + (step * 8.0);
}

inline double mean_value(int size, ParamId id, int step) {
  return local_value(0, id, step) + (size - 1);
}

/// Hands over an owned gradient, and keeps no reference to it.
inline void hand_over(ReducerBase& reducer, ParamId id, int step, Stream stream) {
  Temporary gradient(width, DType::f32, local_value(reducer.rank(), id, step), stream);
  reducer.add(id, gradient.view, stream, std::move(gradient.owner));
}

inline void backward(ReducerBase& reducer, int step, Stream stream) {
  for (ParamId id = layers; id-- > 0;) hand_over(reducer, id, step, stream);
}

inline void run_step(ReducerBase& reducer, int step, Stream stream) {
  reducer.clear(stream);
  backward(reducer, step, stream);
  reducer.finish(stream);
}

inline void check_all(ConstView view, double expected, Stream stream, double tolerance = 1e-6) {
  double worst = expected;
  for (const double value : values_of(view, stream)) {
    if (!(std::abs(value - expected) <= std::abs(worst - expected))) worst = value;
    if (std::isnan(value)) break;
  }
  CHECK(view.count > 0);
  CHECK(worst == doctest::Approx(expected).epsilon(tolerance));
}

inline void check_means(ReducerBase& reducer, int step, Stream stream, double tolerance = 1e-6) {
  for (ParamId id = 0; id < layers; ++id) {
    check_all(reducer.gradient(id), mean_value(reducer.size(), id, step), stream, tolerance);
  }
}

/// Queues a copy, as an optimizer's kernel would read a gradient.
inline void copy(View to, ConstView from, Stream stream) {
  ok(cudaMemcpyAsync(to.data, from.data, to.bytes(), cudaMemcpyDeviceToDevice,
                     stream.as<cudaStream_t>()));
}

}  // namespace gpu
