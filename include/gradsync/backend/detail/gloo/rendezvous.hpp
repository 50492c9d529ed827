#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <future>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include "gradsync/backend/detail/departure.hpp"
#include "gradsync/backend/detail/gloo/library.hpp"
#include "gradsync/backend/detail/gloo/shortage.hpp"
#include "gradsync/backend/detail/gloo/sign_ins.hpp"
#include "gradsync/backend/detail/store_thread.hpp"

namespace gradsync::detail {

/// A channel's keys in a store: its ranks meet there, and tell each other of a failure for as
/// long as they are not connected.
class Rendezvous {
 public:
  using Store = std::shared_ptr<KeyStore>;

  Rendezvous(Store store, int rank) : store_(std::move(store)), rank_(rank) {}

  /// What this channel's keys begin with. Empty before `claim`.
  [[nodiscard]] const std::string& prefix() const noexcept { return prefix_; }
  /// The one key that `claim` leaves of this rank. It may go once all ranks have returned.
  [[nodiscard]] std::string own_key() const { return key("came", rank_); }

  /// Returns once all `size` ranks have one new prefix. It calls `poll` while it waits.
  ///
  /// The store may hold the keys of ranks from before a restart, so no fixed prefix is safe. Each
  /// rank increments a shared counter once, and then signs in under the counter's latest value
  /// until all have signed in under one. That is the value which the last rank to arrive has left.
  template <class Poll>
  void claim(int size, const std::string& sign_in, Poll poll) {
    std::int64_t number = 0;
    for (auto interval = Seconds(0.001);; interval = std::min(2 * interval, pause)) {
      auto answer = calls_.ask([store = store_, rank = rank_, size, sign_in, known = number] {
        const auto point = [](std::int64_t n, int r) { return cat(prefix_of(n), "/came/", r); };
        const auto all_came = [&](std::int64_t n) {
          std::vector<std::string> keys;
          keys.reserve(static_cast<std::size_t>(size));
          for (int r = 0; r < size; ++r) keys.push_back(point(n, r));
          return store->has_all(keys);
        };
        // The count is read first, since a rank that has seen everyone may be at its next channel.
        const std::int64_t latest = store->count("gradsync/claims", known == 0);
        if (known != 0 && all_came(known)) return std::pair(known, true);
        if (latest != known) {
          store->set(point(latest, rank), sign_in);
          if (known != 0) delete_if_possible(*store, point(known, rank));
        }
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

  /// Passes on the sign-ins that have come since the last call. It calls `poll` while it waits.
  template <class Poll>
  void read_sign_ins(SignIns& sign_ins, Poll poll) {
    if (prefix_.empty() || sign_ins.unread().empty()) return;
    auto answer =
        calls_.ask([store = store_, stem = prefix_ + "/came/", ranks = sign_ins.unread()] {
          std::vector<std::pair<int, std::string>> found;
          for (const int rank : ranks) {
            if (auto text = store->find(cat(stem, rank)))
              found.emplace_back(rank, std::move(*text));
          }
          return found;
        });
    while (!ready(answer, pause)) poll();
    for (const auto& [rank, text] : answer.get()) sign_ins.read(rank, text);
  }

  /// Tells the peers that `at_fault` is gone.
  void leave(int at_fault, std::string_view reason) { post(left, at_fault, reason); }

  /// Throws if a rank has left or timed out. It asks the store five times a second at most.
  void check() {
    if (prefix_.empty() || Clock::now() - checked_ < Seconds(0.2)) return;
    checked_ = Clock::now();
    const std::string notice = read();
    if (notice.empty()) return;
    if (notice.front() == timed_out) throw TimeoutError("the deadline passed on a peer");
    const Departure gone(std::stoi(notice.substr(1)), notice.substr(notice.find(' ') + 1));
    if (tells_of_shortage(gone.reason)) throw ResourceError(gone.text(), {.ranks = {gone.rank}});
    throw gone.error();
  }

  /// Answers the roll, and returns the ranks that have not once none has answered for 0.9 s. Empty
  /// if the store does not answer. A rank makes a few calls for each missing rank.
  std::vector<int> roll_call(int size) {
    if (prefix_.empty()) return {};
    post(timed_out, rank_, {});
    std::vector<std::string> keys;
    keys.reserve(static_cast<std::size_t>(size));
    for (int rank = 0; rank < size; ++rank) keys.push_back(key("roll", rank));
    const std::string counter = prefix_ + "/answers";
    const auto answered = calls_.ask([store = store_, mine = key("roll", rank_), counter] {
      store->set(mine, "here");
      (void)store->count(counter, true);
    });
    if (!ready(answered, Seconds(1.4))) return {};
    auto missing = calls_.ask([store = store_, size, counter, keys] {
      std::int64_t answers = 0;
      for (auto last = Clock::now(); answers < size && Clock::now() - last < Seconds(0.9);) {
        std::this_thread::sleep_for(5 * pause);
        const std::int64_t now = store->count(counter, false);
        if (std::exchange(answers, now) != now) last = Clock::now();
      }
      std::vector<int> ranks;
      find_missing(*store, keys, 0, ranks);
      return ranks;
    });
    try {
      return ready(missing, Seconds(1.5) + (size * pause)) ? missing.get() : std::vector<int>();
    } catch (const std::exception&) {
      return {};
    }
  }

 private:
  enum Kind : char { left = 'a', timed_out = 't' };
  static constexpr Seconds pause{0.02};

  /// Leaves a notice, of which the first stands. It waits briefly, because the process may be about
  /// to end.
  void post(Kind kind, int rank, std::string_view reason) {
    if (prefix_.empty() || std::exchange(posted_, true)) return;
    std::string text = cat(std::string(1, kind), rank, " ", reason.substr(0, 1024));
    (void)ready(calls_.ask([store = store_, name = notice_key(), text = std::move(text)] {
      store->set_if_absent(name, text);
    }),
                Seconds(0.25));
  }

  /// The notice, if there is one and the store says so at once.
  std::string read() {
    if (!reading_.valid()) {
      reading_ = calls_.ask(
          [store = store_, name = notice_key()] { return store->find(name).value_or(""); });
    }
    try {
      return ready(reading_, pause) ? std::exchange(reading_, {}).get() : std::string();
    } catch (const std::exception&) {
      return {};  // the store's host is gone, which the next call will show
    }
  }

  /// Appends the ranks whose keys are absent, by halving. `keys` begin with that of rank `first`.
  static void find_missing(KeyStore& store, std::span<const std::string> keys, int first,
                           std::vector<int>& ranks) {
    if (store.has_all({keys.begin(), keys.end()})) return;
    if (keys.size() == 1) return ranks.push_back(first);
    const std::size_t half = keys.size() / 2;
    find_missing(store, keys.first(half), first, ranks);
    find_missing(store, keys.subspan(half), first + static_cast<int>(half), ranks);
  }

  static void delete_if_possible(KeyStore& store, const std::string& key) {
    try {
      store.erase(key);
    } catch (const std::exception&) {
      // Not every store can.
    }
  }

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
  Clock::time_point checked_ = Clock::now();
  bool posted_ = false;
};

}  // namespace gradsync::detail
