#pragma once

#include <cmath>
#include <cstring>
#include <gradsync/buffers.hpp>
#include <optional>

#include "support/companions.hpp"

namespace support {

/// One rank of a run in which forward changes a buffer of each dtype under each rule. Integers have
/// any bits, and are judged against 128-bit arithmetic; floats against long double.
class BufferRun {
 public:
  BufferRun(const Connect& connect, std::uint64_t seed, std::vector<Stream> streams)
      : seed_(seed), streams_(std::move(streams)), bench_(connect) {
    Random random(seed);
    for (int rule = 0; rule < 4; ++rule) {
      for (int dtype = 0; dtype < 7; ++dtype) {
        const View values = bench_.allocate(random.below(12), static_cast<DType>(dtype));
        buffers_.push_back({detail::cat("b", rule, dtype), values, static_cast<BufferRule>(rule)});
      }
    }
    for (std::size_t id = 0; id < buffers_.size(); ++id) {
      before_.push_back(drawn(id));  // the ranks begin apart
      bench_.produce(buffers_[id].values, before_[id][rank()], streams_[0]);
    }
    sync_.emplace(buffers_, connect(), WaitOptions{}, streams_[0]);
  }

  void run(std::size_t steps) {
    for (step_ = 1; step_ <= steps; ++step_) {
      const Stream stream = streams_[step_ % streams_.size()];
      Random random(seed_, step_);
      const std::size_t root = random.below(ranks());
      const bool reset = step_ % 4 == 3;
      Random mine(seed_, step_, rank() + 1);
      for (std::size_t id = 0; id < buffers_.size(); ++id) {
        View& values = buffers_[id].values;
        if (mine.chance(20)) {
          values = bench_.allocate(values.count, values.dtype);
          sync_->rebind(id, values);
        }
        bench_.produce(values, drawn(id)[rank()], stream);
      }
      if (reset) {
        sync_->broadcast(static_cast<int>(root), stream);
      } else {
        sync_->apply(static_cast<int>(root), stream);
      }
      for (std::size_t id = 0; id < buffers_.size(); ++id) judge(id, root, reset, stream);
    }
  }

 private:
  using Wide = __int128_t;

  [[nodiscard]] std::size_t rank() const { return static_cast<std::size_t>(bench_.rank()); }
  [[nodiscard]] std::size_t ranks() const { return static_cast<std::size_t>(bench_.size()); }

  /// What forward leaves in a buffer in this step, on each rank.
  [[nodiscard]] std::vector<Numbers> drawn(std::size_t id) const {
    const View view = buffers_[id].values;
    std::vector<Numbers> all;
    for (std::size_t r = 0; r < ranks(); ++r) {
      Random random(seed_ + id, step_, r + 100);
      all.emplace_back(view.count, view.dtype);
      if (is_floating(view.dtype) && buffers_[id].rule != BufferRule::broadcast) {
        all.back() = random_numbers(view.count, view.dtype, random.next());
      } else {
        for (std::byte& byte : all.back().bytes) byte = static_cast<std::byte>(random.next());
      }
    }
    return all;
  }

  static Wide integer(const Numbers& numbers, std::size_t i) {
    const auto get = [&](auto value) {
      std::memcpy(&value, &numbers.bytes[i * sizeof(value)], sizeof(value));
      return static_cast<Wide>(value);
    };
    if (numbers.dtype == DType::u8) return get(std::uint8_t{});
    return numbers.dtype == DType::i32 ? get(std::int32_t{}) : get(std::int64_t{});
  }

  [[nodiscard]] bool is_right(std::size_t id, std::size_t root, const std::vector<Numbers>& now,
                              const Numbers& got, std::size_t i) const {
    const bool mean = buffers_[id].rule == BufferRule::mean;
    const auto total = [&](auto element) {
      auto sum = element(now[root]);
      for (std::size_t r = 0; r < ranks(); ++r) {
        if (r != root) sum += mean ? element(now[r]) : element(now[r]) - element(before_[id][r]);
      }
      return sum;
    };
    if (is_floating(got.dtype)) {
      const long double expected =
          total([&](const Numbers& numbers) { return static_cast<long double>(numbers[i]); }) /
          (mean ? ranks() : 1);
      return std::abs(got[i] - expected) <= (1.001 * half_ulp(got.dtype) * std::abs(expected)) +
                                                (got.dtype == DType::f16 ? 0x1p-24 : 1e-12);
    }
    const Wide sum = total([&](const Numbers& numbers) { return integer(numbers, i); });
    if (!mean) return (sum - integer(got, i)) % (Wide{1} << (8 * size_of(got.dtype))) == 0;
    const auto count = static_cast<Wide>(ranks());
    const Wide twice_off = 2 * ((integer(got, i) * count) - sum);
    return -count < twice_off && twice_off <= count;
  }

  void judge(std::size_t id, std::size_t root, bool reset, Stream stream) {
    const ModuleBuffer& buffer = buffers_[id];
    INFO("seed ", seed_, ", step ", step_, ", rank ", rank(), " of ", ranks(), ", ", buffer.name);
    const std::vector<Numbers> now = drawn(id);
    const Numbers got = bench_.read(buffer.values, stream);
    if (buffer.rule == BufferRule::local) {
      CHECK((got.bytes == now[rank()].bytes));
      return;
    }
    CHECK(bench_.same_on_all_ranks(got));
    if (reset || buffer.rule == BufferRule::broadcast) {
      CHECK((got.bytes == now[root].bytes));
    } else {
      for (std::size_t i = 0; i < got.count(); ++i) CHECK(is_right(id, root, now, got, i));
    }
    before_[id].assign(ranks(), got);
  }

  std::uint64_t seed_;
  std::vector<Stream> streams_;
  Workbench bench_;
  std::vector<ModuleBuffer> buffers_;
  std::vector<std::vector<Numbers>> before_;  ///< By buffer, then by rank.
  std::optional<BufferSync> sync_;
  std::size_t step_ = 0;
};

}  // namespace support
