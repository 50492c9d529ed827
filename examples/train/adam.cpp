#include "adam.hpp"

#include <algorithm>
#include <cmath>

namespace train {

Adam::Adam(std::span<const float> weights)
    : weights_(weights.begin(), weights.end()), mean_(weights.size()), square_(weights.size()) {}

void Adam::step(std::span<const float> gradient, float rate) {
  steps_ += 1;
  const float mean_scale = rate / (1 - std::pow(beta1, steps_));
  const float square_scale = 1 / (1 - std::pow(beta2, steps_));
  for (std::size_t i = 0; i < weights_.size(); ++i) {
    mean_[i] += (1 - beta1) * (gradient[i] - mean_[i]);
    square_[i] += (1 - beta2) * ((gradient[i] * gradient[i]) - square_[i]);
    weights_[i] -= mean_scale * mean_[i] / (std::sqrt(square_scale * square_[i]) + epsilon);
  }
}

float learning_rate(int step, int steps) {
  const float warm_up = std::min(1.0F, static_cast<float>(step + 1) / 10);
  return 0.012F * warm_up * static_cast<float>(steps - step) / static_cast<float>(steps);
}

}  // namespace train
