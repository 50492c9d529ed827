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
#include <type_traits>
#include <utility>
#include <vector>

#include "gradsync/core/watch.hpp"

namespace gradsync::detail {

/// A channel's corner of a c10d store, where ranks meet and leave the news of a failure.
///
/// A store's calls block for minutes when the process that hosts it has stopped, so each one runs
/// on a thread of its own, which is left behind if it does not return.
class Board {
 public:
  using Store = c10::intrusive_ptr<c10d::Store>;

  /// Why the channel has failed. The first notice stands.
  struct Notice {
    enum Kind : char { left = 'a', timed_out = 't', disconnected = 'd' };
    Kind kind = left;
    int rank = 0;
    std::string reason{};
  };

  Board(Store store, int rank) : store_(std::move(store)), rank_(rank) {}

  [[nodiscard]] const Store& store() const noexcept { return store_; }
  /// What this channel's keys begin with. Empty before `claim`.
  [[nodiscard]] const std::string& prefix() const noexcept { return prefix_; }

  /// Returns once all `size` ranks have one new prefix. It calls `poll` while it waits.
  ///
  /// A launcher may restart ranks on a store that has the keys of earlier ones, some of which never
  /// got here. So each rank adds to a count and follows it, and they meet at the last one's number.
  template <class Poll>
  void claim(int size, Poll poll) {
    std::int64_t number = 0;
    for (auto nap = Seconds(0.001);; nap = std::min(2 * nap, pause)) {
      auto answer = ask([store = store_, rank = rank_, size, known = number] {
        const auto place = [](std::int64_t n, int r) { return cat(prefix_of(n), "/came/", r); };
        const auto all_came = [&](std::int64_t n) {
          std::vector<std::string> keys;
          keys.reserve(static_cast<std::size_t>(size));
          for (int r = 0; r < size; ++r) keys.push_back(place(n, r));
          return store->check(keys);
        };
        // The count is read first, since a rank that has seen everyone may be at its next channel.
        const std::int64_t latest = store->add("gradsync/claims", known == 0 ? 1 : 0);
        if (known != 0 && all_came(known)) return std::pair(known, true);
        if (latest != known) store->set(place(latest, rank), std::string("here"));
        return std::pair(latest, false);
      });
      while (!ready(answer, pause)) poll();
      const auto [latest, met] = answer.get();
      number = latest;
      prefix_ = prefix_of(number);
      if (met) return;
      poll();
      std::this_thread::sleep_for(nap);
    }
  }

  /// Returns once each of `ranks` has come to `place`. It calls `poll` while it waits.
  template <class Poll>
  void meet(const std::string& place, std::span<const int> ranks, Poll poll) {
    std::vector<std::string> keys;
    for (const int rank : ranks) keys.push_back(key(place, rank));
    auto done = ask([store = store_, mine = key(place, rank_), keys] {
      store->set(mine, std::string("here"));
      return store->check(keys);
    });
    for (auto nap = Seconds(0.001);; nap = std::min(2 * nap, pause)) {
      while (!ready(done, pause)) poll();
      if (done.get()) return;
      poll();
      std::this_thread::sleep_for(nap);
      done = ask([store = store_, keys] { return store->check(keys); });
    }
  }

  /// Leaves a notice. It waits briefly, because the process may be about to end.
  void post(Notice::Kind kind, std::string_view reason = {}) noexcept {
    if (prefix_.empty() || std::exchange(posted_, true)) return;
    try {
      std::string text = cat(std::string(1, kind), rank_, " ", reason.substr(0, 1024));
      (void)ready(ask([store = store_, name = notice_key(), text = std::move(text)] {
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
      reading_ = ask([store = store_, name = notice_key()] {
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
    auto missing = ask([store = store_, mine = key("roll", rank_), keys] {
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

  template <class Call>
  static std::future<std::invoke_result_t<Call>> ask(Call call) {
    std::packaged_task<std::invoke_result_t<Call>()> task(std::move(call));
    auto answer = task.get_future();
    std::thread(std::move(task)).detach();
    return answer;
  }

  template <class T>
  static bool ready(const std::future<T>& answer, Seconds patience) {
    return answer.wait_for(patience) == std::future_status::ready;
  }

  static std::string prefix_of(std::int64_t number) { return cat("gradsync/", number); }

  [[nodiscard]] std::string key(const std::string& place, int rank) const {
    return cat(prefix_, "/", place, "/", rank);
  }
  [[nodiscard]] std::string notice_key() const { return prefix_ + "/notice"; }

  Store store_;
  int rank_;
  std::string prefix_;
  std::future<std::string> reading_;
  bool posted_ = false;
};

}  // namespace gradsync::detail
