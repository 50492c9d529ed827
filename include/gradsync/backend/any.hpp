#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "gradsync/backend/detail/departure.hpp"
#include "gradsync/backend/detail/traffic.hpp"
#include "gradsync/core/backend.hpp"
#include "gradsync/core/host_level.hpp"

namespace gradsync {
namespace detail {

class ErasedBackend {
 public:
  ErasedBackend() = default;
  ErasedBackend(const ErasedBackend&) = delete;
  ErasedBackend& operator=(const ErasedBackend&) = delete;
  virtual ~ErasedBackend() = default;
  virtual int rank() = 0;
  virtual int size() = 0;
  virtual Device& device() = 0;
  virtual Stream stream() = 0;
  virtual bool moves_slices() = 0;
  virtual bool sums_subgroups() = 0;
  virtual std::size_t total_bytes_sent() = 0;
  virtual void open(Watch& watch) = 0;
  virtual Buffer allocate(std::size_t bytes, Watch& watch) = 0;
  virtual void all_reduce(std::span<const View> views, double scale, Watch& watch) = 0;
  virtual void all_reduce_among(std::span<const int> ranks, std::span<const View> views,
                                double scale, Watch& watch) = 0;
  virtual void reduce_scatter(View view, Bounds bounds, double scale, Watch& watch) = 0;
  virtual void all_gather(View view, Bounds bounds, Watch& watch) = 0;
  virtual void all_to_all(ConstView send, Bounds bounds, View receive, Watch& watch) = 0;
  virtual void broadcast(View view, int root, Watch& watch) = 0;
  virtual void combine_bits(std::span<std::uint64_t> words, Watch& watch) = 0;
  virtual void poll() = 0;
  virtual void check(Watch& watch) = 0;
  virtual void drain(Watch& watch) = 0;
  virtual std::vector<int> roll_call() = 0;
  virtual void abort(std::string_view reason) noexcept = 0;
  virtual void abort(const Departure& departure) noexcept = 0;
  virtual HostLevel* host_level() = 0;
  virtual bool slices_subgroups() = 0;
  virtual void run_among(const SubgroupCall& call, Watch& watch) = 0;
};

/// Gives a backend's missing optional members their defaults.
template <class B>
class BackendModel final : public ErasedBackend {
 public:
  explicit BackendModel(B backend) : backend_(std::move(backend)) {}

  int rank() override { return backend_.rank(); }
  int size() override { return backend_.size(); }
  Device& device() override { return backend_.device(); }
  Stream stream() override {
    if constexpr (requires { backend_.stream(); })
      return backend_.stream();
    else
      return {};
  }
  bool moves_slices() override { return detail::moves_slices(backend_); }
  bool sums_subgroups() override { return detail::sums_subgroups(backend_); }
  std::size_t total_bytes_sent() override {
    if constexpr (CountsBytes<B>)
      return backend_.total_bytes_sent();
    else
      return direct_bytes_;
  }
  void open(Watch& watch) override {
    if constexpr (requires { backend_.open(watch); }) backend_.open(watch);
  }
  Buffer allocate(std::size_t bytes, Watch& watch) override {
    if constexpr (requires { backend_.allocate(bytes, watch); }) {
      return backend_.allocate(bytes, watch);
    } else {
      return device().allocate(bytes);
    }
  }
  void all_reduce(std::span<const View> views, double scale, Watch& watch) override {
    backend_.all_reduce(views, scale, watch);
    direct_bytes_ += sent_by_all_reduce(total_bytes(views), size());
  }
  void all_reduce_among(std::span<const int> ranks, std::span<const View> views, double scale,
                        Watch& watch) override {
    if constexpr (SubgroupBackend<B>)
      backend_.all_reduce_among(ranks, views, scale, watch);
    else
      throw UsageError(
          "this backend has no all_reduce_among. A wrapper around backend::Any must "
          "forward sums_subgroups too.");
    direct_bytes_ += sent_by_all_reduce(total_bytes(views), static_cast<int>(ranks.size()));
  }
  void reduce_scatter(View view, Bounds bounds, double scale, Watch& watch) override {
    if constexpr (SlicingBackend<B>)
      backend_.reduce_scatter(view, bounds, scale, watch);
    else
      refuse();
    direct_bytes_ += sent_to_owners(view, bounds, rank());
  }
  void all_gather(View view, Bounds bounds, Watch& watch) override {
    if constexpr (SlicingBackend<B>)
      backend_.all_gather(view, bounds, watch);
    else
      refuse();
    direct_bytes_ += sent_to_each_peer(slice_of(view, bounds, rank()), size());
  }
  void all_to_all(ConstView send, Bounds bounds, View receive, Watch& watch) override {
    if constexpr (SlicingBackend<B>)
      backend_.all_to_all(send, bounds, receive, watch);
    else
      refuse();
    direct_bytes_ += sent_to_owners(send, bounds, rank());
  }
  void broadcast(View view, int root, Watch& watch) override {
    backend_.broadcast(view, root, watch);
    if (rank() == root) direct_bytes_ += sent_to_each_peer(view, size());
  }
  void combine_bits(std::span<std::uint64_t> words, Watch& watch) override {
    backend_.combine_bits(words, watch);
  }
  void poll() override {
    if constexpr (requires { backend_.poll(); }) backend_.poll();
  }
  void check(Watch& watch) override {
    if constexpr (requires { backend_.check(watch); }) backend_.check(watch);
  }
  void drain(Watch& watch) override {
    if constexpr (requires { backend_.drain(watch); }) backend_.drain(watch);
  }
  std::vector<int> roll_call() override {
    if constexpr (requires { backend_.roll_call(); })
      return backend_.roll_call();
    else
      return {};
  }
  void abort(std::string_view reason) noexcept override { backend_.abort(reason); }
  void abort(const Departure& departure) noexcept override { pass_on(backend_, departure); }
  HostLevel* host_level() override {
    // What goes this way is not in `direct_bytes_`.
    if constexpr (CountsBytes<B> && requires { backend_.host_level(); })
      return backend_.host_level();
    else
      return nullptr;
  }
  bool slices_subgroups() override { return detail::slices_subgroups(backend_); }
  void run_among(const SubgroupCall& call, Watch& watch) override {
    if constexpr (requires { backend_.run_among(call, watch); }) backend_.run_among(call, watch);
  }

 private:
  [[noreturn]] static void refuse() {
    throw UsageError("this backend has no reduce_scatter, all_gather and all_to_all.");
  }

  B backend_;
  std::size_t direct_bytes_ = 0;  ///< Stands in for a count of the backend's own.
};

}  // namespace detail

namespace backend {

/// Any backend, chosen at run time. It has every optional member, and keeps every capability.
class Any {
 public:
  template <class B>
    requires(!std::same_as<B, Any> && CollectiveBackend<B>)
  Any(B backend) : self_(std::make_unique<detail::BackendModel<B>>(std::move(backend))) {}

  [[nodiscard]] int rank() const { return self_->rank(); }
  [[nodiscard]] int size() const { return self_->size(); }
  [[nodiscard]] Device& device() const { return self_->device(); }
  [[nodiscard]] Stream stream() const { return self_->stream(); }
  /// Whether the backend inside is a `SlicingBackend`, and whether it is a `SubgroupBackend`.
  [[nodiscard]] bool moves_slices() const { return self_->moves_slices(); }
  [[nodiscard]] bool sums_subgroups() const { return self_->sums_subgroups(); }
  [[nodiscard]] std::size_t total_bytes_sent() const { return self_->total_bytes_sent(); }

  void open(Watch& watch) { self_->open(watch); }
  Buffer allocate(std::size_t bytes, Watch& watch) { return self_->allocate(bytes, watch); }
  void all_reduce(std::span<const View> views, double scale, Watch& watch) {
    self_->all_reduce(views, scale, watch);
  }
  void all_reduce_among(std::span<const int> ranks, std::span<const View> views, double scale,
                        Watch& watch) {
    self_->all_reduce_among(ranks, views, scale, watch);
  }
  void reduce_scatter(View view, Bounds bounds, double scale, Watch& watch) {
    self_->reduce_scatter(view, bounds, scale, watch);
  }
  void all_gather(View view, Bounds bounds, Watch& watch) {
    self_->all_gather(view, bounds, watch);
  }
  void all_to_all(ConstView send, Bounds bounds, View receive, Watch& watch) {
    self_->all_to_all(send, bounds, receive, watch);
  }
  void broadcast(View view, int root, Watch& watch) { self_->broadcast(view, root, watch); }
  void combine_bits(std::span<std::uint64_t> words, Watch& watch) {
    self_->combine_bits(words, watch);
  }
  void poll() { self_->poll(); }
  void check(Watch& watch) { self_->check(watch); }
  void drain(Watch& watch) { self_->drain(watch); }
  std::vector<int> roll_call() { return self_->roll_call(); }
  void abort(std::string_view reason) noexcept { self_->abort(reason); }

  // For gradsync's own backends and the reducer
  void abort(const detail::Departure& departure) noexcept { self_->abort(departure); }
  [[nodiscard]] detail::HostLevel* host_level() { return self_->host_level(); }
  [[nodiscard]] bool slices_subgroups() const { return self_->slices_subgroups(); }
  void run_among(const detail::SubgroupCall& call, Watch& watch) { self_->run_among(call, watch); }

 private:
  std::unique_ptr<detail::ErasedBackend> self_;
};

static_assert(SlicingBackend<Any> && SubgroupBackend<Any>);

}  // namespace backend
}  // namespace gradsync
