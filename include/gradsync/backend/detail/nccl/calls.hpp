#pragma once

// NCCL in gradsync's terms: its errors, its element types, and its collective calls as values.

#include <nccl.h>

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

#include "gradsync/backend/detail/traffic.hpp"
#include "gradsync/device/cuda/runtime.hpp"

static_assert(NCCL_VERSION_CODE >= NCCL_VERSION(2, 19, 0), "gradsync needs NCCL 2.19 or later");

namespace gradsync::detail::gpu {

inline std::string nccl_message(ncclResult_t result, const char* call) {
  const std::string detail = ncclGetLastError(nullptr);
  return cat(call, " failed: ", ncclGetErrorString(result),
             detail.empty() ? "" : cat(" (", detail, ")"));
}

inline bool is_error(ncclResult_t result) noexcept {
  return result != ncclSuccess && result != ncclInProgress;
}

inline void check(ncclResult_t result, const char* call) {
  if (is_error(result)) throw BackendError(nccl_message(result, call));
}

inline ncclDataType_t nccl_type(DType dtype) noexcept {
  switch (dtype) {
    case DType::f32: return ncclFloat32;
    case DType::f64: return ncclFloat64;
    case DType::f16: return ncclFloat16;
    case DType::bf16: return ncclBfloat16;
    case DType::i32: return ncclInt32;
    case DType::i64: return ncclInt64;
    default: return ncclUint8;
  }
}

/// The arguments of one call, by value: the thread that makes it may outlast the caller's wait.
struct NcclCall {
  enum Kind : std::uint8_t {
    all_reduce,
    all_reduce_max,
    reduce,
    reduce_scatter,
    all_gather,
    broadcast,
    send,
    receive
  };

  Kind kind;
  const void* from;
  void* to;
  std::size_t count;
  DType dtype;
  int peer = 0;  ///< Or the root.

  static NcclCall in_place(Kind kind, View view, int root = 0) noexcept {
    return {kind, view.data, view.data, view.count, view.dtype, root};
  }

  /// What `rank` sends if NCCL uses a ring, on which a reduction ends at its root and a broadcast
  /// at the rank before its root.
  [[nodiscard]] std::size_t bytes_sent(int rank, int size) const noexcept {
    const std::size_t bytes = count * size_of(dtype);
    if (kind == all_reduce || kind == all_reduce_max) return sent_by_all_reduce(bytes, size);
    if (kind == reduce_scatter || kind == all_gather) {
      return bytes * static_cast<std::size_t>(size - 1);
    }
    const int silent = kind == broadcast ? (peer + size - 1) % size : peer;
    return kind == receive || rank == silent ? 0 : bytes;
  }

  ncclResult_t issue(ncclComm_t handle, cudaStream_t on) const noexcept {
    const ncclDataType_t type = nccl_type(dtype);
    switch (kind) {
      case all_reduce: return ncclAllReduce(from, to, count, type, ncclSum, handle, on);
      case all_reduce_max: return ncclAllReduce(from, to, count, type, ncclMax, handle, on);
      case reduce: return ncclReduce(from, to, count, type, ncclSum, peer, handle, on);
      case reduce_scatter: return ncclReduceScatter(from, to, count, type, ncclSum, handle, on);
      case all_gather: return ncclAllGather(from, to, count, type, handle, on);
      case broadcast: return ncclBroadcast(from, to, count, type, peer, handle, on);
      case send: return ncclSend(from, count, type, peer, handle, on);
      case receive: return ncclRecv(to, count, type, peer, handle, on);
    }
    return ncclInvalidArgument;
  }
};

/// Issues `calls` as one group, and returns the first error.
inline ncclResult_t issue_group(std::span<const NcclCall> calls, ncclComm_t handle,
                                cudaStream_t stream) noexcept {
  ncclResult_t result = ncclGroupStart();
  if (is_error(result)) return result;
  for (const NcclCall& call : calls) {
    if (!is_error(result)) result = call.issue(handle, stream);
  }
  const ncclResult_t ended = ncclGroupEnd();
  return is_error(result) ? result : ended;
}

}  // namespace gradsync::detail::gpu
