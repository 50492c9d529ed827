#pragma once

#include <ATen/core/Tensor.h>

#include <atomic>
#include <cstddef>
#include <memory>
#include <utility>
#include <vector>

#include "gradsync/core/parameter.hpp"

namespace gradsync::detail::autograd {

/// Whether nothing but the accumulation of `incoming` can reach the memory of `gradient`. If a
/// function has returned a view of its workspace or of an activation's gradient, that memory may be
/// written to before a deferred copy reads it.
inline bool is_unshared(const at::Tensor& gradient, const at::Tensor& incoming) {
  std::size_t known = 1;
  if (incoming.defined() && incoming.has_storage() && !incoming.is_same(gradient) &&
      incoming.is_alias_of(gradient)) {
    known += incoming.is_view() && incoming._base().use_count() == 1 ? 2 : 1;
  }
  return gradient.storage().use_count() == known;
}

/// Keeps alive the gradients that the reducer has yet to copy, and tells when it has. On a GPU one
/// kernel copies and scales a whole bucket, so until then `.grad` stays autograd's own tensor.
class DeferredSources {
 public:
  /// An owner for the reducer, which drops it when it has queued the copy.
  Owner defer(ParamId id, at::Tensor gradient) {
    Owner owner = std::make_shared<Source>(std::move(gradient), any_copied_);
    waiting_.emplace_back(id, owner);
    return owner;
  }

  /// Calls `visit(id)` for each that was copied since the last call.
  template <class Visit>
  void for_each_copied(Visit visit) {
    if (waiting_.empty() || !any_copied_->exchange(false)) return;
    std::erase_if(waiting_, [&](const auto& entry) {
      if (!entry.second.expired()) return false;
      visit(entry.first);
      return true;
    });
  }

  void clear() noexcept { waiting_.clear(); }

 private:
  using Flag = std::shared_ptr<std::atomic<bool>>;

  struct Source {
    Source(at::Tensor gradient, Flag flag) : tensor(std::move(gradient)), copied(std::move(flag)) {}
    Source(const Source&) = delete;
    Source& operator=(const Source&) = delete;
    ~Source() { *copied = true; }

    at::Tensor tensor;
    Flag copied;
  };

  std::vector<std::pair<ParamId, std::weak_ptr<const void>>> waiting_;
  Flag any_copied_ = std::make_shared<std::atomic<bool>>(false);
};

}  // namespace gradsync::detail::autograd
