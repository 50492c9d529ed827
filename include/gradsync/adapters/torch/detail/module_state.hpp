#pragma once

// Collectives on a module's tensors, on a reducer's channel between its steps. Unlike `BufferSync`
// they take the tensors anew in each call, because PyTorch code replaces and resizes them freely.

#include <ATen/ops/empty.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "gradsync/adapters/torch/detail/tensor.hpp"
#include "gradsync/core/report.hpp"
#include "gradsync/detail/buffers/buffer_sums.hpp"
#include "gradsync/detail/comm/agreement.hpp"
#include "gradsync/detail/comm/staging.hpp"

namespace gradsync::detail::autograd {

struct NamedTensor {
  std::string name;
  at::Tensor tensor;
  BufferRule rule = BufferRule::broadcast;
  /// The user has named no rule for it. If the ranks differ in its shape, it is left alone.
  bool by_default = false;
};

/// Runs `work` on the channel's stream, in between what is on PyTorch's stream and what will be.
inline void on_channel(Channel& channel, at::Device device, const std::function<void()>& work) {
  const Stream ours = current_stream(device);
  channel.device().order(ours, channel.stream());
  work();
  channel.device().order(channel.stream(), ours);
}

/// The tensors' names, shapes, types and rules. It borrows them.
inline Manifest manifest_of_tensors(std::span<const NamedTensor> tensors) {
  Manifest manifest;
  for (const auto& [name, tensor, rule, by_default] : tensors) {
    Hash hash;
    hash.add(name).add(static_cast<std::uint64_t>(tensor.scalar_type()));
    for (const std::int64_t extent : tensor.sizes()) hash.add(static_cast<std::uint64_t>(extent));
    manifest.hashes.push_back(hash.add(static_cast<std::uint64_t>(rule)).value());
  }
  manifest.describe = [tensors](std::size_t i) {
    const auto& [name, tensor, rule, by_default] = tensors[i];
    return Manifest::Entry{
        cat(quote(name), " ", shape_text(tensor.sizes().vec()), " ",
            c10::toString(tensor.scalar_type()), " with the rule ", name_of(rule)),
        name};
  };
  return manifest;
}

/// Throws a `MismatchError` on every rank unless all have the same manifest.
inline void require_alike(Channel& channel, std::span<const NamedTensor> tensors) {
  require_same(channel, manifest_of_tensors(tensors));
}

inline std::uint64_t fingerprint_of(std::span<const NamedTensor> tensors) {
  return tensors.empty() ? 0 : manifest_of_tensors(tensors).hash();
}

/// Collective: leaves out the tensors under the default rule that not every rank has in one shape,
/// and puts the rest of those in rank 0's order. Throws `MismatchError` if the others differ.
inline std::vector<NamedTensor> common_tensors(Channel& channel, std::vector<NamedTensor> mine) {
  const std::vector<std::uint64_t> hashes = manifest_of_tensors(mine).hashes;
  std::vector<NamedTensor> common;
  std::unordered_map<std::uint64_t, std::size_t> optional;
  std::vector<std::uint64_t> first;
  for (std::size_t i = 0; i < mine.size(); ++i) {
    if (!mine[i].by_default) {
      common.push_back(std::move(mine[i]));
    } else if (optional.emplace(hashes[i], i).second && channel.rank() == 0) {
      first.push_back(hashes[i]);
    }
  }
  require_alike(channel, common);
  first.resize(gather(channel, first.size()).front());
  if (first.empty()) return common;
  channel.combine_bits(first);
  std::vector<std::uint64_t> lacking(first.size());
  for (std::size_t i = 0; i < first.size(); ++i) lacking[i] = optional.contains(first[i]) ? 0 : 1;
  channel.combine_bits(lacking);
  for (std::size_t i = 0; i < first.size(); ++i) {
    if (lacking[i] == 0) common.push_back(std::move(mine[optional.at(first[i])]));
  }
  return common;
}

/// Keeps a module's state the same on all ranks.
class ModuleState {
 public:
  ModuleState(Channel& channel, at::Device device) : channel_(channel), device_(device) {}

  /// Collective: copies the root's values, and counts changes from there.
  void broadcast(std::vector<NamedTensor> tensors, int root) {
    if (channel_.size() == 1) return;
    channel_.label({"the broadcast of the module's state", Activity::no_step});
    keep_common(tensors, !all_agree(channel_, fingerprint_of(tensors)));
    copy_from(root, tensors, [](BufferRule /*rule*/) { return true; });
    on_summed(tensors, true, [&] { sums_->remember(); });
  }

  /// Counts changes from these values, unless they are other buffers than before.
  void rebase(std::span<const NamedTensor> buffers) {
    on_summed(buffers, false, [&] { sums_->remember(); });
  }

  /// Collective: copies the root's values. The ranks have found out whether their lists `differ`.
  void copy_common(std::vector<NamedTensor> buffers, int root, bool differ) {
    keep_common(buffers, differ);
    copy_from(root, buffers, [](BufferRule /*rule*/) { return true; });
  }

  /// Collective: applies each buffer's rule after a step whose record has compared the buffers.
  void apply_rules(std::vector<NamedTensor> buffers, const StepReport& step, bool differ) {
    channel_.label({"the module's buffers", step.step});
    keep_common(buffers, differ);
    const int root = first_rank_with_data(step, channel_.size());
    copy_from(root, buffers, [](BufferRule rule) { return rule == BufferRule::broadcast; });
    on_summed(buffers, true, [&] { sums_->reduce(root); });
  }

  /// What `apply_rules` uses on the device.
  [[nodiscard]] Owner memory() const noexcept { return sums_; }

  /// Collective: begins to count changes.
  void track(std::vector<NamedTensor> buffers) {
    if (channel_.size() == 1) return;
    keep_common(buffers, !all_agree(channel_, fingerprint_of(buffers)));
    on_summed(buffers, true, [] {});
  }

 private:
  static constexpr std::size_t most_scratch_bytes = std::size_t{4} << 20U;

  /// Plain copies of the tensors whose own memory the channel cannot use.
  class StagedCopies {
   public:
    explicit StagedCopies(at::Device device) : device_(device) {}

    View view(const at::Tensor& tensor, at::ScalarType type) {
      if (tensor.is_contiguous() && !tensor.is_conj() && tensor.device() == device_ &&
          tensor.scalar_type() == type) {
        return view_of(tensor);
      }
      const at::Tensor plain = at::empty(tensor.sizes(), at::TensorOptions(type).device(device_));
      return view_of(pairs_.emplace_back(tensor, plain.copy_(tensor.detach())).second);
    }

    void write_back() const {
      for (const auto& [tensor, plain] : pairs_) {
        // An expanded tensor cannot be written to, and seldom needs to be.
        if (!tensor.is_non_overlapping_and_dense() && tensor.equal(plain.to(tensor))) continue;
        const c10::InferenceMode mode(tensor.is_inference());
        tensor.variable_data().copy_(plain);
      }
    }

   private:
    at::Device device_;
    std::vector<std::pair<at::Tensor, at::Tensor>> pairs_;
  };

  void keep_common(std::vector<NamedTensor>& tensors, bool differ) {
    if (differ) tensors = common_tensors(channel_, std::move(tensors));
    for (const NamedTensor& one : tensors) require_plain(one.name, one.tensor);
  }

  template <class Wanted>
  void copy_from(int root, std::span<const NamedTensor> tensors, Wanted wanted) {
    StagedCopies staged(device_);
    std::vector<View> views;
    std::size_t bytes = 0;
    for (const auto& [name, tensor, rule, by_default] : tensors) {
      if (!wanted(rule)) continue;
      bytes += views.emplace_back(staged.view(tensor, tensor.scalar_type()).reinterpret(DType::u8))
                   .count;
    }
    if (bytes == 0) return;
    const at::Tensor scratch =
        at::empty({static_cast<std::int64_t>(std::min(bytes, most_scratch_bytes))},
                  at::TensorOptions(at::kByte).device(device_));
    on_channel(channel_, device_,
               [&] { Staging(channel_).broadcast(view_of(scratch), views, root); });
    if (channel_.rank() != root) staged.write_back();
  }

  /// Points `sums_` at the buffers that it is for, and runs `work`. If they are no longer the same
  /// in name or size, that takes a collective call, and their changes count from there.
  template <class Work>
  void on_summed(std::span<const NamedTensor> buffers, bool collective, Work work) {
    StagedCopies staged(device_);
    std::vector<ModuleBuffer> now;
    for (const auto& [name, tensor, rule, by_default] : buffers) {
      if (rule != BufferRule::mean && rule != BufferRule::sum_of_changes) continue;
      const at::ScalarType type = tensor.scalar_type();
      const bool integral = c10::isIntegralType(type, true);
      const View view = staged.view(tensor, integral              ? at::kLong
                                            : floating_type(type) ? type
                                                                  : at::kFloat);
      now.push_back({name, integral ? view.reinterpret(DType::i64) : view, rule});
    }
    if (now.empty()) return;
    const bool same = std::ranges::equal(now, summed_, [](const auto& a, const auto& b) {
      return a.name == b.name && a.values.count == b.values.count &&
             a.values.dtype == b.values.dtype;
    });
    if (!same && !collective) return;
    on_channel(channel_, device_, [&] {
      if (same) {
        std::ranges::move(now, summed_.begin());
      } else {
        summed_ = std::move(now);
        sums_ = std::make_shared<BufferSums>(channel_, summed_);
        sums_->remember();
      }
      work();
    });
    if (collective) staged.write_back();
  }

  Channel& channel_;
  at::Device device_;
  std::vector<ModuleBuffer> summed_;
  std::shared_ptr<BufferSums> sums_;
};

}  // namespace gradsync::detail::autograd
