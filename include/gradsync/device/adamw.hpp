#pragma once

// AdamW on one element, written once for the host loop and the CUDA kernel.

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "gradsync/core/adamw_options.hpp"
#include "gradsync/core/update_rule.hpp"
#include "gradsync/device/master_weights.hpp"

namespace gradsync::detail {

/// By multiplications alone, so that every processor gets the same bits.
GRADSYNC_ELEMENT double power(double base, std::uint64_t exponent) {
  double result = 1;
  for (; exponent > 0; exponent >>= 1U) {
    if ((exponent & 1U) != 0) result *= base;
    base *= base;
  }
  return result;
}

/// What takes the loss scale out of the gradients and clips them. `squared_norm` is finite.
GRADSYNC_ELEMENT double gradient_factor(double squared_norm, const UpdateOptions& options) {
  const double norm = sqrt(squared_norm);
  const bool clips = options.max_norm > 0 && norm > options.max_norm * options.loss_scale;
  return clips ? options.max_norm / norm : 1 / options.loss_scale;
}

/// One update of one shard, in the arithmetic type `W`. The caller takes the square root between
/// the two halves, because the host needs intrinsics to vectorise that. Each product is a statement
/// of its own, so that clang fuses none with an addition on some hosts only.
template <class W>
struct AdamWStep {
  /// `step` counts from 1.
  GRADSYNC_ELEMENT AdamWStep(const AdamWOptions& settings, const UpdateOptions& options,
                             double squared_norm, double step)
      : factor(static_cast<W>(gradient_factor(squared_norm, options))),
        mean_share(static_cast<W>(1 - settings.beta1)),
        square_share(static_cast<W>(1 - settings.beta2)),
        beta2(static_cast<W>(settings.beta2)),
        epsilon(static_cast<W>(settings.epsilon)) {
    const double rate = options.learning_rate * settings.rate_scale;
    const double shrinkage = rate * settings.weight_decay;
    const auto updates = static_cast<std::uint64_t>(step);
    decay = static_cast<W>(1 - shrinkage);
    step_size = static_cast<W>(rate / (1 - power(settings.beta1, updates)));
    root_scale = static_cast<W>(1 / sqrt(1 - power(settings.beta2, updates)));
  }

  template <class Gradient>
  GRADSYNC_ELEMENT void advance_moments(Gradient raw, W& mean, W& square) const {
    const W gradient = convert<W>(raw) * factor;
    const W move = (gradient - mean) * mean_share;
    mean += move;
    const W kept = square * beta2;
    const W added = square_share * gradient * gradient;
    square = kept + added;
  }

  /// `root` is that of the new `square`.
  [[nodiscard]] GRADSYNC_ELEMENT W new_weight(W weight, W mean, W root) const {
    const W corrected = root * root_scale;
    const W move = step_size * mean / (corrected + epsilon);
    const W decayed = weight * decay;
    return decayed - move;
  }

  /// The same for a master weight and its 16-bit `value`, which it updates too.
  template <class Value>
  GRADSYNC_ELEMENT W new_master(W master, Value& value, W mean, W root) const {
    const W weight = new_weight(current_weight(master, value), mean, root);
    value = Value(weight);
    return weight;
  }

  W factor;
  W mean_share;
  W square_share;
  W beta2;
  W epsilon;
  W decay;
  W step_size;
  W root_scale;
};

/// Whether AdamW is built for a parameter's type and its gradient's: those of the built-in
/// policies.
constexpr bool adamw_takes(DType value, DType gradient) noexcept {
  return gradient == value || (gradient == DType::f32 && size_of(value) == 2);
}

/// Calls `visit(Value{}, Gradient{})` for such a pair.
#ifdef __CUDACC__
#pragma nv_exec_check_disable  // `visit` is for the host or for the device
#endif
template <class Visit>
GRADSYNC_ELEMENT void visit_adamw_types(DType value, DType gradient, Visit visit) {
  const bool wide = gradient == DType::f32;
  switch (value) {
    case DType::f64: return visit(double{}, double{});
    case DType::f16: return wide ? visit(Half{}, float{}) : visit(Half{}, Half{});
    case DType::bf16: return wide ? visit(BFloat16{}, float{}) : visit(BFloat16{}, BFloat16{});
    default: return visit(float{}, float{});
  }
}

/// The type of the parameter that a shard belongs to.
inline DType value_type(const ShardUpdate& shard) noexcept {
  return shard.values.data != nullptr ? shard.values.dtype : shard.weights.dtype;
}

}  // namespace gradsync::detail
