#pragma once

#include <cstddef>
#include <span>
#include <vector>

namespace train {

/// The optimizer of one parameter, without `--sharded`. It holds the fp32 master weights.
class Adam {
 public:
  static constexpr float beta1 = 0.9F;
  static constexpr float beta2 = 0.99F;
  static constexpr float epsilon = 1e-5F;

  explicit Adam(std::span<const float> weights);

  void step(std::span<const float> gradient, float rate);

  [[nodiscard]] std::span<const float> weights() const { return weights_; }

 private:
  std::vector<float> weights_;
  std::vector<float> mean_;
  std::vector<float> square_;
  float steps_ = 0;
};

/// A short warm-up, and then a straight line down to zero.
float learning_rate(int step, int steps);

}  // namespace train
