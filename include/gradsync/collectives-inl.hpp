#pragma once

// The bodies of collectives.hpp, which has the contracts.

#include <algorithm>
#include <cstring>
#include <string_view>

#include "gradsync/collectives.hpp"
#include "gradsync/detail/comm/combination.hpp"
#include "gradsync/detail/reducer/reducer_core.hpp"
#include "gradsync/detail/util/linkage.hpp"

namespace gradsync {
namespace detail {

/// A small collective's exchanges stay within this many words, if the number of ranks allows it.
inline constexpr std::size_t small_collective_words = 8192;

/// Collective: throws `MismatchError` unless all ranks are in the same call. The exchange has one
/// size whatever the call, so no backend sees ranks that disagree about a length.
inline void require_same_call(Channel& channel, std::string_view what, std::size_t length = 0,
                              int root = 0) {
  const std::uint64_t call =
      Hash().add(what).add(length).add(static_cast<std::uint64_t>(root)).value();
  if (all_agree(channel, call)) return;
  const Disagreement found(channel, call);
  std::string mine = cat("a ", what);
  if (what == "broadcast") {
    mine += cat(" of ", length, " bytes from rank ", root);
  } else if (what != "barrier") {
    mine += cat(" of ", length, length == 1 ? " number" : " numbers");
  }
  const std::string first = broadcast_text(channel, found.reference, mine);
  const std::string other = broadcast_text(channel, found.others.front(), mine);
  channel.fail_together(MismatchError(
      cat("rank ", found.reference, " is in ", first, ", but rank ", found.others.front(),
          " is in ", other, ". Every rank must make the same collectives in the same order."),
      {.ranks = found.others}));
}

}  // namespace detail

GRADSYNC_INLINE Collectives::Collectives(backend::Any backend, WaitOptions wait)
    : own_channel_(std::make_unique<backend::Channel>(std::move(backend), std::move(wait))) {}

template <class Work>
void Collectives::on_channel(const char* call, Work work) {
  if (own_channel_) {
    own_channel_->label({call});
    return work(*own_channel_);
  }
  const auto core = core_.lock();
  if (!core) throw UsageError(detail::cat(call, " was called after its reducer was destroyed."));
  const auto lock = core->state().enter(call, detail::Phase::idle);
  core->state().label(call);
  work(core->channel());
}

GRADSYNC_INLINE void Collectives::all_reduce(std::span<double> values, Combine how) {
  const std::string_view name = detail::name_of_combine(how);
  on_channel("all_reduce", [&](backend::Channel& channel) {
    const auto ranks = static_cast<std::size_t>(channel.size());
    const auto rank = static_cast<std::size_t>(channel.rank());
    const std::size_t most = std::max<std::size_t>(detail::small_collective_words / ranks, 1);
    words_.reserve(std::min(most, values.size()) * ranks);
    detail::require_same_call(channel, name, values.size());
    for (std::size_t first = 0; first < values.size(); first += most) {
      const auto part = values.subspan(first, std::min(most, values.size() - first));
      words_.assign(part.size() * ranks, 0);
      for (std::size_t i = 0; i < part.size(); ++i) {
        words_[(i * ranks) + rank] = detail::number_word(part[i]);
      }
      channel.combine_bits(words_);
      for (std::size_t i = 0; i < part.size(); ++i) {
        part[i] = *detail::combine_numbers(std::span(words_).subspan(i * ranks, ranks), how);
      }
    }
  });
}

GRADSYNC_INLINE void Collectives::broadcast(View values, int root) {
  on_channel("broadcast", [&](backend::Channel& channel) {
    if (root < 0 || root >= channel.size()) {
      throw UsageError(
          detail::cat("cannot broadcast from rank ", root, " of ", channel.size(), "."));
    }
    if (values.memory != Memory::host || (values.data == nullptr && values.count > 0)) {
      throw UsageError("broadcast needs host memory. For parameters, use broadcast_parameters.");
    }
    constexpr std::size_t most = detail::small_collective_words * 8;
    const View bytes = values.reinterpret(DType::u8);
    words_.reserve((std::min(most, bytes.count) + 7) / 8);
    detail::require_same_call(channel, "broadcast", bytes.count, root);
    for (std::size_t first = 0; first < bytes.count; first += most) {
      const View part = bytes.slice(first, std::min(most, bytes.count - first));
      words_.assign((part.count + 7) / 8, 0);
      if (channel.rank() == root) std::memcpy(words_.data(), part.data, part.count);
      channel.combine_bits(words_);
      if (channel.rank() != root) std::memcpy(part.data, words_.data(), part.count);
    }
  });
}

GRADSYNC_INLINE void Collectives::barrier() {
  on_channel("barrier",
             [](backend::Channel& channel) { detail::require_same_call(channel, "barrier"); });
}

}  // namespace gradsync
