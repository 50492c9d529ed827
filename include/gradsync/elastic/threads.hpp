#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "gradsync/backend/threads.hpp"
#include "gradsync/elastic/group.hpp"

namespace gradsync {
namespace detail::elastic {

/// The store of a job whose ranks are threads, and the ends of its backends.
class ThreadHub final : public KeyStore {
 public:
  backend::Any take_end(const std::string& name, int rank, int size) {
    const std::scoped_lock lock(mutex_);
    Ends& group = groups_[name];
    if (group.all.empty()) group.all = backend::Threads::group(size);
    backend::Any end(std::move(group.all[static_cast<std::size_t>(rank)]));
    if (++group.taken == size) groups_.erase(name);
    return end;
  }

  void set(const std::string& key, const std::string& value) override {
    const std::scoped_lock lock(mutex_);
    values_[key] = value;
  }
  void set_if_absent(const std::string& key, const std::string& value) override {
    const std::scoped_lock lock(mutex_);
    values_.try_emplace(key, value);
  }
  bool has_all(const std::vector<std::string>& keys) override {
    const std::scoped_lock lock(mutex_);
    return std::ranges::all_of(keys, [&](const std::string& key) { return values_.contains(key); });
  }
  std::optional<std::string> find(const std::string& key) override {
    const std::scoped_lock lock(mutex_);
    const auto found = values_.find(key);
    return found == values_.end() ? std::nullopt : std::optional(found->second);
  }
  /// The count is the value's length.
  std::int64_t count(const std::string& key, bool increment) override {
    const std::scoped_lock lock(mutex_);
    return static_cast<std::int64_t>(values_[key].append(increment ? "+" : "").size());
  }
  void erase(const std::string& key) override {
    const std::scoped_lock lock(mutex_);
    values_.erase(key);
  }

 private:
  struct Ends {
    std::vector<backend::Threads> all;
    int taken = 0;
  };

  std::mutex mutex_;
  std::map<std::string, std::string> values_;
  std::map<std::string, Ends> groups_;
};

}  // namespace detail::elastic

/// A job whose ranks are threads of this process. Give each a copy with its own `rank`. A rank
/// counts as dead once its `Elastic` is destroyed.
inline ElasticGroup elastic_threads(int size) {
  const auto hub = std::make_shared<detail::elastic::ThreadHub>();
  const auto connect = [hub](const std::string& name, int rank, int ranks) {
    return hub->take_end(name, rank, ranks);
  };
  return {.transport = {hub, connect, "", "threads"}, .size = size};
}

}  // namespace gradsync
