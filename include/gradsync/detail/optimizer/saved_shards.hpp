#pragma once

// The stored form of one rank's part of an optimizer's state. Numbers, text and lists are as in
// detail/reducer/saved_state.hpp. docs/sharded-optimizer.md has the order of the fields. Any change
// to this needs a new version.

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "gradsync/detail/reducer/saved_state.hpp"

namespace gradsync::detail {

/// A stored array. Each has a checksum of its own, so that a rank reads only those that it needs.
struct SavedArray {
  ConstView bytes{nullptr, 0, DType::u8};
  std::uint64_t checksum = 0;

  [[nodiscard]] bool intact() const noexcept {
    return Hash().add(as_text(bytes.data, bytes.count)).value() == checksum;
  }
};

struct SavedShard {
  // The same in every part of one save
  std::string name;
  Shape shape;
  std::string dtype;
  std::uint64_t steps = 0;
  bool has_state = false;
  // A part's own
  std::size_t offset = 0;
  std::size_t count = 0;
  std::vector<SavedArray> arrays{};  ///< In the order of `ShardStates::arrays`.
};

struct SavedShards {
  static constexpr std::string_view magic = "gsshards";
  static constexpr std::uint64_t version = 1;

  std::vector<std::string> state_names{};
  std::uint64_t norms = 0;  ///< The bits of the sum in `StepCounts`.
  std::vector<SavedShard> parameters{};
  std::uint64_t identity = 0;  ///< Once decoded: a hash of what all parts of one save share.

  /// Reads the arrays that are not in host memory through `device`.
  std::vector<std::byte> encode(Device& device, Stream stream) {
    StateWriter io(device, stream);
    io.append(magic);
    io.fields(version);
    visit_shared(io);
    visit_ranges(io);
    io.fields(Hash().add(io.written()).value());

    std::size_t total = io.written().size();
    for (const SavedShard& one : parameters) {
      for (const SavedArray& array : one.arrays) total += array.bytes.count + 16;
    }
    io.reserve(total);
    for (const SavedShard& one : parameters) {
      for (const SavedArray& array : one.arrays) {
        io.fields(array.bytes);
        io.fields(Hash().add(io.written().substr(io.written().size() - array.bytes.count)).value());
      }
    }
    return io.take();
  }

  /// The result's arrays point into `bytes`, and are not checked yet. Throws `UsageError`.
  static SavedShards decode(std::span<const std::byte> bytes) {
    const std::string_view all = as_text(bytes.data(), bytes.size());
    if (!all.starts_with(magic)) {
      throw UsageError(
          cat("these ", bytes.size(), " bytes did not come from an optimizer's save."));
    }
    StateReader io(all.substr(magic.size()));
    if (const std::uint64_t found = io.word(); found != version) {
      throw UsageError(cat("the optimizer's saved state has version ", found,
                           ", and this gradsync reads only version ", version, "."));
    }
    const auto hash_so_far = [&] {
      return Hash().add(all.substr(0, all.size() - io.left())).value();
    };
    SavedShards saved;
    saved.visit_shared(io);
    saved.identity = hash_so_far();
    saved.visit_ranges(io);
    if (const std::uint64_t expected = hash_so_far(); io.word() != expected) StateReader::damaged();
    for (SavedShard& one : saved.parameters) {
      for (SavedArray& array : one.arrays) io.fields(array.bytes, array.checksum);
    }
    if (io.left() != 0) StateReader::damaged();
    return saved;
  }

 private:
  template <class Io>
  void visit_shared(Io& io) {
    io.list(state_names, [&](std::string& name) { io.fields(name); });
    io.fields(norms);
    io.list(parameters, [&](SavedShard& one) {
      io.fields(one.name);
      io.list(one.shape, [&](std::int64_t& extent) { io.fields(extent); });
      io.fields(one.dtype, one.steps, one.has_state);
    });
  }

  template <class Io>
  void visit_ranges(Io& io) {
    for (SavedShard& one : parameters) {
      io.fields(one.offset, one.count);
      io.list(one.arrays, [&](SavedArray& array) { io.fields(array.bytes.count); });
    }
  }
};

}  // namespace gradsync::detail
