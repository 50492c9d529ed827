#pragma once

#include <ATen/ops/view_as_real.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "gradsync/adapters/torch/detail/module_state.hpp"
#include "gradsync/adapters/torch/detail/parameter_shares.hpp"

namespace gradsync::detail::autograd {

/// Compares a share's values across the ranks, piece by piece, once their digests have differed.
/// Its calls are collective, and wait for the device.
///
/// An edit that each rank undoes by arithmetic, as in `p += e; p -= e`, leaves rounding errors that
/// add up like a random walk. Those are no drift. The allowance is that of fp32 for every type,
/// since 16-bit replicas that round differently do come apart.
class ShareComparison {
 public:
  /// `values` has a tensor for each piece, or is empty on a rank that is left out.
  ShareComparison(Channel& channel, at::Device device, std::size_t pieces,
                  std::span<const at::Tensor> values, std::uint64_t step)
      : channel_(channel), labels_(pieces), apart_(pieces) {
    for (std::size_t i = 0; i < values.size(); ++i) labels_[i] = ParameterShares::hash(values[i]);
    compare_labels();
    same_bits_ = !any_apart();
    if (same_bits_) return;

    const auto present = gather(channel, values.empty() ? 0 : 1);
    const auto root = static_cast<int>(std::ranges::find(present, 1U) - present.begin());
    for (std::size_t i = 0; i < pieces; ++i) {
      if (!apart_[i]) continue;
      const at::Tensor mine = values.empty() ? at::Tensor() : as_floats(values[i]).to(device);
      const at::Tensor reference = copy_from(root, mine, device);
      if (mine.defined() && is_near(mine, reference, step)) labels_[i] = 0;
    }
    compare_labels();
  }

  [[nodiscard]] bool same_bits() const noexcept { return same_bits_; }
  /// Whether the piece differs by more than rounding.
  [[nodiscard]] bool apart(std::size_t piece) const { return apart_[piece]; }
  [[nodiscard]] bool any_apart() const { return std::ranges::count(apart_, true) > 0; }

  /// Which ranks differ from most in a piece that is apart.
  [[nodiscard]] Disagreement outliers(std::size_t piece) const {
    return {channel_, labels_[piece], Disagreement::Reference::majority};
  }

 private:
  void compare_labels() {
    std::vector<std::uint64_t> words(ComparedValues::words_for(labels_.size()));
    const ComparedValues all(words);
    for (std::size_t i = 0; i < labels_.size(); ++i) {
      if (const auto label = labels_[i]) all.put(i, *label);
    }
    channel_.combine_bits(words);
    for (std::size_t i = 0; i < labels_.size(); ++i) apart_[i] = all.differ(i);
  }

  static at::Tensor as_floats(const at::Tensor& values) {
    const at::Tensor real = values.is_complex() ? at::view_as_real(values).flatten() : values;
    return real.to(at::kFloat).nan_to_num(0.0, 0.0, 0.0);
  }

  at::Tensor copy_from(int root, const at::Tensor& mine, at::Device device) {
    const auto counts = gather(channel_, mine.defined() ? mine.nbytes() / sizeof(float) : 0);
    const auto count = static_cast<std::int64_t>(counts[static_cast<std::size_t>(root)]);
    const at::Tensor copy = channel_.rank() == root
                                ? mine
                                : at::zeros({count}, at::TensorOptions(at::kFloat).device(device));
    if (count > 0) {
      on_channel(channel_, device,
                 [&] { channel_.broadcast(view_of(copy).reinterpret(DType::u8), root); });
    }
    return copy.cpu();
  }

  static bool is_near(const at::Tensor& mine, const at::Tensor& reference, std::uint64_t step) {
    if (mine.numel() == 0 || mine.numel() != reference.numel()) return true;  // it is offloaded
    // An edit can be far larger than a parameter that began at zero.
    const double scale = std::max(reference.abs().max().item<double>(), 0.125);
    const double steps = std::sqrt(static_cast<double>(step + 1));
    return mine.cpu().sub(reference).abs().max().item<double>() <=
           8 * std::numeric_limits<float>::epsilon() * scale * steps;
  }

  Channel& channel_;
  std::vector<std::optional<std::uint64_t>> labels_;  ///< Equal for ranks whose values agree.
  std::vector<bool> apart_;
  bool same_bits_ = true;
};

}  // namespace gradsync::detail::autograd
