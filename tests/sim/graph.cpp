// The CUDA runtime's stream capture and graphs.

#include <utility>

#include "sim/world.hpp"

using sim::Call;

/// A graph's branches run on streams of its own, not on those that were captured.
struct CUgraphExec_st {
  std::vector<CUgraph_st::Node> nodes;
  std::vector<std::shared_ptr<void>> user_objects;
  std::map<cudaStream_t, cudaStream_t> lanes;
};

struct CUuserObject_st {
  std::shared_ptr<void> object;
};

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, sim::capture_mode);
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  const bool active = Call()->stream(stream)->capture != nullptr;
  *status = active ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* /*id*/, cudaGraph_t* graph,
                                     const cudaGraphNode_t** /*dependencies*/,
#if CUDART_VERSION >= 13000
                                     const cudaGraphEdgeData** /*edges*/,
#endif
                                     size_t* /*count*/) {
  *graph = Call()->stream(stream)->capture;
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaUserObjectCreate(cudaUserObject_t* result, void* address, cudaHostFn_t destroy,
                                 unsigned /*references*/, unsigned /*flags*/) {
  *result = new CUuserObject_st{{address, destroy}};
  return cudaSuccess;
}

cudaError_t cudaGraphRetainUserObject(cudaGraph_t graph, cudaUserObject_t object, unsigned count,
                                      unsigned flags) {
  const Call call;
  if (graph == nullptr || count != 1 || flags != cudaGraphUserObjectMove)
    return cudaErrorInvalidValue;
  graph->user_objects.push_back(std::move(object->object));
  delete object;
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  const Call call;
  if (stream == nullptr || stream == cudaStreamLegacy || stream->capture != nullptr) {
    return cudaErrorStreamCaptureUnsupported;
  }
  ++call->handles;
  stream->capture = new CUgraph_st{{}, {}, stream, mode};
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* result) {
  const Call call;
  cudaGraph_t graph = stream->capture;
  if (graph == nullptr || graph->origin != stream) return cudaErrorStreamCaptureUnmatched;
  cudaError_t status = cudaSuccess;
  for (std::size_t i = 0; i < graph->nodes.size(); ++i) {
    if (graph->nodes[i].task && !stream->after.contains(i)) status = cudaErrorStreamCaptureUnjoined;
  }
  if (graph->spoiled) status = cudaErrorStreamCaptureInvalidated;
  for (CUstream_st& other : call->streams) {
    if (other.capture != graph) continue;
    other.capture = nullptr;
    other.after.clear();
  }
  *result = status == cudaSuccess ? graph : nullptr;
  if (status != cudaSuccess) {
    --call->handles;
    delete graph;
  }
  return status;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  --Call()->handles;
  delete graph;
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* result, cudaGraph_t graph,
                                 unsigned long long flags) {
  const Call call;
  ++call->handles;
  *result = new CUgraphExec_st{graph->nodes, graph->user_objects, {}};
  for (const auto& node : graph->nodes) {
    cudaStream_t& lane = (*result)->lanes[node.stream];
    if (lane == nullptr) lane = call->make_stream(node.stream->device);
    lane->urgent = node.stream->urgent && (flags & cudaGraphInstantiateFlagUseNodePriority) != 0;
  }
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) {
  --Call()->handles;
  delete graph;
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) {
  const Call call;
  stream = call->stream(stream);
  const sim::Mark start{stream, stream->clock};
  for (const auto& [captured, lane] : graph->lanes) call->wait(lane, start);
  std::vector<sim::Mark> marks;  // after each node
  for (const auto& node : graph->nodes) {
    cudaStream_t lane = graph->lanes.at(node.stream);
    if (node.task) call->enqueue(lane, node.name, node.task);
    for (std::size_t i = node.count; i-- > 0;) {
      if (graph->nodes[i].stream != node.other) continue;
      call->wait(lane, marks[i]);
      break;
    }
    marks.push_back({lane, lane->clock});
  }
  for (const auto& [captured, lane] : graph->lanes) call->wait(stream, {lane, lane->clock});
  return cudaSuccess;
}
