#pragma once

#include <algorithm>
#include <memory>
#include <mutex>
#include <string_view>
#include <utility>
#include <vector>

#include "gradsync/backend/any.hpp"
#include "gradsync/backend/threads.hpp"

namespace gradsync::detail::c {

/// Makes one thread rank's backends, and can abort them all. C has no destructors, so a rank that
/// fails may well return and leave its reducers behind, with its peers waiting for them.
class ThreadRank {
 public:
  explicit ThreadRank(backend::Threads end) : root_(std::move(end)) {}

  /// The end for the reducer after this one is made at once, so that a peer which is building that
  /// reducer hears of it if this rank ends.
  backend::Any next() {
    if (!spare_) spare_ = std::make_unique<backend::Threads>(root_.duplicate());
    const auto end = std::exchange(spare_, std::make_unique<backend::Threads>(root_.duplicate()));
    return Listed(std::move(*end), list_);
  }

  void abort(std::string_view reason) noexcept {
    const std::scoped_lock lock(list_->mutex);
    for (backend::Threads* end : list_->ends) end->abort(reason);
  }

 private:
  struct List {
    std::mutex mutex;
    std::vector<backend::Threads*> ends;
  };

  /// An end that is in the list, wherever it is moved.
  class Listed : public backend::Threads {
   public:
    Listed(Threads end, std::shared_ptr<List> list)
        : Threads(std::move(end)), list_(std::move(list)) {
      const std::scoped_lock lock(list_->mutex);
      list_->ends.push_back(this);
    }
    Listed(Listed&& other) noexcept
        : Threads(static_cast<Threads&&>(other)), list_(std::move(other.list_)) {
      const std::scoped_lock lock(list_->mutex);
      std::ranges::replace(list_->ends, &other, this);
    }
    ~Listed() {
      if (!list_) return;
      const std::scoped_lock lock(list_->mutex);
      std::erase(list_->ends, this);
    }

   private:
    std::shared_ptr<List> list_;
  };

  backend::Threads root_;
  std::unique_ptr<backend::Threads> spare_;
  std::shared_ptr<List> list_ = std::make_shared<List>();
};

}  // namespace gradsync::detail::c
