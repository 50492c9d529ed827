#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <string>
#include <utility>
#include <vector>

#include "gradsync/detail/buffers/buffer_sums.hpp"
#include "gradsync/detail/comm/agreement.hpp"
#include "gradsync/detail/comm/staging.hpp"
#include "gradsync/detail/comm/stream_order.hpp"
#include "gradsync/detail/plan/gradient_check.hpp"
#include "gradsync/version.hpp"

namespace gradsync::detail {

/// Checks a module's buffers, and applies their rules. `BufferSync` has the contracts.
class BufferSet {
 public:
  BufferSet(std::vector<ModuleBuffer> buffers, backend::Any backend, WaitOptions wait,
            Stream stream)
      : channel_(std::move(backend), std::move(wait)),
        streams_(channel_.device(), channel_.stream()),
        buffers_(std::move(buffers)),
        scratch_bytes_(agree()),
        scratch_(allocate_together(channel_, scratch_bytes_)),
        sums_(channel_, buffers_),
        staging_(channel_) {
    after(stream, [&] { sums_.remember(); });
  }
  ~BufferSet() {
    if (std::uncaught_exceptions() > exceptions_) {
      channel_.leave("an exception destroyed its BufferSync");
    }
  }

  [[nodiscard]] const Channel& channel() const noexcept { return channel_; }

  void rebind(std::size_t id, View values) {
    channel_.throw_if_failed();
    if (id >= buffers_.size()) {
      throw UsageError(cat("rebind was given buffer ", id, ", but there are only ", buffers_.size(),
                           " buffers."));
    }
    ModuleBuffer& buffer = buffers_[id];
    if (buffer.rule == BufferRule::local) return;
    if (values.count != buffer.values.count || values.dtype != buffer.values.dtype) {
      refuse_buffer(buffer, "had ", size_text(buffer.values), ", but now has ", size_text(values),
                    ". Make it local, or build a new BufferSync on every rank.");
    }
    require_usable(buffer, values);
    moved_ = moved_ || values.data != buffer.values.data;
    buffer.values = values;
  }

  /// With `by_rule` false, every buffer that is not local is broadcast. `agreed` says that the root
  /// follows from a step record.
  void synchronize(int root, Stream stream, bool by_rule, bool agreed = false) {
    channel_.throw_if_failed();
    if (root < 0 || root >= channel_.size()) {
      throw UsageError(cat("there is no root ", root, " among ", channel_.size(), " ranks."));
    }
    if (moved_) require_apart();
    if (scratch_bytes_ == 0) return;
    channel_.label({"the module buffers", step_});
    const std::size_t sent_before = channel_.total_bytes_sent();
    after(stream, [&] {
      // A host's collectives have one queue, so there another call would be taken for this one.
      if (!agreed || channel_.device().memory() == Memory::host) require_same_call(root, by_rule);
      broadcast(root, by_rule);
      if (by_rule) {
        sums_.reduce(root);
      } else {
        sums_.remember();
      }
      bytes_sent_ = channel_.total_bytes_sent() - sent_before;
    });
    if (by_rule) ++step_;
  }

  [[nodiscard]] std::size_t bytes_sent() const noexcept { return bytes_sent_; }

 private:
  static constexpr std::size_t most_scratch_bytes = std::size_t{4} << 20U;

  template <class... Words>
  [[noreturn, gnu::cold]] static void refuse_buffer(const ModuleBuffer& buffer,
                                                    const Words&... words) {
    throw UsageError(cat("the buffer ", quote(buffer.name), " ", words...),
                     {.parameters = {buffer.name}});
  }

  static std::string size_text(ConstView view) {
    return cat(view.count, " ", name_of(view.dtype), " elements");
  }

  static bool travels(const ModuleBuffer& buffer) noexcept {
    return buffer.rule != BufferRule::local && buffer.values.count > 0;
  }

  void require_usable(const ModuleBuffer& buffer, ConstView values) const {
    const std::string obstacle = obstacle_to_using(values, channel_.device().memory());
    if (!obstacle.empty()) refuse_buffer(buffer, "was given ", obstacle, ".");
  }

  void require_apart() {
    const auto address = [](const ModuleBuffer* buffer) {
      return reinterpret_cast<std::uintptr_t>(buffer->values.data);
    };
    std::sort(by_address_.begin(), by_address_.end(),
              [&](const auto* a, const auto* b) { return address(a) < address(b); });
    for (std::size_t i = 1; i < by_address_.size(); ++i) {
      const ModuleBuffer* lower = by_address_[i - 1];
      if (address(lower) + lower->values.bytes() > address(by_address_[i])) {
        refuse_buffer(*lower, "shares memory with ", quote(by_address_[i]->name),
                      ". List a shared buffer once.");
      }
    }
    moved_ = false;
  }

  void check_buffers() {
    std::vector<Parameter> tensors;
    for (const ModuleBuffer& buffer : buffers_) {
      if (buffer.rule > BufferRule::local) refuse_buffer(buffer, "has an unknown rule.");
      const auto count = static_cast<std::int64_t>(travels(buffer) ? buffer.values.count : 0);
      tensors.push_back({buffer.name, {count}, buffer.values.dtype});
    }
    (void)checked_counts(tensors, Memory::host);
    for (const ModuleBuffer& buffer : buffers_) {
      if (!travels(buffer)) continue;
      require_usable(buffer, buffer.values);
      by_address_.push_back(&buffer);
    }
    require_apart();
  }

  /// Collective: checks the buffers, and that all ranks have the same. Returns the scratch's size.
  std::size_t agree() {
    run_or_throw_on_all(channel_, [&] { check_buffers(); });
    require_same(channel_, manifest_of({cat("a BufferSync of gradsync ", GRADSYNC_VERSION)}));
    Manifest manifest;
    manifest.describe = [&](std::size_t id) {
      const ModuleBuffer& buffer = buffers_[id];
      std::string text = cat("buffer ", id, " ", quote(buffer.name), " (", name_of(buffer.rule));
      if (buffer.rule != BufferRule::local) text += ", " + size_text(buffer.values);
      return Manifest::Entry{text + ")", buffer.name};
    };
    std::size_t bytes = 0;
    for (std::size_t id = 0; id < buffers_.size(); ++id) {
      manifest.hashes.push_back(Hash().add(manifest.describe(id).text).value());
      if (travels(buffers_[id])) bytes += buffers_[id].values.bytes();
    }
    require_same(channel_, manifest);
    return std::min(bytes, most_scratch_bytes);
  }

  // Ranks that broadcast from different roots would hang, or drift in silence.
  void require_same_call(int root, bool by_rule) {
    const std::uint64_t call = (static_cast<std::uint64_t>(root) * 2) + (by_rule ? 1 : 0);
    if (all_agree(channel_, call)) return;
    const Disagreement found(channel_, call);
    const std::vector<int>& others = found.others;
    const auto text = [&](int rank) {
      const std::uint64_t made = found.value_of(rank);
      return cat("rank ", rank, " called ", made % 2 == 1 ? "apply" : "broadcast", " with root ",
                 made / 2);
    };
    channel_.fail_together(
        MismatchError(cat("step ", step_, ", the module buffers: ", text(0), ", but ",
                          text(others.front()), ". Make the same call on every rank."),
                      {step_, others}));
  }

  void broadcast(int root, bool by_rule) {
    const View scratch(scratch_.get(), scratch_bytes_, DType::u8, channel_.device().memory());
    views_.clear();
    for (const ModuleBuffer& buffer : buffers_) {
      if (!travels(buffer) || (by_rule && buffer.rule != BufferRule::broadcast)) continue;
      views_.push_back(buffer.values.reinterpret(DType::u8));
    }
    staging_.broadcast(scratch, views_, root);
  }

  /// Runs work on the channel's stream, after what is queued on `stream` and before what will be.
  template <class Work>
  void after(Stream stream, Work work) {
    channel_.fail_if_throws([&] {
      streams_.order(stream, channel_.stream());
      work();
      streams_.order(channel_.stream(), stream);
    });
  }

  Channel channel_;
  StreamOrder streams_;
  std::vector<ModuleBuffer> buffers_;
  std::vector<const ModuleBuffer*> by_address_;  ///< Those that travel.
  bool moved_ = false;                           ///< Since they were last seen to be apart.
  std::size_t scratch_bytes_;
  Buffer scratch_;
  BufferSums sums_;
  Staging staging_;
  std::vector<View> views_;
  int exceptions_ = std::uncaught_exceptions();
  std::uint64_t step_ = 0;
  std::size_t bytes_sent_ = 0;
};

}  // namespace gradsync::detail
