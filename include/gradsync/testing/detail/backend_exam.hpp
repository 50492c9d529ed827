#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <utility>
#include <vector>

#include "gradsync/testing/detail/examiner.hpp"
#include "gradsync/testing/detail/probe.hpp"

namespace gradsync::detail {

/// One rank's open end of the backend that is being checked, and the rules that need only that.
class BackendExam {
 public:
  BackendExam(backend::Any backend, Seconds deadline, Examiner& examiner)
      : backend_(std::move(backend)), watch_({deadline, 2 * deadline}), examiner_(examiner) {
    backend_.open(watch());
  }

  [[nodiscard]] backend::Any& backend() noexcept { return backend_; }
  Watch& watch() noexcept {
    watch_.restart();
    return watch_;
  }

  /// Memory that holds `numbers`: the backend's own, which is collective, or any of the device's.
  View tensor(const Numbers& numbers, DType dtype, bool backends_own) {
    const std::size_t bytes = std::max<std::size_t>(numbers.size() * size_of(dtype), 1);
    Device& device = backend_.device();
    memory_.push_back(backends_own ? backend_.allocate(bytes, watch()) : device.allocate(bytes));
    const View view(memory_.back().get(), numbers.size(), dtype, device.memory());
    put(device, backend_.stream(), view, numbers);
    return view;
  }

  void control_channel() {
    examiner_.require(backend_.rank() >= 0 && rank() < ranks(), "rank ", backend_.rank(),
                      " is not among ", ranks());
    for (const std::size_t count : {ranks(), ranks() + 3000}) {
      const auto word = [&](std::size_t r, std::size_t i) -> std::uint64_t {
        // The first words show that each rank is there once. In the others the ranks' bits overlap.
        if (i < ranks()) return i == r ? ~std::uint64_t{0} : 0;
        return draw(~std::size_t{0}, r, i) & draw(~std::size_t{0}, r, i, 1);
      };
      std::vector<std::uint64_t> words(count);
      for (std::size_t i = 0; i < count; ++i) words[i] = word(rank(), i);
      backend_.combine_bits(words, watch());
      for (std::size_t i = 0; i < count; ++i) {
        std::uint64_t expected = 0;
        for (std::size_t r = 0; r < ranks(); ++r) expected |= word(r, i);
        examiner_.require(words[i] == expected, "word ", i, " of ", count, " is wrong");
      }
    }
  }

  void all_reduce() {
    for_each_kind([&](DType dtype, bool own) {
      const std::size_t count = dtype == DType::f32 ? 40009 : 331;
      const View all = tensor(pattern(rank(), count), dtype, own);
      // The elements before, between and after the views must be left alone.
      const std::array views{all.slice(1, 1), all.slice(3, 0), all.slice(4, count - 5)};
      backend_.all_reduce(views, 0.25, watch());
      Numbers expected = sum(count, 0.25);
      const Numbers mine = pattern(rank(), count);
      for (const std::size_t i : {0UL, 2UL, 3UL, count - 1}) expected[i] = mine[i];
      compare(all, expected);
    });
  }

  void same_bits() {
    for_each_kind([&](DType dtype, bool own) {
      Numbers numbers(500);
      for (std::size_t i = 0; i < numbers.size(); ++i) {
        numbers[i] = 1000 / static_cast<double>(1 + draw(999, rank(), i));
      }
      const View view = tensor(numbers, dtype, own);
      backend_.all_reduce({&view, 1}, 1.0 / backend_.size(), watch());
      Hash hash;
      examiner_.require(same_on_all_ranks(backend_, watch_, add_numbers(hash, read(view)).value()),
                        "the ranks round differently. Add in one order on all of them");
    });
  }

  void broadcast() {
    for (const int root : {0, backend_.size() - 1}) {
      for (const DType shown :
           {DType::f32, DType::f64, DType::f16, DType::bf16, DType::u8, DType::i32, DType::i64}) {
        examiner_.setting("from rank ", root, " as ", name_of(shown));
        const View view = tensor(pattern(rank(), 77), DType::f64, root == 0);
        backend_.broadcast(view.reinterpret(shown), root, watch());
        compare(view, pattern(static_cast<std::size_t>(root), 77));
      }
    }
  }

  void slices() {
    for_each_kind([&](DType dtype, bool own) {
      for (const std::size_t turn : {0U, 1U, 2U}) slices(turn, dtype, dtype, own);
    });
    // Wires move integers too, though they never add them.
    for (const DType shown : {DType::u8, DType::i32, DType::i64}) {
      examiner_.setting("for fp64 moved as ", name_of(shown));
      for (const std::size_t turn : {0U, 1U}) slices(turn, DType::f64, shown, true);
    }
  }

 private:
  [[nodiscard]] std::size_t rank() const { return static_cast<std::size_t>(backend_.rank()); }
  [[nodiscard]] std::size_t ranks() const { return static_cast<std::size_t>(backend_.size()); }

  // Small whole numbers, from few ranks for each element, so that sums are exact even in bf16.
  [[nodiscard]] Numbers pattern(std::size_t rank, std::size_t count) const {
    Numbers numbers(count);
    for (std::size_t i = 0; i < count; ++i) {
      if ((rank + i) % ranks() < 16) numbers[i] = static_cast<double>(draw(15, rank, i)) - 7;
    }
    return numbers;
  }

  [[nodiscard]] Numbers sum(std::size_t count, double scale) const {
    Numbers total(count);
    for (std::size_t r = 0; r < ranks(); ++r) {
      const Numbers numbers = pattern(r, count);
      for (std::size_t i = 0; i < count; ++i) total[i] += scale * numbers[i];
    }
    return total;
  }

  void for_each_kind(const std::function<void(DType, bool)>& examine) {
    for (const DType dtype : {DType::f32, DType::f64, DType::f16, DType::bf16}) {
      for (const bool own : {true, false}) {
        examiner_.setting("for ", name_of(dtype), " in the ", own ? "backend's" : "caller's",
                          " memory");
        examine(dtype, own);
      }
    }
  }

  Numbers read(ConstView view) {
    backend_.drain(watch());
    return get(backend_.device(), backend_.stream(), view);
  }

  void compare(ConstView view, const Numbers& expected, const char* after = "") {
    const Numbers got = read(view);
    const auto [is, wanted] = std::mismatch(got.begin(), got.end(), expected.begin());
    if (is == got.end()) return;
    examiner_.require(false, after, "element ", is - got.begin(), " of ", got.size(), " is ", *is,
                      " on rank ", rank(), ", but should be ", *wanted);
  }

  /// Equal slices in turn 0. In the others they are unequal, and some are empty.
  [[nodiscard]] std::vector<std::size_t> bounds_of(std::size_t turn, std::size_t unit) const {
    std::vector<std::size_t> bounds{0};
    for (std::size_t r = 0; r < ranks(); ++r) {
      bounds.push_back(bounds.back() + (unit * (turn == 0 ? 24 : (r + turn) % 3 * 13)));
    }
    return bounds;
  }

  void slices(std::size_t turn, DType dtype, DType shown, bool own) {
    const std::vector<std::size_t> bounds = bounds_of(turn, 1);
    const std::vector<std::size_t> shown_bounds = bounds_of(turn, size_of(dtype) / size_of(shown));
    const std::size_t count = bounds.back();
    const auto my_part = [&](const Numbers& numbers) {
      return Numbers(numbers.data() + bounds[rank()], numbers.data() + bounds[rank() + 1]);
    };
    const View view = tensor(pattern(rank(), count), dtype, own);
    const View mine = slice_of(view, bounds, backend_.rank());
    const View rows = tensor(Numbers(26 * ranks()), dtype, own).slice(0, mine.count * ranks());

    backend_.all_to_all(view.reinterpret(shown), shown_bounds, rows.reinterpret(shown), watch());
    for (std::size_t r = 0; r < ranks(); ++r) {
      compare(rows.slice(r * mine.count, mine.count), my_part(pattern(r, count)),
              "after all_to_all ");
    }
    backend_.reduce_scatter(view, bounds, 0.5, watch());
    compare(mine, my_part(sum(count, 0.5)), "after reduce_scatter ");
    backend_.all_gather(view.reinterpret(shown), shown_bounds, watch());
    compare(view, sum(count, 0.5), "after all_gather ");
  }

  std::vector<Buffer> memory_;  // outlives the backend, in case a failed collective touches it
  backend::Any backend_;
  Watch watch_;
  Examiner& examiner_;
};

}  // namespace gradsync::detail
