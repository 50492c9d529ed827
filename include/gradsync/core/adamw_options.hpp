#pragma once

#include <functional>

#include "gradsync/core/parameter.hpp"

namespace gradsync {

/// The settings of AdamW, with the meanings that they have in PyTorch.
struct AdamWOptions {
  double beta1 = 0.9;  ///< Both are at least 0, and below 1.
  double beta2 = 0.999;
  double epsilon = 1e-8;    ///< At least 1e-37.
  double weight_decay = 0;  ///< A weight shrinks by this times the learning rate in each update.
  double rate_scale = 1;    ///< Multiplies the step's learning rate.
};

/// Changes the settings for one parameter, as parameter groups do. It is called once for each.
using AdjustAdamW = std::function<void(ParamId, const Parameter&, AdamWOptions&)>;

}  // namespace gradsync
