#pragma once

#include <ATen/ops/empty.h>
#include <c10/core/Event.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "gradsync/adapters/torch/detail/parameter_table.hpp"
#include "gradsync/detail/util/hash.hpp"

namespace gradsync::detail::autograd {

/// Cuts a module's parameters into shares of about equal size, and takes a digest of one at a time.
/// On the CPU that is a hash. On a GPU it is the squared norm, which the host does not wait for.
class ParameterShares {
 public:
  /// Elements of the parameter at `index` in the table.
  struct Piece {
    std::size_t index;
    std::int64_t offset;
    std::int64_t count;
  };

  ParameterShares(ParameterTable& table, at::Device device) : table_(table), device_(device) {
    std::size_t total = 0;
    for (const auto& entry : table.entries()) total += bytes_of(entry.parameter.tensor());
    // A GPU's digest may take some steps to arrive, so it has fewer shares.
    const std::size_t each = std::max(least_bytes, (total / (is_gpu(device) ? 24 : 94)) + 1);
    std::size_t room = 0;
    for (std::size_t index = 0; index < table.entries().size(); ++index) {
      const at::Tensor& tensor = table.entries()[index].parameter.tensor();
      const std::int64_t count = bytes_of(tensor) == 0 ? 0 : tensor.numel();
      for (std::int64_t offset = 0; offset < count;) {
        if (room == 0) {
          shares_.emplace_back();
          room = each;
        }
        const std::size_t size = tensor.itemsize();
        const auto part = std::min(count - offset, static_cast<std::int64_t>((room / size) + 1));
        shares_.back().push_back({index, offset, part});
        offset += part;
        room -= std::min(room, static_cast<std::size_t>(part) * size);
      }
    }
    if (shares_.empty()) shares_.emplace_back();
  }

  [[nodiscard]] std::size_t size() const noexcept { return shares_.size(); }
  [[nodiscard]] std::span<const Piece> operator[](std::size_t share) const {
    return shares_[share];
  }

  /// Begins a digest of the values that the share has at this point of the current stream.
  void sample(std::size_t share, Device& kernels) {
    views_.clear();
    for (const Piece& piece : shares_[share]) {
      const at::Tensor& tensor = table_.entries()[piece.index].parameter.tensor();
      if (!has(tensor, piece) || !tensor.is_non_overlapping_and_dense()) continue;
      const View all = view_of(tensor);
      const std::size_t parts = tensor.itemsize() / size_of(all.dtype);
      if (is_gpu(device_) && all.dtype == DType::u8) continue;
      views_.push_back(all.slice(static_cast<std::size_t>(piece.offset) * parts,
                                 static_cast<std::size_t>(piece.count) * parts));
    }
    if (is_gpu(device_)) return sample_on_gpu(kernels);
    Hash hash;
    for (const View& view : views_) hash.add(hash_of(view.data, view.bytes()));
    digest_ = hash.value();
  }

  /// The last sample's digest, if it has arrived.
  [[nodiscard]] std::optional<std::uint64_t> digest() const {
    if (!arrived_) return digest_;
    if (!arrived_->query()) return std::nullopt;
    return same_bits<std::uint64_t>(*on_host_.const_data_ptr<double>());
  }

  /// A copy of each piece, whatever its order in memory. One that is not there is empty.
  [[nodiscard]] std::vector<at::Tensor> copy(std::size_t share) const {
    // These operations are not the model's, so the user's dispatch modes must not see them.
    const c10::impl::ExcludeDispatchKeyGuard no_modes(c10::python_ks);
    std::vector<at::Tensor> copies;
    for (const Piece& piece : shares_[share]) {
      const at::Tensor& tensor = table_.entries()[piece.index].parameter.tensor();
      copies.push_back(
          has(tensor, piece)
              ? tensor.variable_data().reshape(-1).narrow(0, piece.offset, piece.count).clone()
              : at::empty({0}));
    }
    return copies;
  }

  /// Of such a copy. It waits for the device.
  [[nodiscard]] static std::uint64_t hash(const at::Tensor& copy) {
    const at::Tensor values = copy.cpu();
    return hash_of(values.const_data_ptr(), values.nbytes());
  }

 private:
  static constexpr std::size_t least_bytes = std::size_t{128} << 10U;

  [[nodiscard]] std::size_t bytes_of(const at::Tensor& tensor) const {
    return is_plain(tensor) && tensor.device() == device_ ? tensor.nbytes() : 0;
  }

  /// A parameter may have been offloaded, or have got another size.
  [[nodiscard]] bool has(const at::Tensor& tensor, const Piece& piece) const {
    return bytes_of(tensor) > 0 && tensor.storage().nbytes() > 0 &&
           piece.offset + piece.count <= tensor.numel();
  }

  /// Several hashes take the words in turns, since one would wait for each multiplication.
  static std::uint64_t hash_of(const void* data, std::size_t bytes) noexcept {
    constexpr std::size_t lanes = 8;
    std::array<Hash, lanes> hashes;
    std::array<std::uint64_t, lanes> words{};
    const auto* next = static_cast<const char*>(data);
    for (; bytes >= sizeof(words); bytes -= sizeof(words), next += sizeof(words)) {
      std::memcpy(words.data(), next, sizeof(words));
#pragma GCC unroll 8
      for (std::size_t lane = 0; lane < lanes; ++lane) hashes[lane].add(words[lane]);
    }
    Hash all;
    for (const Hash& hash : hashes) all.add(hash.value());
    return all.add(std::string_view(next, bytes)).value();
  }

  void sample_on_gpu(Device& kernels) {
    const c10::InferenceMode ordinary(false);
    const c10::Stream stream = c10::impl::VirtualGuardImpl(device_.type()).getStream(device_);
    if (arrived_) {
      arrived_->block(stream);  // the last sample used the same memory
    } else {
      on_device_ = at::empty({1}, at::TensorOptions(at::kDouble).device(device_));
      on_host_ = at::empty({1}, at::TensorOptions(at::kDouble).pinned_memory(true));
      arrived_.emplace(device_.type());
    }
    kernels.measure(views_, 1, on_device_.mutable_data_ptr<double>(), current_stream(device_));
    on_host_.copy_(on_device_, /*non_blocking=*/true);
    arrived_->record(stream);
  }

  ParameterTable& table_;
  at::Device device_;
  std::vector<std::vector<Piece>> shares_;
  std::vector<View> views_;
  std::uint64_t digest_ = 0;
  at::Tensor on_device_;
  at::Tensor on_host_;
  std::optional<c10::Event> arrived_;
};

}  // namespace gradsync::detail::autograd
