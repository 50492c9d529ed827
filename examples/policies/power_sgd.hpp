#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <gradsync/core/wire.hpp>
#include <span>
#include <string>

/// Wire: PowerSGD (Vogels, Karimireddy and Jaggi, 2019). A matrix M travels as two thin factors,
/// P = orthonormal(M Q) and the next Q = M^T P. Each step starts from the last one's Q (warm
/// start), and what P Q^T misses waits in the residual. Other tensors travel as they are.
class PowerSgd {
 public:
  /// Each factor has `rank` columns. Steps before `first_step` are not compressed.
  explicit PowerSgd(std::size_t rank = 4, std::uint64_t first_step = 0)
      : rank_(rank), first_step_(first_step) {
    if (rank == 0) throw gradsync::UsageError("PowerSgd needs a rank of at least 1.");
  }

  static constexpr gradsync::WireTraits traits() {
    return {.name = "powersgd", .error_feedback = true, .host_only = true, .whole_tensors = true};
  }

  [[nodiscard]] std::string settings() const {
    return "rank " + std::to_string(rank_) + ", from step " + std::to_string(first_step_);
  }

  // The state is Q, which all ranks share.
  [[nodiscard]] gradsync::StateShape state_shape(const gradsync::Parameter& parameter) const {
    return {.count = sizes(parameter).q, .replicated = true};
  }

  static void init_state(const gradsync::Parameter& /*parameter*/, gradsync::View state) {
    std::uint32_t random = 1;
    for (float& value : state.as<float>()) {
      random = (random * 1664525U) + 1013904223U;
      value = (static_cast<float>(random >> 8U) / (1U << 23U)) - 1;
    }
  }

  [[nodiscard]] std::size_t scratch_bytes(const gradsync::BucketShape& shape) const {
    const Sizes total = sizes(shape);
    return sizeof(float) * (shape.count + total.p + total.q);
  }

  void reduce(gradsync::Exchange& exchange) const {
    using gradsync::DType;
    if (exchange.step() < first_step_) {
      exchange.all_reduce(exchange.in_place(exchange.local_scale()), exchange.common_scale());
      return;
    }
    const gradsync::BucketShape& shape = exchange.shape();
    const gradsync::View flat = exchange.scratch(shape.count, DType::f32);
    const gradsync::View ps = exchange.scratch(sizes(shape).p, DType::f32);
    const gradsync::View qs = exchange.scratch(sizes(shape).q, DType::f32);
    const auto for_each_tensor = [&](auto work) {
      Sizes at;
      for (const gradsync::Segment& segment : shape.segments) {
        const Sizes size = sizes(shape.parameters[segment.piece.id]);
        work(segment.piece.id, flat.as<float>().subspan(segment.position, segment.piece.count),
             ps.as<float>().subspan(at.p, size.p), qs.as<float>().subspan(at.q, size.q));
        at = {at.p + size.p, at.q + size.q};
      }
    };

    exchange.gather(flat, exchange.local_scale() * exchange.common_scale());
    exchange.add_residual(flat);
    for_each_tensor([&](gradsync::ParamId id, Floats m, Floats p, Floats q) {
      if (q.empty()) {
        std::ranges::copy(m, p.begin());
      } else {
        multiply(p, m, exchange.state(id).as<float>());
      }
    });
    exchange.all_reduce({&ps, 1}, 1);

    // This rank's own Q says what is sent of its M. The ranks' residuals add up to what is missed.
    for_each_tensor([&](gradsync::ParamId /*id*/, Floats m, Floats p, Floats q) {
      if (q.empty()) {
        std::ranges::fill(m, 0.0F);
      } else {
        orthonormalise(p);
        multiply_transposed(q, m, p);
        add_product(m, p, q, -1);
      }
    });
    exchange.keep_residual(flat);
    if (qs.count > 0) exchange.all_reduce({&qs, 1}, 1);

    for_each_tensor([&](gradsync::ParamId id, Floats m, Floats p, Floats q) {
      if (q.empty()) {
        std::ranges::copy(p, m.begin());
      } else {
        std::ranges::fill(m, 0.0F);
        add_product(m, p, q, 1);
        warm_start(exchange.next_state(id).as<float>(), q, exchange.state(id).as<float>());
      }
    });
    exchange.scatter(flat);
  }

 private:
  using Floats = std::span<float>;
  using ConstFloats = std::span<const float>;

  /// The elements of P and of Q. A tensor that is not compressed is its own P, and has no Q.
  struct Sizes {
    std::size_t p = 0;
    std::size_t q = 0;
  };

  /// The first dimension counts the rows. It compresses what it can shrink to less than half.
  [[nodiscard]] Sizes sizes(const gradsync::Parameter& parameter) const {
    const auto rows = static_cast<std::size_t>(parameter.shape.empty() ? 1 : parameter.shape[0]);
    const std::size_t columns = parameter.count() / rows;
    if (rank_ > (parameter.count() - 1) / (2 * (rows + columns))) return {parameter.count(), 0};
    return {rows * rank_, columns * rank_};
  }

  [[nodiscard]] Sizes sizes(const gradsync::BucketShape& shape) const {
    Sizes total;
    for (const gradsync::Segment& segment : shape.segments) {
      const Sizes size = sizes(shape.parameters[segment.piece.id]);
      total = {total.p + size.p, total.q + size.q};
    }
    return total;
  }

  // M is stored row after row, and a factor column after column.
  template <class T>
  [[nodiscard]] std::span<T> column(std::span<T> factor, std::size_t k) const {
    return factor.subspan(k * (factor.size() / rank_), factor.size() / rank_);
  }

  static double dot(ConstFloats a, ConstFloats b) {
    double sum = 0;
    for (std::size_t i = 0; i < a.size(); ++i) sum += static_cast<double>(a[i]) * b[i];
    return sum;
  }

  static void add_scaled(Floats to, ConstFloats from, float scale) {
    for (std::size_t i = 0; i < to.size(); ++i) to[i] += scale * from[i];
  }

  /// P = M Q
  void multiply(Floats p, ConstFloats m, ConstFloats q) const {
    const std::size_t width = q.size() / rank_;
    for (std::size_t k = 0; k < rank_; ++k) {
      for (std::size_t row = 0; row < m.size() / width; ++row) {
        column(p, k)[row] = static_cast<float>(dot(m.subspan(row * width, width), column(q, k)));
      }
    }
  }

  /// Q = M^T P
  void multiply_transposed(Floats q, ConstFloats m, ConstFloats p) const {
    const std::size_t width = q.size() / rank_;
    std::ranges::fill(q, 0.0F);
    for (std::size_t k = 0; k < rank_; ++k) {
      for (std::size_t row = 0; row < m.size() / width; ++row) {
        add_scaled(column(q, k), m.subspan(row * width, width), column(p, k)[row]);
      }
    }
  }

  /// M += sign P Q^T
  void add_product(Floats m, ConstFloats p, ConstFloats q, float sign) const {
    const std::size_t width = q.size() / rank_;
    for (std::size_t k = 0; k < rank_; ++k) {
      for (std::size_t row = 0; row < m.size() / width; ++row) {
        add_scaled(m.subspan(row * width, width), column(q, k), sign * column(p, k)[row]);
      }
    }
  }

  /// Gram-Schmidt. A column that adds no direction becomes zeros, and a NaN stays.
  void orthonormalise(Floats p) const {
    for (std::size_t k = 0; k < rank_; ++k) {
      const Floats mine = column(p, k);
      const double before = std::sqrt(dot(mine, mine));
      for (std::size_t i = 0; i < 2 * k; ++i) {  // twice, since once leaves rounding errors
        add_scaled(mine, column(p, i % k), -static_cast<float>(dot(mine, column(p, i % k))));
      }
      const double length = std::sqrt(dot(mine, mine));
      const double scale = length <= 1e-6 * before ? 0 : 1 / length;
      for (float& value : mine) value = static_cast<float>(value * scale);
    }
  }

  /// Keeps Q's directions alone, so that the loss scale does not matter. A column of zeros would
  /// stay so for good, so the last one takes its place.
  void warm_start(Floats next, ConstFloats q, ConstFloats last) const {
    for (std::size_t k = 0; k < rank_; ++k) {
      const ConstFloats from = column(dot(column(q, k), column(q, k)) == 0 ? last : q, k);
      const double length = std::sqrt(dot(from, from));
      std::ranges::transform(from, column(next, k).begin(),
                             [&](float value) { return static_cast<float>(value / length); });
    }
  }

  std::size_t rank_;
  std::uint64_t first_step_;
};

static_assert(gradsync::Wire<PowerSgd>);
