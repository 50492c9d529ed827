#pragma once

// Kills a rank at a chosen collective of a chosen generation.

#include <atomic>
#include <map>
#include <memory>
#include <mutex>

#include "elastic/trainer.hpp"

namespace elastic_test {

struct Fault {
  enum class Moment : std::uint8_t { before, after };

  std::uint64_t generation = 1;
  /// Among the generation's collectives on both its backends. Every rank makes them in one order.
  std::size_t index = 0;
  int victim = 0;
  Moment moment = Moment::before;
  /// With `after`: the ranks that the victim's last message does not reach, so that the collective
  /// fails on them and completes on the others.
  Ranks unreached{};

  [[nodiscard]] std::string text() const {
    return cat("rank ", victim, " dies ", moment == Moment::before ? "before" : "after",
               " collective ", index, " of generation ", generation,
               unreached.empty() ? "" : ", which fails on " + detail::rank_list(unreached));
  }
};

/// Counts one life's collectives, and makes the faults happen to it.
class Injector {
 public:
  Injector(int rank, std::vector<Fault> faults) : rank_(rank), faults_(std::move(faults)) {}

  void run(std::uint64_t generation, const std::function<void()>& collective) {
    const std::size_t index = count(generation, 1);
    const auto fault = std::ranges::find_if(faults_, [&](const Fault& one) {
      return one.generation == generation && one.index == index;
    });
    if (fault == faults_.end()) return collective();
    if (fault->victim == rank_ && fault->moment == Fault::Moment::before) throw Killed();
    collective();
    if (fault->victim == rank_) throw Killed();
    if (std::ranges::count(fault->unreached, rank_) > 0) throw PeerError("a peer has ended");
  }

  /// The collectives that it has begun, before `more` are added.
  std::size_t count(std::uint64_t generation, std::size_t more = 0) {
    const std::scoped_lock lock(mutex_);
    return std::exchange(counts_[generation], counts_[generation] + more);
  }

 private:
  int rank_;
  std::vector<Fault> faults_;
  std::mutex mutex_;
  std::map<std::uint64_t, std::size_t> counts_;
};

class FaultyBackend {
 public:
  FaultyBackend(backend::Any inner, std::uint64_t generation, std::shared_ptr<Injector> injector)
      : inner_(std::move(inner)), generation_(generation), injector_(std::move(injector)) {}

  [[nodiscard]] int rank() const { return inner_.rank(); }
  [[nodiscard]] int size() const { return inner_.size(); }
  [[nodiscard]] Device& device() const { return inner_.device(); }
  void open(Watch& watch) { inner_.open(watch); }
  void abort(std::string_view reason) noexcept { inner_.abort(reason); }
  std::vector<int> roll_call() { return inner_.roll_call(); }

  void all_reduce(std::span<const View> views, double scale, Watch& watch) {
    injector_->run(generation_, [&] { inner_.all_reduce(views, scale, watch); });
  }
  void broadcast(View view, int root, Watch& watch) {
    injector_->run(generation_, [&] { inner_.broadcast(view, root, watch); });
  }
  void combine_bits(std::span<std::uint64_t> words, Watch& watch) {
    injector_->run(generation_, [&] { inner_.combine_bits(words, watch); });
  }

 private:
  backend::Any inner_;
  std::uint64_t generation_;
  std::shared_ptr<Injector> injector_;
};

inline ElasticGroup with_faults(ElasticGroup group, const std::shared_ptr<Injector>& injector) {
  group.transport.connect = [inner = group.transport.connect, injector](const std::string& name,
                                                                        int rank, int size) {
    const std::uint64_t generation = std::stoull(name.substr(name.find_first_of("0123456789")));
    return backend::Any(FaultyBackend(inner(name, rank, size), generation, injector));
  };
  return group;
}

}  // namespace elastic_test
