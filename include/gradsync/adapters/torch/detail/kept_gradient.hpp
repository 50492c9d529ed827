#pragma once

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/Storage.h>

#include <cstdint>
#include <utility>

#include "gradsync/core/view.hpp"

namespace gradsync::detail::autograd {

/// An earlier gradient that lies in the reducer's memory, and that the user still holds.
///
/// The reducer's memory cannot move on one rank alone. So for the length of each step the holder's
/// storage points at a copy, and afterwards the old values go back to their address. That also
/// serves holders that have only the address, such as a NumPy array.
class KeptGradient {
 public:
  /// Watches `storage` without keeping it alive. `owner` keeps its memory alive.
  void watch(const c10::Storage& storage, void* address, Owner owner) {
    storage_ = storage.getWeakStorageImpl();
    address_ = address;
    owner_ = std::move(owner);
  }

  /// Whether anything still holds it.
  [[nodiscard]] bool exists() {
    if (address_ != nullptr && storage_.expired()) forget();
    return address_ != nullptr;
  }
  [[nodiscard]] const void* address() const noexcept { return address_; }
  [[nodiscard]] bool is_aside() const noexcept { return aside_; }

  void move_aside() {
    const auto storage = storage_.lock();
    if (!storage || std::exchange(aside_, true)) return;
    const at::Tensor home = bytes_at_home(*storage);
    if (!copy_.defined()) copy_ = at::empty(home.sizes(), home.options());
    copy_.copy_(home);
    point(*storage, copy_.data_ptr());
  }

  void move_back() {
    const auto storage = storage_.lock();
    if (!std::exchange(aside_, false) || !storage) return;
    bytes_at_home(*storage).copy_(copy_);
    point(*storage, address_);
  }

  void forget() { *this = {}; }

 private:
  [[nodiscard]] at::Tensor bytes_at_home(const c10::StorageImpl& storage) const {
    return at::from_blob(
        address_, {static_cast<std::int64_t>(storage.nbytes())}, {1}, [](void* /*data*/) {},
        at::TensorOptions(at::kByte).device(storage.device()), storage.device());
  }

  /// The storage keeps both places alive, since the address of either may have been given out.
  void point(c10::StorageImpl& storage, void* data) const {
    storage.set_data_ptr_noswap(c10::InefficientStdFunctionContext::makeDataPtr(
        data, [owner = owner_, copy = copy_](void* /*data*/) {}, storage.device()));
  }

  c10::weak_intrusive_ptr<c10::StorageImpl> storage_{c10::intrusive_ptr<c10::StorageImpl>()};
  void* address_ = nullptr;
  Owner owner_;
  at::Tensor copy_;
  bool aside_ = false;
};

}  // namespace gradsync::detail::autograd
