#pragma once

#include <cstddef>
#include <span>

#include "gradsync/device/host/loops.hpp"
#include "gradsync/device/master_weights.hpp"

namespace gradsync::detail {

template <class Value>
struct RefreshLoop {
  GRADSYNC_HOST_INLINE static void run(float* masters, const void* values, std::size_t count) {
    GRADSYNC_INDEPENDENT
    for (std::size_t i = 0; i < count; ++i) {
      masters[i] = current_weight(masters[i], load_at<Value>(values, i));
    }
  }
};

class HostMasterWeights final : public MasterWeightKernels {
 public:
  void refresh_masters(std::span<const Transfer> pairs, Stream /*stream*/) override {
    for (const Transfer& pair : pairs) {
      auto* masters = static_cast<float*>(pair.to.data);
      if (pair.from.dtype == DType::f16) {
        run_portable<RefreshLoop<Half>>(masters, pair.from.data, pair.to.count);
      } else {
        run_portable<RefreshLoop<BFloat16>>(masters, pair.from.data, pair.to.count);
      }
    }
  }
};

}  // namespace gradsync::detail
