#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <numeric>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include "gradsync/backend/detail/gloo/dissemination.hpp"
#include "gradsync/backend/detail/gloo/errors.hpp"
#include "gradsync/backend/detail/gloo/notices.hpp"
#include "gradsync/backend/detail/gloo/rendezvous.hpp"
#include "gradsync/backend/detail/local/peer_processes.hpp"
#include "gradsync/detail/util/keep_for_good.hpp"

namespace gradsync::detail {

/// The private Gloo groups of one channel, and waits on their work that end with a typed error.
/// Until they are connected, ranks hear of each other's failures through the store. After that,
/// they do over Gloo, and the store has none of their keys.
class GlooGroups {
 public:
  GlooGroups(GlooLibrary library, int rank, int size)
      : library_(std::move(library)), rank_(rank), everyone_(static_cast<std::size_t>(size)) {
    std::iota(everyone_.begin(), everyone_.end(), 0);
  }
  GlooGroups(const GlooGroups&) = delete;
  GlooGroups& operator=(const GlooGroups&) = delete;

  ~GlooGroups() {
    abort(Departure::destroyed);
    if (!ends_within_) return;
    for (const auto& entry : gloo_->groups) {
      if (notices_) notices_->disconnect(*entry.second);
    }
    // Destroying a thread or a group would wait for the work.
    if (!ends_within_(Seconds(0.5))) keep_for_good(gloo_);
  }

  [[nodiscard]] std::span<const int> everyone() const noexcept { return everyone_; }

  [[nodiscard]] const GlooLibrary& library() const noexcept { return library_; }

  void open(Watch& watch) {
    survive_broken_pipes();
    if (library_.store) rendezvous_.emplace(library_.store, rank_);
    collective([&] {
      if (rendezvous_) meet(watch);
      (void)group(everyone_, watch);
    });
    rendezvous_.reset();
  }

  /// The group of these ranks, which connect when they first ask for it.
  GlooGroup& group(std::span<const int> ranks, Watch& watch) {
    const auto known = std::ranges::find_if(
        gloo_->groups, [&](const auto& entry) { return std::ranges::equal(entry.first, ranks); });
    if (known != gloo_->groups.end()) return *known->second;

    const std::string name =
        ranks.size() == everyone_.size()
            ? "all"
            : list(ranks.size(), ranks.size(), [&](std::size_t i) { return cat(ranks[i]); });
    const auto keys = library_.connector(cat(prefix_, "/", name));
    GlooGroup& made = connect(ranks, keys, watch);
    const std::vector<ProcessId> processes = greet(made, watch);
    if (rendezvous_) processes_ = PeerProcesses(processes, rank_);
    on_worker(watch,
              [keys, store = library_.store, own = rendezvous_ ? rendezvous_->own_key() : ""] {
                try {
                  keys->delete_own_keys();
                  if (!own.empty()) store->erase(own);
                } catch (const std::exception&) {
                  // Not every store can delete.
                }
              });
    return made;
  }

  /// Runs a collective of all ranks.
  template <class Call>
  void collective(Call call) {
    try {
      with_gloo_errors(library_.name, call);
    } catch (const PeerError& error) {
      if (!error.ranks().empty()) departure_ = Departure::from(error);
      throw;
    }
    ++completed_;
  }

  /// Runs `call` as the last part of the last collective, so that a peer which has left after its
  /// own last part does not fail it.
  template <class Call>
  void continue_collective(Call call) {
    --completed_;
    collective(call);
  }

  /// Starts work with `start(worker)`, and waits for it.
  template <class Start>
  void run(Watch& watch, Start start) {
    require_idle();
    const GlooWork work = start(*gloo_->worker);
    await(watch, work.ends_within);
    if (const auto failure = work.failure()) explain(*failure, watch);
  }

  /// ORs `words` over all ranks, in ceil(log2 N) rounds.
  void disseminate(std::span<std::uint64_t> words, Watch& watch) {
    require_idle();
    Dissemination& exchange = gloo_->dissemination;
    exchange.start(group(everyone_, watch), words, *gloo_->worker);
    await_worker(watch);
    if (const auto& failure = exchange.failure()) explain(*failure, watch);
    std::ranges::copy(exchange.result(), words.begin());
  }

  /// Throws if a peer has timed out, or has left without doing its part of this collective.
  void check_notices() {
    if (rendezvous_) rendezvous_->check();
    if (notices_) notices_->check(completed_);
  }

  void abort(std::string_view reason) noexcept {
    departure_ ? leave(departure_->rank, departure_->reason) : leave(rank_, reason);
  }

  /// Tells the peers that `at_fault` is gone.
  void leave(int at_fault, std::string_view reason) noexcept try {
    if (rendezvous_) rendezvous_->leave(at_fault, reason);
    if (notices_) notices_->leave(at_fault, reason, completed_);
  } catch (...) {
    // The peers learn of it when the connections close.
  }

  std::vector<int> roll_call() {
    if (rendezvous_) return rendezvous_->roll_call(size());
    return notices_ ? notices_->roll_call(completed_) : std::vector<int>();
  }

 private:
  /// What work that was given up may still use.
  struct Gloo {
    std::vector<std::pair<std::vector<int>, std::unique_ptr<GlooGroup>>> groups;
    Dissemination dissemination;
    std::optional<Worker> worker;  ///< For Gloo's calls that cannot be polled.
  };

  [[nodiscard]] int size() const noexcept { return static_cast<int>(everyone_.size()); }

  void meet(Watch& watch) {
    if (library_.reads_sign_ins) sign_ins_.emplace(rank_, size());
    const auto read = [&] {
      if (sign_ins_) rendezvous_->read_sign_ins(*sign_ins_, [&] { poll(watch); });
    };
    auto read_at = Clock::now();
    rendezvous_->claim(size(), sign_ins_ ? sign_ins_->own() : "here", [&] {
      poll(watch);
      if (Clock::now() - read_at < Seconds(0.1)) return;
      read();
      read_at = Clock::now();
    });
    read();
    prefix_ = rendezvous_->prefix();
  }

  GlooGroup& connect(std::span<const int> ranks, const std::shared_ptr<GlooConnector>& keys,
                     Watch& watch) {
    struct Connected {
      std::unique_ptr<GlooGroup> group;
      std::unique_ptr<GlooNotices> notices;
    };
    const auto made = std::make_shared<Connected>();
    const auto members = static_cast<int>(ranks.size());
    // The margin lets the deadline end a wait before the group's own timeout does.
    const Seconds timeout = std::min(watch.options().deadline, Seconds(2e6)) + Seconds(10);
    const auto job = [=, first = !notices_,
                      rank = static_cast<int>(std::ranges::find(ranks, rank_) - ranks.begin())] {
      made->group = keys->connect(rank, members,
                                  std::chrono::duration_cast<std::chrono::milliseconds>(timeout));
      if (first) made->notices = std::make_unique<GlooNotices>(*made->group);
    };
    try {
      require_descriptors(members);
      if (!gloo_->worker) gloo_->worker.emplace();
      with_gloo_errors(
          library_.name, [&] { on_worker(watch, job); },
          ". Check that all ranks reach each other over the interface of the group's "
          "Gloo device, which GLOO_SOCKET_IFNAME chooses.");
    } catch (...) {
      keys->cancel();
      // A peer that failed just after it had connected may be the cause.
      if (!ends_within_ && made->group) await_notice(Seconds(1), watch);
      throw;
    }
    if (made->notices) notices_ = std::move(made->notices);
    return *gloo_->groups
                .emplace_back(std::vector<int>(ranks.begin(), ranks.end()), std::move(made->group))
                .second;
  }

  /// Exchanges a message with each member, which shows that all are connected.
  std::vector<ProcessId> greet(GlooGroup& group, Watch& watch) {
    const auto members = static_cast<std::size_t>(group.size());
    const auto out = GlooMemory::zeros(members * sizeof(ProcessId));
    const auto in = GlooMemory::zeros(out.bytes);
    std::fill_n(out.as<ProcessId>(), members, ProcessId::of_this_process());
    const GlooGroup::Sizes sizes(members, sizeof(ProcessId));
    run(watch, [&](Worker& worker) { return group.all_to_all(out, sizes, in, sizes, worker); });
    const auto* ids = in.as<ProcessId>();
    return {ids, ids + members};
  }

  /// `job` must own what it refers to. What it throws is thrown here.
  void on_worker(Watch& watch, std::function<void()> job) {
    require_idle();
    const auto failure = std::make_shared<std::exception_ptr>();
    gloo_->worker->start([failure, job = std::move(job)] {
      try {
        job();
      } catch (const std::exception&) {
        *failure = std::current_exception();
      }
    });
    await_worker(watch);
    if (*failure) std::rethrow_exception(*failure);
  }

  void await_worker(Watch& watch) {
    await(watch, [this](Seconds limit) { return gloo_->worker->wait_for(limit); });
  }

  void await(Watch& watch, std::function<bool(Seconds)> ends_within) {
    ends_within_ = std::move(ends_within);
    for (const auto start = Clock::now(); !ends_within_(Seconds(0.02));) {
      poll(watch);
      processes_.check(start, [&](int rank) { return notices_->heard_from(rank); });
    }
    ends_within_ = nullptr;
  }

  void poll(Watch& watch) {
    watch.check();
    check_notices();
    if (sign_ins_ && !notices_) sign_ins_->check_processes();
  }

  /// After a failure. A peer that was killed leaves no notice, so an interrupt ends the wait.
  void await_notice(Seconds limit, Watch& watch) {
    for (const auto start = Clock::now(); check_notices(), Clock::now() - start < limit;) {
      std::this_thread::sleep_for(std::chrono::milliseconds(20));
      try {
        watch.check();
      } catch (const TimeoutError&) {
        // The failure came first.
      }
    }
  }

  void require_idle() const {
    if (ends_within_) throw AbortedError("this rank gave up");
  }

  /// Throws for work that Gloo has failed, which it does when a connection closes.
  [[noreturn]] void explain(const std::string& cause, Watch& watch) {
    await_notice(Seconds(rendezvous_ ? 1 : 0), watch);
    for (int attempt = 0; attempt < 10; ++attempt) {
      if (const auto peer = notices_->vanished()) {
        throw Departure(*peer, cat("it went away without a word (Connection closed by peer). Look "
                                   "at that side's log. Rank ",
                                   rank_, " saw: ", cause))
            .error();
      }
      await_notice(Seconds(0.05), watch);
    }
    notices_->check(~std::uint64_t{0});
    throw_gloo_error(library_.name, cause);
  }

  GlooLibrary library_;
  int rank_;
  std::vector<int> everyone_;
  std::optional<Rendezvous> rendezvous_;  ///< Until `open` has succeeded.
  std::optional<SignIns> sign_ins_;
  std::string prefix_;
  std::shared_ptr<Gloo> gloo_ = std::make_shared<Gloo>();
  std::unique_ptr<GlooNotices> notices_;
  PeerProcesses processes_;
  std::function<bool(Seconds)> ends_within_;  ///< Waits for the work that is pending, if any is.
  std::optional<Departure> departure_;        ///< What a collective has failed of.
  std::uint64_t completed_ = 0;               ///< Collectives, `open` included.
};

}  // namespace gradsync::detail
