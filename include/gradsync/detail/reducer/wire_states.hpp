#pragma once

#include <cstddef>
#include <string>
#include <utility>
#include <vector>

#include "gradsync/detail/comm/agreement.hpp"
#include "gradsync/detail/util/bits.hpp"
#include "gradsync/device/host/device.hpp"
#include "gradsync/precision/any.hpp"

namespace gradsync::detail {

inline std::string state_text(const StateShape& shape) {
  if (shape.count == 0) return "no state";
  return cat(shape.replicated ? "replicated " : "", "state of ", shape.count, " ",
             name_of(shape.dtype), " elements");
}

/// The state that a wire has asked for: two arrays for each parameter, one with the state and one
/// that a step writes. A parameter gets them with its first plan, and keeps them.
class WireStates {
 public:
  /// Collective. It borrows the wire.
  WireStates(const Model& model, Channel& channel, const wire::Any& wire)
      : model_(model), channel_(channel), wire_(wire) {
    run_or_throw_on_all(channel, [&] { ask_for_shapes(); });
    Manifest manifest;
    for (ParamId id = 0; id < model.size(); ++id) {
      manifest.hashes.push_back(Hash().add(state_text(shape(id))).value());
    }
    manifest.describe = [&](ParamId id) {
      return Manifest::Entry{
          cat("a wire with ", state_text(shape(id)), " for ", quote(model[id].name)),
          model[id].name};
    };
    require_same(channel, manifest);
  }

  /// Whether any parameter has state, and whether any has it on the host.
  [[nodiscard]] bool any() const noexcept { return !entries_.empty(); }
  [[nodiscard]] bool any_on_host() const noexcept { return any_on_host_; }

  [[nodiscard]] StateShape shape(ParamId id) const noexcept {
    return any() ? entries_[id].shape : StateShape{};
  }
  [[nodiscard]] bool on_host(ParamId id) const noexcept {
    return shape(id).on_host || model_.memory() == Memory::host;
  }
  [[nodiscard]] bool has(ParamId id) const noexcept { return any() && entries_[id].current.data; }
  /// Empty unless `has(id)`.
  [[nodiscard]] View current(ParamId id) const noexcept {
    return any() ? entries_[id].current : View();
  }
  [[nodiscard]] View next(ParamId id) const noexcept { return any() ? entries_[id].next : View(); }

  /// For state on the host: makes the next state the current one, with no copy.
  void swap(ParamId id) noexcept { std::swap(entries_[id].current, entries_[id].next); }

  /// Collective: gives the parameters in `ids` that have no state their first.
  void provide(const std::vector<ParamId>& ids) {
    if (!any()) return;
    run_or_throw_on_all(channel_, [&] {
      provide_in(ids, true);
      provide_in(ids, false);
    });
  }

  /// Sets a state from host memory, or with null, to the wire's first.
  void assign(ParamId id, const void* values) {
    const View state = current(id);
    Buffer first;
    if (values == nullptr) {
      first = host_device().allocate(state.bytes());
      const View on_host(first.get(), state.count, state.dtype);
      host_device().transfer(zeroing(on_host), {});
      wire_.init_state(model_[id], on_host);
      values = first.get();
    }
    device_for(on_host(id)).write(state, values, channel_.stream());
  }

 private:
  struct Entry {
    StateShape shape;
    View current{};
    View next{};
  };

  [[nodiscard]] Device& device_for(bool host) const {
    return host ? host_device() : channel_.device();
  }
  [[nodiscard]] std::size_t padded_bytes(ParamId id) const noexcept {
    return round_up(shape(id).count * size_of(shape(id).dtype), 64);
  }

  void ask_for_shapes() {
    std::size_t room = limits::total_bytes;
    for (ParamId id = 0; id < model_.size(); ++id) {
      const StateShape shape = model_.count(id) > 0 ? wire_.state_shape(model_[id]) : StateShape{};
      if (shape.count == 0) continue;
      if (size_of(shape.dtype) == 0) {
        refuse<UsageError>(model_[id], "would get wire state of an unknown dtype.");
      }
      if (shape.count > room / size_of(shape.dtype)) {
        refuse<ResourceError>(model_[id], "would get ", state_text(shape),
                              ", which takes the wire past the limit of ", limits::total_bytes,
                              " bytes.");
      }
      room -= shape.count * size_of(shape.dtype);
      entries_.resize(model_.size());
      entries_[id].shape = shape;
      any_on_host_ = any_on_host_ || on_host(id);
    }
  }

  void provide_in(std::vector<ParamId> ids, bool host) {
    std::erase_if(
        ids, [&](ParamId id) { return has(id) || shape(id).count == 0 || on_host(id) != host; });
    if (ids.empty()) return;
    std::size_t bytes = 0;
    for (const ParamId id : ids) bytes += 2 * padded_bytes(id);
    if (!host) channel_.drain();  // under the deadline, since allocating and writing wait
    Device& device = device_for(host);
    auto* free = static_cast<std::byte*>(blocks_.emplace_back(device.allocate(bytes)).get());
    for (const ParamId id : ids) {
      for (View* view : {&entries_[id].current, &entries_[id].next}) {
        *view = {free, shape(id).count, shape(id).dtype, device.memory()};
        free += padded_bytes(id);
      }
      assign(id, nullptr);
    }
  }

  const Model& model_;
  Channel& channel_;
  const wire::Any& wire_;
  std::vector<Entry> entries_;  ///< By id, or empty if no parameter has state.
  std::vector<Buffer> blocks_;
  bool any_on_host_ = false;
};

}  // namespace gradsync::detail
