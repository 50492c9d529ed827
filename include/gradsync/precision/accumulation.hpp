#pragma once

#include "gradsync/precision/plain_wire.hpp"

namespace gradsync::precision {

/// Sums each gradient in its parameter's own dtype, and sends it over `W`.
template <class W = wire::Plain>
struct Native {
  W wire{};

  static constexpr DType accumulation_type(DType dtype) noexcept { return dtype; }
};

/// Sums fp16 and bf16 gradients in fp32, the main grad, and sends that over `W`.
template <class W = wire::Plain>
struct MainGrad {
  W wire{};

  static constexpr DType accumulation_type(DType dtype) noexcept {
    return dtype == DType::f64 ? DType::f64 : DType::f32;
  }
};

template <class W>
Native(W) -> Native<W>;
template <class W>
MainGrad(W) -> MainGrad<W>;

static_assert(PrecisionPolicy<Native<>> && PrecisionPolicy<MainGrad<>>);

}  // namespace gradsync::precision
