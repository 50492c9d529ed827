#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace gradsync::detail {

/// Keys that all ranks see. Calls may come from any thread, and may block.
class KeyStore {
 public:
  KeyStore() = default;
  KeyStore(const KeyStore&) = delete;
  KeyStore& operator=(const KeyStore&) = delete;
  virtual ~KeyStore() = default;

  virtual void set(const std::string& key, const std::string& value) = 0;
  virtual void set_if_absent(const std::string& key, const std::string& value) = 0;
  virtual bool has_all(const std::vector<std::string>& keys) = 0;
  virtual std::optional<std::string> find(const std::string& key) = 0;
  /// A counter's value, after adding one if `increment`. It never falls, and is then above any
  /// value from before the call. Increments at the same moment may count as one.
  virtual std::int64_t count(const std::string& key, bool increment) = 0;
  virtual void erase(const std::string& key) = 0;
};

}  // namespace gradsync::detail
