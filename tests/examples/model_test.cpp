#include "model.hpp"

#include <doctest/doctest.h>

#include <algorithm>
#include <cmath>
#include <map>

namespace {

TEST_CASE("the trainer's backward pass agrees with finite differences of its loss") {
  train::Model model;
  // At the initial weights tanh is so nearly straight that a wrong derivative would pass.
  for (train::Matrix& matrix : model.parameters()) {
    for (float& value : matrix.values) value *= 2.5F;
  }
  std::vector<train::Example> batch(6);
  for (std::size_t i = 0; i < batch.size(); ++i) batch[i] = train::example_at("a banana", i);

  std::map<std::size_t, std::vector<double>> gradients;
  std::map<std::size_t, int> uses;
  model.forward(batch);
  model.backward([&](std::size_t id, std::span<const float> part) {
    gradients[id].resize(part.size());
    for (std::size_t i = 0; i < part.size(); ++i) gradients[id][i] += part[i];
    ++uses[id];
  });
  CHECK(uses[train::Model::embedding] == 2);
  CHECK_FALSE(uses.contains(train::Model::spare_head));
  CHECK(uses.size() == 4 + 4);  // the experts of ' ', 'a', 'b' and 'n'

  // Along the gradient itself, and along one that is bent, so that no part of it goes unchecked.
  for (const auto& [id, gradient] : gradients) {
    for (const bool bent : {false, true}) {
      std::vector<float>& values = model.parameters()[id].values;
      const std::vector<float> before = values;
      std::vector<double> direction = gradient;
      double slope = 0;
      for (std::size_t i = 0; i < direction.size(); ++i) {
        if (bent) direction[i] = std::copysign(0.02, direction[i]);
        slope += direction[i] * gradient[i];
      }
      const auto loss_at = [&](double distance) {
        for (std::size_t i = 0; i < values.size(); ++i) {
          values[i] = static_cast<float>(before[i] + (distance * direction[i]));
        }
        return model.forward(batch);
      };
      const double distance = std::min(0.002 / slope, 0.1);
      INFO(model.parameters()[id].name);
      CHECK((loss_at(distance) - loss_at(-distance)) / (2 * distance * slope) ==
            doctest::Approx(1).epsilon(0.002));
      values = before;
    }
  }
}

}  // namespace
