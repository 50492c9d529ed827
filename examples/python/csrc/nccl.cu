#include "nccl.hpp"

#include <utility>

#include "gradsync/backend/nccl.cuh"

namespace gradsync::python {
namespace {

/// It borrows the network's name from `settings`.
ncclConfig_t config_of(const GpuSettings& settings) {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  const auto take = [&](const char* name, int& field) {
    if (settings.config.contains(name)) field = settings.config.at(name);
  };
  take("cga_cluster_size", config.cgaClusterSize);
  take("min_ctas", config.minCTAs);
  take("max_ctas", config.maxCTAs);
#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 26, 0)
  take("traffic_class", config.trafficClass);
#endif
#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 27, 0)
  take("collnet_enable", config.collnetEnable);
  take("cta_policy", config.CTAPolicy);
  take("nvls_ctas", config.nvlsCTAs);
#endif
  if (!settings.network.empty()) config.netName = settings.network.c_str();
  return config;
}

}  // namespace

void gradsync_nccl_backend(backend::Any& backend, const GpuSettings& settings) {
  NcclOptions options;
  options.device = settings.device;
  options.stream = settings.stream;
  options.allocator = [allocator = settings.allocator](std::size_t bytes) {
    return allocator(bytes, {});
  };
  options.stream_allocator = settings.allocator;
  options.register_buffers = settings.register_buffers;
  options.config = config_of(settings);
  backend = backend::Nccl(std::move(backend), std::move(options));
}

}  // namespace gradsync::python
