#pragma once

// Gloo and a store, as PyTorch provides them.

#include <ATen/ops/from_blob.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/Exception.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include <chrono>
#include <cstdint>
#include <functional>
#include <future>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "gradsync/backend/detail/c10d/connect_store.hpp"
#include "gradsync/backend/detail/gloo/library.hpp"

namespace gradsync::detail {

using C10dStorePointer = c10::intrusive_ptr<c10d::Store>;
using C10dConnect = std::function<c10::intrusive_ptr<c10d::Backend>(
    const C10dStorePointer& store, int rank, int size, std::chrono::milliseconds timeout)>;

/// Runs `call`, and takes the backtrace out of what PyTorch throws.
template <class Call>
auto without_backtrace(Call call) {
  try {
    return call();
  } catch (const c10::Error& error) {
    throw std::runtime_error(error.what_without_backtrace());
  }
}

class C10dGroup final : public GlooGroup {
 public:
  explicit C10dGroup(c10::intrusive_ptr<c10d::Backend> group)
      : GlooGroup(group->getRank(), group->getSize()), group_(std::move(group)) {}

  GlooMessage send(const GlooMemory& memory, int peer, int tag) override {
    std::vector<at::Tensor> tensors{tensor_of(memory)};
    return message([&] { return group_->send(tensors, peer, tag); });
  }
  GlooMessage receive(const GlooMemory& memory, int peer, int tag) override {
    std::vector<at::Tensor> tensors{tensor_of(memory)};
    return message([&] { return group_->recv(tensors, peer, tag); });
  }

  GlooWork all_to_all(const GlooMemory& out, Sizes sent, const GlooMemory& in, Sizes received,
                      Worker& /*worker*/) override {
    at::Tensor from = tensor_of(out);
    at::Tensor to = tensor_of(in);
    return work([&] { return group_->alltoall_base(to, from, received, sent); });
  }
  GlooWork broadcast(const GlooMemory& memory, int root, Worker& /*worker*/) override {
    std::vector<at::Tensor> tensors{tensor_of(memory)};
    c10d::BroadcastOptions options;
    options.rootRank = root;
    return work([&] { return group_->broadcast(tensors, options); });
  }
  GlooWork or_words(const GlooMemory& words, Worker& /*worker*/) override {
    std::vector<at::Tensor> tensors{tensor_of(words, at::kLong)};
    c10d::AllreduceOptions options;
    options.reduceOp = c10d::ReduceOp::BOR;
    return work([&] { return group_->allreduce(tensors, options); });
  }

 private:
  static at::Tensor tensor_of(const GlooMemory& memory, at::ScalarType type = at::kByte) {
    const c10::InferenceMode ordinary(false);  // Gloo's thread is not in the caller's mode
    const auto count = static_cast<std::int64_t>(memory.bytes / c10::elementSize(type));
    return at::from_blob(
        memory.data.get(), {count}, [owner = memory.data](void* /*data*/) {}, type);
  }

  template <class Start>
  static GlooMessage message(Start start) {
    return [work = without_backtrace(start)](std::optional<std::chrono::milliseconds> timeout) {
      without_backtrace([&] { return timeout ? work->wait(*timeout) : work->wait(); });
    };
  }

  // `Work::wait` with a timeout throws each time that passes, and may close the connections.
  template <class Start>
  static GlooWork work(Start start) {
    const auto result = without_backtrace(start)->getFuture();
    const auto done = std::make_shared<std::promise<void>>();
    const std::shared_future<void> completion = done->get_future();
    result->addCallback([done](c10::ivalue::Future& /*result*/) { done->set_value(); });
    return {[completion](Seconds limit) {
              return completion.wait_for(limit) == std::future_status::ready;
            },
            [result] {
              return result->hasError() ? std::optional(result->tryRetrieveErrorMessage())
                                        : std::nullopt;
            }};
  }

  c10::intrusive_ptr<c10d::Backend> group_;
};

class C10dConnector final : public GlooConnector {
 public:
  C10dConnector(const std::string& prefix, const C10dStorePointer& store, C10dConnect connect)
      : keys_(c10::make_intrusive<ConnectStore>(prefix, store)), connect_(std::move(connect)) {}

  std::unique_ptr<GlooGroup> connect(int rank, int size,
                                     std::chrono::milliseconds timeout) override {
    auto group = without_backtrace([&] { return connect_(keys_, rank, size, timeout); });
    if (!group) throw UsageError("the function that connects a c10d group returned none.");
    return std::make_unique<C10dGroup>(std::move(group));
  }
  void cancel() noexcept override { keys_->cancel(); }
  void delete_own_keys() override { keys_->delete_own_keys(); }

 private:
  c10::intrusive_ptr<ConnectStore> keys_;
  C10dConnect connect_;
};

class C10dStore final : public KeyStore {
 public:
  explicit C10dStore(C10dStorePointer store) : store_(std::move(store)) {}

  void set(const std::string& key, const std::string& value) override {
    without_backtrace([&] { store_->set(key, value); });
  }
  void set_if_absent(const std::string& key, const std::string& value) override {
    without_backtrace([&] { return store_->compareSet(key, std::string(), value); });
  }
  bool has_all(const std::vector<std::string>& keys) override {
    return without_backtrace([&] { return store_->check(keys); });
  }
  /// It blocks if the key is erased meanwhile.
  std::optional<std::string> find(const std::string& key) override {
    if (!has_all({key})) return std::nullopt;
    return without_backtrace([&] { return store_->get_to_str(key); });
  }
  std::int64_t count(const std::string& key, bool increment) override {
    return without_backtrace([&] { return store_->add(key, increment ? 1 : 0); });
  }
  void erase(const std::string& key) override {
    without_backtrace([&] { return store_->deleteKey(key); });
  }

 private:
  C10dStorePointer store_;
};

inline GlooLibrary c10d_library(C10dStorePointer store, C10dConnect connect) {
  if (!store || !connect) throw UsageError("a c10d backend needs a store and a way to connect.");
  auto keys = std::make_shared<C10dStore>(store);
  return {"c10d", std::move(keys),
          [store = std::move(store), connect = std::move(connect)](const std::string& prefix) {
            return std::make_shared<C10dConnector>(prefix, store, connect);
          }};
}

}  // namespace gradsync::detail
