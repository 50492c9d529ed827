#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <functional>
#include <future>
#include <memory>
#include <numeric>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "gradsync/backend/detail/c10d/dissemination.hpp"
#include "gradsync/backend/detail/c10d/rendezvous.hpp"

namespace gradsync::detail {

/// The private c10d groups of one channel, and waits on their work that end with a typed error.
class C10dGroups {
 public:
  using Group = c10::intrusive_ptr<c10d::Backend>;
  using Connect = std::function<Group(const Rendezvous::Store& store, int rank, int size,
                                      std::chrono::milliseconds timeout)>;

  C10dGroups(Rendezvous::Store store, int rank, int size, Connect connect)
      : rendezvous_(std::move(store), rank),
        connect_(std::move(connect)),
        rank_(rank),
        everyone_(static_cast<std::size_t>(size)) {
    std::iota(everyone_.begin(), everyone_.end(), 0);
  }
  C10dGroups(const C10dGroups&) = delete;
  C10dGroups& operator=(const C10dGroups&) = delete;

  ~C10dGroups() {
    // Pending work cannot be cancelled, and a group's destructor would wait for it.
    if (pending_) {
      for (auto& entry : connected_) (void)entry.second.release();
      // NOLINTNEXTLINE(bugprone-unused-return-value): its thread may be waiting in a group.
      (void)dissemination_.release();
    }
  }

  [[nodiscard]] std::span<const int> everyone() const noexcept { return everyone_; }

  /// Another set of groups with the same ranks, not yet open.
  [[nodiscard]] std::unique_ptr<C10dGroups> duplicate() const {
    return std::make_unique<C10dGroups>(rendezvous_.store(), rank_, size(), connect_);
  }

  void open(Watch& watch) {
    translated([&] { rendezvous_.claim(size(), [&] { poll(watch); }); });
    (void)group(everyone_, watch);
  }

  /// The group of these ranks, which connect when they first ask for it.
  c10d::Backend& group(std::span<const int> ranks, Watch& watch) {
    const auto known = std::ranges::find_if(
        connected_, [&](const auto& entry) { return std::ranges::equal(entry.first, ranks); });
    if (known != connected_.end()) return *known->second;

    const std::string name =
        ranks.size() == everyone_.size()
            ? "all"
            : list(ranks.size(), ranks.size(), [&](std::size_t i) { return cat(ranks[i]); });
    Group made;
    translated([&] {
      // Connecting cannot be interrupted, so it starts only when everyone is known to be there.
      if (name != "all") rendezvous_.meet("here/" + name, ranks, [&] { poll(watch); });
      // The margin lets the deadline end a wait before the group's own timeout does.
      const Seconds timeout = std::min(watch.options().deadline, Seconds(2e6)) + Seconds(10);
      made = connect_(c10::make_intrusive<c10d::PrefixStore>(cat(rendezvous_.prefix(), "/", name),
                                                             rendezvous_.store()),
                      static_cast<int>(std::ranges::find(ranks, rank_) - ranks.begin()),
                      static_cast<int>(ranks.size()),
                      std::chrono::duration_cast<std::chrono::milliseconds>(timeout));
    });
    if (!made) throw UsageError("the function that connects a c10d group returned none.");
    return *connected_.emplace_back(std::vector<int>(ranks.begin(), ranks.end()), made).second;
  }

  /// Starts work with `start()`, and waits for it.
  template <class Start>
  void run(Watch& watch, Start start) {
    c10::intrusive_ptr<c10::ivalue::Future> result;
    translated([&] { result = start()->getFuture(); });
    // `Work::wait` with a timeout throws each time that passes, and may close the connections.
    const auto done = std::make_shared<std::promise<void>>();
    const std::future<void> completion = done->get_future();
    result->addCallback([done](c10::ivalue::Future& /*result*/) { done->set_value(); });
    await(watch,
          [&](Seconds limit) { return completion.wait_for(limit) == std::future_status::ready; });
    if (result->hasError()) disconnected(result->tryRetrieveErrorMessage());
  }

  /// ORs `words` over all ranks, in ceil(log2 N) rounds.
  void disseminate(std::span<std::uint64_t> words, Watch& watch) {
    if (pending_) throw AbortedError("this rank gave up");
    c10d::Backend& all = group(everyone_, watch);
    if (!dissemination_) dissemination_ = std::make_unique<Dissemination>();
    translated([&] { dissemination_->start(all, words); });
    await(watch, [&](Seconds limit) { return dissemination_->wait_for(limit); });
    if (const auto& failure = dissemination_->failure()) disconnected(*failure);
    std::ranges::copy(dissemination_->result(), words.begin());
  }

  /// Throws if a peer has left a notice. Short waits, which are nearly all, do not ask the store.
  void check_notice() {
    if (Clock::now() - polled_ < Seconds(0.2)) return;
    polled_ = Clock::now();
    if (const auto notice = rendezvous_.read(Seconds(0.02))) throw_for(*notice);
  }

  void abort(std::string_view reason) noexcept {
    rendezvous_.post(Rendezvous::Notice::left, reason);
  }

  std::vector<int> roll_call() {
    rendezvous_.post(Rendezvous::Notice::timed_out);
    return rendezvous_.roll_call(size());
  }

 private:
  [[nodiscard]] int size() const noexcept { return static_cast<int>(everyone_.size()); }

  template <class Call>
  static void translated(Call call) {
    try {
      call();
    } catch (const Error&) {
      throw;
    } catch (const c10::Error& error) {
      throw BackendError(cat("c10d failed: ", error.what_without_backtrace()));
    } catch (const std::exception& error) {
      throw BackendError(cat("c10d failed: ", error.what()));
    }
  }

  template <class EndsWithin>
  void await(Watch& watch, EndsWithin ends_within) {
    pending_ = true;
    polled_ = Clock::now();
    while (!ends_within(Seconds(0.02))) poll(watch);
    pending_ = false;
  }

  void poll(Watch& watch) {
    watch.check();
    check_notice();
  }

  [[noreturn]] void disconnected(const std::string& cause) {
    rendezvous_.post(Rendezvous::Notice::disconnected, cause);
    (void)rendezvous_.read(Seconds(0.25));  // it may have been asked before the notice was left
    throw_for(rendezvous_.read(Seconds(0.25))
                  .value_or(Rendezvous::Notice{Rendezvous::Notice::disconnected, rank_, cause}));
  }

  [[noreturn]] void throw_for(const Rendezvous::Notice& notice) {
    if (notice.kind == Rendezvous::Notice::timed_out) {
      throw TimeoutError("the deadline passed on a peer");
    }
    if (notice.kind == Rendezvous::Notice::left) {
      throw PeerError(cat("rank ", notice.rank, " left: ", notice.reason),
                      {.ranks = {notice.rank}});
    }
    const std::vector<int> gone = rendezvous_.roll_call(size());
    throw PeerError(cat(gone.empty() ? "a rank" : rank_list(gone),
                        " went away without a word. Look at that side's log. Rank ", notice.rank,
                        " saw: ", notice.reason),
                    {.ranks = gone});
  }

  Rendezvous rendezvous_;
  Connect connect_;
  int rank_;
  std::vector<int> everyone_;
  std::vector<std::pair<std::vector<int>, Group>> connected_;
  std::unique_ptr<Dissemination> dissemination_;
  Clock::time_point polled_ = Clock::now();
  bool pending_ = false;
};

}  // namespace gradsync::detail
