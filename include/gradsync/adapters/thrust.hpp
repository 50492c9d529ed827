#pragma once

#include <thrust/device_vector.h>

#include "gradsync/core/view.hpp"

namespace gradsync {

/// Lets a `thrust::device_vector` stand wherever a view is asked for. Under Thrust's CPP, OpenMP
/// and TBB systems its memory is the host's.
template <Element T, class Allocator>
struct ViewAdapter<thrust::device_vector<T, Allocator>> {
  static constexpr Memory memory =
      THRUST_DEVICE_SYSTEM == THRUST_DEVICE_SYSTEM_CUDA ? Memory::cuda : Memory::host;

  static View view(thrust::device_vector<T, Allocator>& vector) {
    return {thrust::raw_pointer_cast(vector.data()), vector.size(), memory};
  }
  static ConstView view(const thrust::device_vector<T, Allocator>& vector) {
    return {thrust::raw_pointer_cast(vector.data()), vector.size(), memory};
  }
};

}  // namespace gradsync
