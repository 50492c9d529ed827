#pragma once

#include <nccl.h>

#include <memory>
#include <optional>
#include <string>

#include "gradsync/backend/detail/nccl/calls.hpp"

namespace gradsync::detail::gpu {

/// The configuration of our communicator. It owns its strings, since NCCL keeps a pointer to the
/// communicator's name.
class NcclConfig {
 public:
  explicit NcclConfig(const std::optional<ncclConfig_t>& given = {}) {
    if (given) {
      if (given->magic != config_.magic || given->size != config_.size) {
        throw UsageError("NcclOptions::config must start from NCCL_CONFIG_INITIALIZER.");
      }
      config_ = *given;
    }
    net_name_ = own(config_.netName);
#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 27, 0)
    name_ = own(config_.commName);
#endif
    // A non-blocking communicator starts a thread for each group of calls. But before NCCL 2.22 it
    // is the only kind that can be aborted safely while a call waits for a peer.
    int version = 0;
    check(ncclGetVersion(&version), "ncclGetVersion");
    config_.blocking = version >= NCCL_VERSION(2, 22, 0) ? 1 : 0;
  }

  [[nodiscard]] ncclConfig_t get() const noexcept { return config_; }

 private:
  static std::shared_ptr<const std::string> own(const char*& text) {
    if (text == nullptr) return nullptr;
    auto copy = std::make_shared<const std::string>(text);
    text = copy->c_str();
    return copy;
  }

  ncclConfig_t config_ = NCCL_CONFIG_INITIALIZER;
  std::shared_ptr<const std::string> net_name_;
  std::shared_ptr<const std::string> name_;
};

}  // namespace gradsync::detail::gpu
