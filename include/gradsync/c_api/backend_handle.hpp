#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <utility>

#include "gradsync/adamw.hpp"
#include "gradsync/backend/any.hpp"
#include "gradsync/c_api.h"
#include "gradsync/c_api/handle_tag.hpp"

namespace gradsync::detail::c {

/// Makes a backend for each reducer. A backend that wraps another shares the other's source.
class BackendSource {
 public:
  /// It makes the first at once, so that bad settings are refused here.
  explicit BackendSource(std::function<backend::Any()> make)
      : make_(std::move(make)), first_(make_()), rank_(first_->rank()), size_(first_->size()) {}

  [[nodiscard]] int rank() const noexcept { return rank_; }
  [[nodiscard]] int size() const noexcept { return size_; }

  backend::Any next() { return first_ ? *std::exchange(first_, std::nullopt) : make_(); }

 private:
  std::function<backend::Any()> make_;
  std::optional<backend::Any> first_;
  int rank_;
  int size_;
};

/// Defined by the library's one CUDA file, if it has that. See c_api/nccl.cuh.
std::function<backend::Any()> nccl_maker(const gradsync_nccl_options& options);
UpdateRule gpu_adamw(ReducerBase& reducer, const AdamWOptions& options, const AdjustAdamW& adjust);

}  // namespace gradsync::detail::c

struct gradsync_backend {
  explicit gradsync_backend(std::function<gradsync::backend::Any()> make)
      : source(std::make_shared<gradsync::detail::c::BackendSource>(std::move(make))) {}

  std::uint64_t tag = gradsync::detail::c::kind_of(this).tag;
  std::shared_ptr<gradsync::detail::c::BackendSource> source;
  bool borrowed = false;  ///< By a `gradsync_rank_main`, which cannot destroy it.
};
