#pragma once

#include <algorithm>
#include <cstddef>
#include <string>
#include <vector>

#include "backend/processes/world.hpp"
#include "support/property.hpp"

namespace processes {

using support::AnyReducer;

/// "layer0", "layer1", and so on.
inline std::vector<Parameter> layers(std::size_t count, std::size_t elements) {
  std::vector<Parameter> parameters;
  parameters.reserve(count);
  for (std::size_t id = 0; id < count; ++id) {
    parameters.push_back({"layer" + std::to_string(id), {static_cast<std::int64_t>(elements)}});
  }
  return parameters;
}

/// One bucket for each of `layers(count, elements)`.
inline bucketing::BySize bucket_each(std::size_t elements) {
  return {elements * sizeof(float), elements * sizeof(float)};
}

/// Hands over `rank + 1` for the last `count` parameters, in the order of a backward pass.
inline void backward(ReducerBase& reducer, std::size_t count) {
  const std::vector<float> gradient(reducer.parameters()[0].count(), float(reducer.rank() + 1));
  for (std::size_t done = 0; done < count; ++done) {
    reducer.add(reducer.parameters().size() - 1 - done, gradient);
  }
}

inline bool has_mean_of_ranks(const ReducerBase& reducer) {
  const float mean = float(reducer.size() + 1) / 2;
  for (ParamId id = 0; id < reducer.parameters().size(); ++id) {
    if (!reducer.has_gradient(id)) return false;
    for (const float value : reducer.gradient(id).as<float>()) {
      if (value < mean - 1e-5F || !(value <= mean + 1e-5F)) return false;
    }
  }
  return true;
}

inline void check_whole_step(ReducerBase& reducer) {
  reducer.clear();
  backward(reducer, reducer.parameters().size());
  reducer.finish();
  CHECK(has_mean_of_ranks(reducer));
}

}  // namespace processes
