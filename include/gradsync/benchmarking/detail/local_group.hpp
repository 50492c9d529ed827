#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include "gradsync/benchmarking/detail/group.hpp"
#include "gradsync/channel.hpp"

namespace gradsync::detail::bench {

/// Where MPI does not know the ranks, the baseline is the backend's all-reduce with no reducer.
class ChannelPlatform final : public Platform {
 public:
  explicit ChannelPlatform(backend::Any backend) : channel_(std::move(backend), {}) {}

  [[nodiscard]] std::string_view baseline_name() const override { return "bare all_reduce"; }
  Buffer allocate(std::size_t bytes) override { return channel_.allocate(bytes); }
  void all_reduce(View view) override { channel_.all_reduce({&view, 1}, 1); }

 private:
  backend::Channel channel_;
};

/// The ranks of `run_threads` or `run_processes`.
class LocalGroup final : public Group {
 public:
  explicit LocalGroup(std::function<backend::Any()> duplicate)
      : duplicate_(std::move(duplicate)), channel_(duplicate_(), {}) {}

  [[nodiscard]] int rank() const override { return channel_.rank(); }
  [[nodiscard]] int size() const override { return channel_.size(); }

  /// A rank that slept in a collective wakes late, so all wait for a moment on their common clock.
  void line_up() override {
    const auto now = [] { return Seconds(Clock::now().time_since_epoch()).count(); };
    double start = now() + 300e-6;
    take_largest({&start, 1});
    while (now() < start) std::this_thread::yield();
  }

  void take_largest(std::span<double> values) override {
    const std::size_t count = values.size();
    std::vector<std::uint64_t> words(count * static_cast<std::size_t>(size()));
    for (std::size_t i = 0; i < count; ++i) {
      words[(static_cast<std::size_t>(rank()) * count) + i] =
          std::bit_cast<std::uint64_t>(values[i]);
    }
    channel_.combine_bits(words);
    for (std::size_t i = 0; i < words.size(); ++i) {
      values[i % count] = std::max(values[i % count], std::bit_cast<double>(words[i]));
    }
  }

  void broadcast(View view, int root) override { channel_.broadcast(view, root); }

  backend::Any connect() override { return duplicate_(); }
  std::shared_ptr<Platform> platform() override {
    return std::make_shared<ChannelPlatform>(duplicate_());
  }

 private:
  std::function<backend::Any()> duplicate_;
  backend::Channel channel_;
};

}  // namespace gradsync::detail::bench
