#pragma once

#include <torch/csrc/distributed/c10d/Store.hpp>

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <future>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include "gradsync/backend/detail/c10d/store_thread.hpp"
#include "gradsync/core/watch.hpp"

namespace gradsync::detail {

/// A channel's keys in a c10d store: its ranks meet there, and post and read the notice of a
/// failure.
class Rendezvous {
 public:
  using Store = c10::intrusive_ptr<c10d::Store>;

  /// Why the channel has failed. The first notice stands.
  struct Notice {
    enum Kind : char { left = 'a', timed_out = 't', disconnected = 'd' };
    Kind kind = left;
    int rank = 0;
    std::string reason{};
  };

  Rendezvous(Store store, int rank) : store_(std::move(store)), rank_(rank) {}

  [[nodiscard]] const Store& store() const noexcept { return store_; }
  /// What this channel's keys begin with. Empty before `claim`.
  [[nodiscard]] const std::string& prefix() const noexcept { return prefix_; }

  /// Returns once all `size` ranks have one new prefix. It calls `poll` while it waits.
  ///
  /// The store may hold the keys of ranks from before a restart, so no fixed prefix is safe. Each
  /// rank increments a shared counter once, and then signs in under the counter's latest value
  /// until all have signed in under one. That is the value which the last rank to arrive has left.
  template <class Poll>
  void claim(int size, Poll poll) {
    std::int64_t number = 0;
    for (auto interval = Seconds(0.001);; interval = std::min(2 * interval, pause)) {
      auto answer = calls_.ask([store = store_, rank = rank_, size, known = number] {
        const auto point = [](std::int64_t n, int r) { return cat(prefix_of(n), "/came/", r); };
        const auto all_came = [&](std::int64_t n) {
          std::vector<std::string> keys;
          keys.reserve(static_cast<std::size_t>(size));
          for (int r = 0; r < size; ++r) keys.push_back(point(n, r));
          return store->check(keys);
        };
        // The count is read first, since a rank that has seen everyone may be at its next channel.
        const std::int64_t latest = store->add("gradsync/claims", known == 0 ? 1 : 0);
        if (known != 0 && all_came(known)) return std::pair(known, true);
        if (latest != known) store->set(point(latest, rank), std::string("here"));
        return std::pair(latest, false);
      });
      while (!ready(answer, pause)) poll();
      const auto [latest, met] = answer.get();
      number = latest;
      prefix_ = prefix_of(number);
      if (met) return;
      poll();
      std::this_thread::sleep_for(interval);
    }
  }

  /// Returns once each of `ranks` has come to `point`. It calls `poll` while it waits.
  template <class Poll>
  void meet(const std::string& point, std::span<const int> ranks, Poll poll) {
    std::vector<std::string> keys;
    for (const int rank : ranks) keys.push_back(key(point, rank));
    auto done = calls_.ask([store = store_, mine = key(point, rank_), keys] {
      store->set(mine, std::string("here"));
      return store->check(keys);
    });
    for (auto interval = Seconds(0.001);; interval = std::min(2 * interval, pause)) {
      while (!ready(done, pause)) poll();
      if (done.get()) return;
      poll();
      std::this_thread::sleep_for(interval);
      done = calls_.ask([store = store_, keys] { return store->check(keys); });
    }
  }

  /// Leaves a notice. It waits briefly, because the process may be about to end.
  void post(Notice::Kind kind, std::string_view reason = {}) noexcept {
    if (prefix_.empty() || std::exchange(posted_, true)) return;
    try {
      std::string text = cat(std::string(1, kind), rank_, " ", reason.substr(0, 1024));
      (void)ready(calls_.ask([store = store_, name = notice_key(), text = std::move(text)] {
        return store->compareSet(name, std::string(), text);
      }),
                  Seconds(0.1));
    } catch (...) {
      // Without a store, the peers learn of the failure from their deadline.
    }
  }

  /// The notice, if there is one and the store says so within `patience`.
  std::optional<Notice> read(Seconds patience) {
    if (prefix_.empty()) return std::nullopt;
    if (!reading_.valid()) {
      reading_ = calls_.ask([store = store_, name = notice_key()] {
        return store->check({name}) ? store->get_to_str(name) : std::string();
      });
    }
    if (!ready(reading_, patience)) return std::nullopt;
    try {
      const std::string text = std::exchange(reading_, {}).get();
      if (text.empty()) return std::nullopt;
      return Notice{static_cast<Notice::Kind>(text.front()), std::stoi(text.substr(1)),
                    text.substr(text.find(' ') + 1)};
    } catch (const std::exception&) {
      return std::nullopt;  // the store's host is gone, which the connections will show
    }
  }

  /// Answers the roll, and returns the ranks that do not within a second. Empty with no store.
  std::vector<int> roll_call(int size) {
    if (prefix_.empty()) return {};
    std::vector<std::string> keys;
    keys.reserve(static_cast<std::size_t>(size));
    for (int rank = 0; rank < size; ++rank) keys.push_back(key("roll", rank));
    auto missing = calls_.ask([store = store_, mine = key("roll", rank_), keys] {
      store->set(mine, std::string("here"));
      const auto limit = Clock::now() + Seconds(0.9);
      while (!store->check(keys) && Clock::now() < limit) std::this_thread::sleep_for(pause);
      std::vector<int> ranks;
      for (std::size_t r = 0; r < keys.size(); ++r) {
        if (!store->check({keys[r]})) ranks.push_back(static_cast<int>(r));
      }
      return ranks;
    });
    try {
      return ready(missing, Seconds(1.4)) ? missing.get() : std::vector<int>();
    } catch (const std::exception&) {
      return {};
    }
  }

 private:
  static constexpr Seconds pause{0.02};

  template <class T>
  static bool ready(const std::future<T>& answer, Seconds patience) {
    return answer.wait_for(patience) == std::future_status::ready;
  }

  static std::string prefix_of(std::int64_t number) { return cat("gradsync/", number); }

  [[nodiscard]] std::string key(const std::string& point, int rank) const {
    return cat(prefix_, "/", point, "/", rank);
  }
  [[nodiscard]] std::string notice_key() const { return prefix_ + "/notice"; }

  StoreThread calls_;
  Store store_;
  int rank_;
  std::string prefix_;
  std::future<std::string> reading_;
  bool posted_ = false;
};

}  // namespace gradsync::detail
