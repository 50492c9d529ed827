#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <future>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <type_traits>
#include <utility>
#include <vector>

#include "gradsync/backend/detail/key_store.hpp"
#include "gradsync/backend/detail/store_thread.hpp"
#include "gradsync/core/watch.hpp"
#include "gradsync/elastic/detail/records.hpp"

namespace gradsync::detail::elastic {

/// A job's records in a store. Calls may block. `next` is the number of the generation that is
/// being chosen. No key is erased, since a rank that wakes up could then choose one a second time.
class JobKeys {
 public:
  explicit JobKeys(std::shared_ptr<KeyStore> store) : store_(std::move(store)) {}

  [[nodiscard]] std::optional<Generation> generation(std::uint64_t number) const {
    return find<Generation>(key("generation", number));
  }

  /// The last one, if there is any from `first` on.
  [[nodiscard]] std::optional<Generation> latest(std::uint64_t first) const {
    const auto exists = [&](std::uint64_t n) { return store_->has_all({key("generation", n)}); };
    if (!exists(first)) return std::nullopt;
    std::uint64_t stride = 1;
    for (; exists(first + stride); stride *= 2) first += stride;
    while ((stride /= 2) > 0) first += exists(first + stride) ? stride : 0;
    return generation(first);
  }

  /// Throws if the store has been emptied since it accepted `own`.
  void require_generation(const Generation& own) const {
    const std::optional<Generation> stored = generation(own.number);
    if (!stored || stored->index_of(own.members.front().token) < 0)
      throw Error("it has lost the job's keys.");
  }

  /// The one after `own`, if it stands. An emptied store would accept a second one.
  [[nodiscard]] std::optional<Generation> successor_of(const Generation& own) const {
    std::optional<Generation> next = generation(own.number + 1);
    require_generation(own);
    return next;
  }

  /// It stands unless another was proposed first. This is all the consensus that a job needs.
  void propose(const Generation& one) const {
    store_->set_if_absent(key("generation", one.number), encode(one));
  }

  /// Tells the members that they must check in.
  void raise_alarm(std::uint64_t next) const { store_->set(key("alarm", next), "!"); }
  [[nodiscard]] bool has_alarm(std::uint64_t next) const {
    return store_->has_all({key("alarm", next)});
  }

  void arrive(std::uint64_t next, Token token) const {
    store_->set(key("arrival", next, token), "!");
  }
  [[nodiscard]] bool has_arrived(std::uint64_t next, Token token) const {
    return store_->has_all({key("arrival", next, token)});
  }

  void check_in(std::uint64_t next, Token token, const CheckIn& record) const {
    store_->set(key("check-in", next, token), encode(record));
  }
  [[nodiscard]] std::optional<CheckIn> check_in_of(std::uint64_t next, Token token) const {
    return find<CheckIn>(key("check-in", next, token));
  }

  void apply(std::uint64_t next, const Member& self) const {
    for (std::uint64_t place = 0;; ++place) {
      store_->set_if_absent(key("applicant", next, place), encode(self));
      if (store_->find(key("applicant", next, place)) == encode(self)) return;
    }
  }

  /// Appends those that have applied after the ones in `known`.
  void read_applicants(std::uint64_t next, std::vector<Member>& known) const {
    while (auto one = find<Member>(key("applicant", next, known.size())))
      known.push_back(std::move(*one));
  }

  void bid_farewell(Token token, const Farewell& record) const {
    store_->set(key("farewell", token), encode(record));
  }
  [[nodiscard]] std::optional<Farewell> farewell_of(Token token) const {
    return find<Farewell>(key("farewell", token));
  }

  /// What the job that began with generation `founded` trains, as lines of text.
  void describe(std::uint64_t founded, const std::string& lines) const {
    store_->set(key("description", founded), lines);
  }
  [[nodiscard]] std::string description(std::uint64_t founded) const {
    return store_->find(key("description", founded)).value_or("");
  }

 private:
  static constexpr int version = 1;

  static std::string key(const char* kind, std::uint64_t number) {
    return cat("gradsync/members-v", version, "/", kind, "/", number);
  }
  static std::string key(const char* kind, std::uint64_t number, std::uint64_t item) {
    return cat(key(kind, number), "/", item);
  }

  template <class Record>
  [[nodiscard]] std::optional<Record> find(const std::string& name) const {
    const std::optional<std::string> text = store_->find(name);
    return text ? std::optional(decode<Record>(*text)) : std::nullopt;
  }

  std::shared_ptr<KeyStore> store_;
};

/// Makes calls to `JobKeys` on a thread, so that a store which is cut off cannot hang a rank.
class JobStore {
 public:
  JobStore(std::shared_ptr<KeyStore> store, WaitOptions wait)
      : keys_(std::move(store)), wait_(std::move(wait)) {}

  /// Starts `call(keys)`, which must own what it refers to.
  template <class Call>
  auto start(Call call) {
    return calls_.ask([keys = keys_, call = std::move(call)]() mutable { return call(keys); });
  }

  /// Runs it. Throws `MembershipError` if the store fails, or does not answer by the deadline.
  template <class Call>
  auto ask(Call call) {
    auto answer = start(std::move(call));
    const Seconds patience = std::max(wait_.deadline, Seconds(5));
    for (const auto began = Clock::now();
         answer.wait_for(Seconds(0.05)) != std::future_status::ready;) {
      if (Clock::now() - began > patience)
        fail(cat("it gave no answer for ", patience.count(), " s"));
      throw_if_interrupted();
    }
    try {
      return answer.get();
    } catch (const MembershipError&) {
      throw;
    } catch (const std::exception& error) {
      fail(error.what());
    }
  }

  void warn(const std::string& message) const { Watch(wait_).warn(message); }

  /// Between two looks at the store, in a wait that began at `began`.
  void pause(Clock::time_point began) const {
    std::this_thread::sleep_for(
        std::clamp(Seconds(Clock::now() - began) / 8, Seconds(0.001), Seconds(0.02)));
    throw_if_interrupted();
  }

 private:
  void throw_if_interrupted() const {
    if (wait_.interrupted && wait_.interrupted()) throw AbortedError("the wait was interrupted.");
  }

  [[noreturn]] static void fail(const std::string& cause) {
    throw MembershipError(
        cat("the store in which the job's ranks agree is out of reach, so this "
            "rank stops. Either it is cut off, or the store has ended: run that "
            "outside every rank. The cause: ",
            cause));
  }

  StoreThread calls_;
  JobKeys keys_;
  WaitOptions wait_;
};

}  // namespace gradsync::detail::elastic
