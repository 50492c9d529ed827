#pragma once

// The stored form of a reducer's state. It is the 8 bytes "gradsync", the version, the fields in
// the order of `visit_fields`, and a `Hash` of all that. A number is 8 bytes, little-endian. Text,
// arrays and lists begin with their length. Any change to this needs a new version.

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "gradsync/core/wire.hpp"
#include "gradsync/detail/plan/forecast.hpp"
#include "gradsync/detail/plan/order_drift.hpp"
#include "gradsync/detail/util/hash.hpp"

namespace gradsync::detail {

static_assert(std::endian::native == std::endian::little);

struct SavedParameter {
  std::string name;
  Shape shape;
  // The same on every rank
  bool frozen = false;
  std::uint32_t planned_position = 0;
  std::uint64_t steps_unused = 0;
  StateShape state_shape{};
  // A rank's own. The arrays are bytes that someone else owns, and are empty if there is none.
  bool wants_frozen = false;
  Forecast::Learnt forecast{};
  ConstView residual{nullptr, 0, DType::u8};
  ConstView state{nullptr, 0, DType::u8};
};

struct SavedState {
  static constexpr std::string_view magic = "gradsync";
  static constexpr std::uint64_t version = 1;

  std::string wire;
  std::string wire_settings;
  int rank = 0;
  int ranks = 0;
  std::uint64_t step = 0;
  std::uint64_t loss_scale = 0;  ///< As bits.
  OrderDrift::History drift{};
  bool informed = false;
  std::vector<SavedParameter> parameters{};
};

/// `io` is a `StateWriter` or a `StateReader`.
template <class Io>
void visit_fields(Io& io, SavedState& saved) {
  io.fields(saved.wire, saved.wire_settings, saved.rank, saved.ranks, saved.step, saved.loss_scale);
  io.fields(saved.drift.streak, saved.drift.patience, saved.drift.guessed, saved.informed);
  io.list(saved.parameters, [&](SavedParameter& one) {
    io.fields(one.name);
    io.list(one.shape, [&](std::int64_t& extent) { io.fields(extent); });
    io.fields(one.frozen, one.planned_position, one.steps_unused);
    io.fields(one.state_shape.count, one.state_shape.dtype, one.state_shape.replicated);
    io.fields(one.wants_frozen, one.forecast.expected, one.forecast.recent, one.forecast.position,
              one.forecast.age, one.forecast.distrusted);
    io.fields(one.residual, one.state);
  });
}

inline std::string_view as_text(const void* data, std::size_t bytes) noexcept {
  return {static_cast<const char*>(data), bytes};
}

class StateWriter {
 public:
  /// Reads the arrays that are not in host memory through `device`.
  static std::vector<std::byte> encode(SavedState& saved, Device& device, Stream stream) {
    StateWriter io(device, stream);
    std::size_t about = 4096;  // so that large arrays are seldom moved
    for (const SavedParameter& one : saved.parameters) {
      about += 256 + one.name.size() + one.residual.count + one.state.count;
    }
    io.bytes_.reserve(about);
    io.append(SavedState::magic);
    io.field(SavedState::version);
    visit_fields(io, saved);
    io.field(Hash().add(as_text(io.bytes_.data(), io.bytes_.size())).value());
    return std::move(io.bytes_);
  }

  template <class... Fields>
  void fields(const Fields&... all) {
    (field(all), ...);
  }

  template <class Item, class Visit>
  void list(std::vector<Item>& items, Visit visit) {
    field(items.size());
    for (Item& item : items) visit(item);
  }

  StateWriter(Device& device, Stream stream) : device_(device), stream_(stream) {}

  void append(std::string_view text) {
    const auto bytes = std::as_bytes(std::span(text));
    bytes_.insert(bytes_.end(), bytes.begin(), bytes.end());
  }

  void reserve(std::size_t bytes) { bytes_.reserve(bytes); }
  [[nodiscard]] std::string_view written() const noexcept {
    return as_text(bytes_.data(), bytes_.size());
  }
  std::vector<std::byte> take() noexcept { return std::move(bytes_); }

 private:
  template <class Number>
    requires std::is_scalar_v<Number>
  void field(Number number) {
    const auto word = static_cast<std::uint64_t>(number);
    append(as_text(&word, sizeof(word)));
  }

  void field(const std::string& text) {
    field(text.size());
    append(text);
  }

  void field(ConstView array) {
    field(array.count);
    if (array.memory == Memory::host) return append(as_text(array.data, array.count));
    bytes_.resize(bytes_.size() + array.count);
    device_.read(std::span(bytes_).last(array.count).data(), array, stream_);
  }

  Device& device_;
  Stream stream_;
  std::vector<std::byte> bytes_;
};

class StateReader {
 public:
  /// The result's arrays point into `bytes`. Throws `UsageError`.
  static SavedState decode(std::span<const std::byte> bytes) {
    const std::string_view all = as_text(bytes.data(), bytes.size());
    if (!all.starts_with(SavedState::magic)) {
      throw UsageError(cat("these ", bytes.size(), " bytes did not come from save_state."));
    }
    StateReader io(all.substr(SavedState::magic.size()));
    if (const std::uint64_t version = io.word(); version != SavedState::version) {
      throw UsageError(cat("the saved state has version ", version,
                           ", and this gradsync reads only version ", SavedState::version, "."));
    }
    const std::size_t body = all.size() - sizeof(std::uint64_t);
    if (StateReader(all.substr(body)).word() != Hash().add(all.substr(0, body)).value()) damaged();
    SavedState saved;
    visit_fields(io, saved);
    if (io.rest_.size() != sizeof(std::uint64_t)) damaged();
    return saved;
  }

  [[noreturn]] static void damaged() {
    throw UsageError("the saved state is damaged or incomplete.");
  }

  template <class... Fields>
  void fields(Fields&... all) {
    (field(all), ...);
  }

  // The list grows as its items are read, so a wrong length cannot ask for much memory.
  template <class Item, class Visit>
  void list(std::vector<Item>& items, Visit visit) {
    for (std::uint64_t left = word(); left > 0; --left) visit(items.emplace_back());
  }

  explicit StateReader(std::string_view bytes) : rest_(bytes) {}

  std::uint64_t word() {
    std::uint64_t value = 0;
    std::memcpy(&value, take(sizeof(value)).data(), sizeof(value));
    return value;
  }

  [[nodiscard]] std::size_t left() const noexcept { return rest_.size(); }

 private:
  std::string_view take(std::uint64_t count) {
    if (count > rest_.size()) damaged();
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return taken;
  }

  template <class Number>
    requires std::is_scalar_v<Number>
  void field(Number& number) {
    const std::uint64_t value = word();
    number = static_cast<Number>(value);
    if (static_cast<std::uint64_t>(number) != value) damaged();
  }

  void field(std::string& text) { text = take(word()); }

  void field(ConstView& array) {
    const std::string_view bytes = take(word());
    array = {bytes.data(), bytes.size(), DType::u8};
  }

  std::string_view rest_;
};

}  // namespace gradsync::detail
