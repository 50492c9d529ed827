#pragma once

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "gradsync/core/watch.hpp"

namespace gradsync::detail {

/// The store through which one Gloo group connects. Its waits can be cancelled, and leave the
/// store free for other threads. It remembers the keys that this rank sets.
class ConnectStore : public c10d::PrefixStore {
 public:
  using PrefixStore::PrefixStore;
  using PrefixStore::set;

  void set(const std::string& key, const std::vector<std::uint8_t>& value) override {
    PrefixStore::set(key, value);
    own_keys_.push_back(key);
  }

  void wait(const std::vector<std::string>& keys) override { wait(keys, getTimeout()); }

  void wait(const std::vector<std::string>& keys,
            const std::chrono::milliseconds& timeout) override {
    const auto start = Clock::now();
    while (!check(keys)) {
      // The PyTorch wrapper's `connect` knows this text.
      if (cancelled_) throw std::logic_error("gradsync has stopped connecting");
      const Seconds waited = Clock::now() - start;
      if (timeout != kNoTimeout && waited > timeout)
        throw std::runtime_error("timed out waiting for the other ranks' addresses");
      std::this_thread::sleep_for(std::clamp(waited / 4, Seconds(0.0005), Seconds(0.05)));
    }
  }

  /// Or Gloo would wait in `multiGet`.
  [[nodiscard]] bool hasExtendedApi() const override { return false; }

  /// From any thread.
  void cancel() noexcept { cancelled_ = true; }

  /// Call it once every rank is connected.
  void delete_own_keys() {
    for (const std::string& key : std::exchange(own_keys_, {})) (void)deleteKey(key);
  }

 private:
  std::vector<std::string> own_keys_;
  std::atomic<bool> cancelled_ = false;
};

}  // namespace gradsync::detail
