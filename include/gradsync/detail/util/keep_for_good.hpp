#pragma once

#include <memory>
#include <mutex>
#include <utility>
#include <vector>

namespace gradsync::detail {

/// Keeps memory until the process ends, for a library that may write to it after we have given up.
inline void keep_for_good(std::shared_ptr<const void> memory) {
  static std::mutex mutex;
  static auto* const kept = new std::vector<std::shared_ptr<const void>>();
  const std::scoped_lock lock(mutex);
  kept->push_back(std::move(memory));
}

}  // namespace gradsync::detail
