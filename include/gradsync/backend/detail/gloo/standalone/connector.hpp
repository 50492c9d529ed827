#pragma once

#include <gloo/rendezvous/context.h>
#include <gloo/rendezvous/store.h>
#include <gloo/transport/tcp/device.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <memory>
#include <stdexcept>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "gradsync/backend/detail/gloo/standalone/group.hpp"
#include "gradsync/backend/detail/gloo/standalone/interface.hpp"

namespace gradsync::detail {

/// Connects a group over TCP. It is also the store that Gloo passes the ranks' addresses through.
class StandaloneConnector final : public GlooConnector, gloo::rendezvous::Store {
 public:
  /// With no `interface`, Gloo listens on the address of the host's name.
  StandaloneConnector(std::shared_ptr<KeyStore> store, std::string prefix, std::string interface)
      : store_(std::move(store)), prefix_(std::move(prefix)), interface_(std::move(interface)) {}

  std::unique_ptr<GlooGroup> connect(int rank, int size,
                                     std::chrono::milliseconds timeout) override {
    auto device = make_device();
    auto context = std::make_shared<gloo::rendezvous::Context>(rank, size);
    context->setTimeout(timeout);
    context->connectFullMesh(*this, device);
    return std::make_unique<StandaloneGroup>(std::move(context));
  }

  void cancel() noexcept override { cancelled_ = true; }

  void delete_own_keys() override {
    for (const std::string& key : std::exchange(own_keys_, {})) store_->erase(key);
  }

 private:
  /// The device's thread inherits the policy SCHED_BATCH, under which it does not preempt others
  /// when it wakes. It spins for a lock that senders hold, so on a busy core it would otherwise
  /// push the holder aside and spin for its whole time slice.
  [[nodiscard]] std::shared_ptr<gloo::transport::Device> make_device() const {
    struct BatchPolicy {
      ~BatchPolicy() {
        if (changed) sched_setscheduler(0, SCHED_OTHER, &none);
      }
      sched_param none{};
      bool changed =
          sched_getscheduler(0) == SCHED_OTHER && sched_setscheduler(0, SCHED_BATCH, &none) == 0;
    };
    const BatchPolicy policy;
    return gloo::transport::tcp::CreateDevice(device_attributes(interface_));
  }

  void set(const std::string& key, const std::vector<char>& data) override {
    if (store_) store_->set(own_keys_.emplace_back(full(key)), {data.begin(), data.end()});
  }

  /// It has no timeout, since the backend cancels it at the deadline.
  std::vector<char> get(const std::string& key) override {
    for (Seconds pause(0.0005); !cancelled_; pause = std::min(2 * pause, Seconds(0.05))) {
      if (const auto value = store_->find(full(key))) return {value->begin(), value->end()};
      std::this_thread::sleep_for(pause);
    }
    throw std::runtime_error("gradsync has stopped connecting");
  }

  using Store::wait;
  void wait(const std::vector<std::string>& keys) override {
    for (const std::string& key : keys) (void)get(key);
  }

  [[nodiscard]] std::string full(const std::string& key) const { return cat(prefix_, "/", key); }

  std::shared_ptr<KeyStore> store_;
  std::string prefix_;
  std::string interface_;
  std::vector<std::string> own_keys_;
  std::atomic<bool> cancelled_ = false;
};

}  // namespace gradsync::detail
