#pragma once

// What this folder needs of Gloo. PyTorch's copy of Gloo and a Gloo of its own each provide it, and
// no other file here includes either. A failure is any `std::exception`.

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "gradsync/backend/detail/key_store.hpp"
#include "gradsync/backend/detail/worker.hpp"
#include "gradsync/core/watch.hpp"

namespace gradsync::detail {

/// Memory for Gloo. Work shares its ownership, because work that has failed cannot be cancelled.
struct GlooMemory {
  static GlooMemory zeros(std::size_t bytes) {
    const auto block = std::make_shared<std::vector<std::byte>>(bytes);
    return {{block, block->data()}, bytes};
  }

  [[nodiscard]] GlooMemory part(std::size_t offset, std::size_t length) const {
    return {{data, data.get() + offset}, length};
  }
  template <class T>
  [[nodiscard]] T* as() const noexcept {
    return reinterpret_cast<T*>(data.get());
  }

  std::shared_ptr<std::byte> data;
  std::size_t bytes = 0;
};

/// Waits for a send or a receive, for the group's timeout or the given one. It cannot be polled: a
/// wait that times out closes the group's connections.
using GlooMessage = std::function<void(std::optional<std::chrono::milliseconds>)>;

/// A collective that is under way.
struct GlooWork {
  std::function<bool(Seconds)> ends_within;
  std::function<std::optional<std::string>()> failure;  ///< Once it has ended.
};

/// Connected ranks.
class GlooGroup {
 public:
  using Sizes = std::vector<std::int64_t>;

  GlooGroup(int rank, int size) : rank_(rank), size_(size) {}
  GlooGroup(const GlooGroup&) = delete;
  GlooGroup& operator=(const GlooGroup&) = delete;
  virtual ~GlooGroup() = default;

  [[nodiscard]] int rank() const noexcept { return rank_; }
  [[nodiscard]] int size() const noexcept { return size_; }

  virtual GlooMessage send(const GlooMemory& memory, int peer, int tag) = 0;
  virtual GlooMessage receive(const GlooMemory& memory, int peer, int tag) = 0;

  // A group with no thread of its own runs these on `worker`, which is idle.

  /// Sends the next `sent[r]` bytes of `out` to rank `r`, and gets `received[r]` into `in`.
  virtual GlooWork all_to_all(const GlooMemory& out, Sizes sent, const GlooMemory& in,
                              Sizes received, Worker& worker) = 0;
  virtual GlooWork broadcast(const GlooMemory& memory, int root, Worker& worker) = 0;
  /// ORs 64-bit words over the ranks, in place.
  virtual GlooWork or_words(const GlooMemory& words, Worker& worker) = 0;

 private:
  int rank_;
  int size_;
};

/// Connects one group, through keys of its own in the store.
class GlooConnector {
 public:
  GlooConnector() = default;
  GlooConnector(const GlooConnector&) = delete;
  GlooConnector& operator=(const GlooConnector&) = delete;
  virtual ~GlooConnector() = default;

  /// Blocks until the ranks are connected.
  virtual std::unique_ptr<GlooGroup> connect(int rank, int size,
                                             std::chrono::milliseconds timeout) = 0;
  /// Ends that call's waits for the store, from any thread.
  virtual void cancel() noexcept = 0;
  /// Call it once every rank is connected.
  virtual void delete_own_keys() = 0;
};

/// One of the two providers, with the store through which its ranks meet.
struct GlooLibrary {
  const char* name = "";
  /// Null for a lone rank that has nobody to meet.
  std::shared_ptr<KeyStore> store;
  /// Its keys begin with `prefix`.
  std::function<std::shared_ptr<GlooConnector>(const std::string& prefix)> connector;
  /// Whether each rank reads what every other has signed in with. The ranks of a PyTorch process
  /// group need not: they agree on their number, and its connections tell of a death.
  bool reads_sign_ins = false;
};

}  // namespace gradsync::detail
