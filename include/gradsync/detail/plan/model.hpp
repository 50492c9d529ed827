#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "gradsync/core/plan.hpp"
#include "gradsync/detail/util/sort.hpp"

namespace gradsync::detail {

inline std::string shape_text(const Shape& shape) {
  return cat("[",
             list(shape.size(), limits::dimensions,
                  [&](std::size_t i) { return std::to_string(shape[i]); }),
             "]");
}

template <class ErrorType>
[[noreturn, gnu::cold]] void refuse_with(const Parameter& parameter, MessageWords words) {
  throw ErrorType(cat(quote(parameter.name), " ", join_words(words)),
                  {.parameters = {parameter.name}});
}

/// Throws an error that begins with the name of a parameter.
template <class ErrorType, class... Words>
[[noreturn, gnu::cold]] void refuse(const Parameter& parameter, const Words&... words) {
  refuse_with<ErrorType>(parameter, {words...});
}

/// Checks the names, shapes and memory of tensors, and their limits. Returns their element counts.
inline std::vector<std::size_t> checked_counts(std::span<const Parameter> tensors, Memory memory) {
  if (tensors.size() > limits::parameters) {
    throw ResourceError(
        cat(tensors.size(), " parameters are more than the limit of ", limits::parameters, "."));
  }
  std::vector<std::size_t> counts;
  counts.reserve(tensors.size());

  std::size_t total = 0;
  for (const Parameter& tensor : tensors) {
    if (tensor.name.size() > limits::name_bytes) {
      throw ResourceError(cat("the name that begins ", quote(tensor.name.substr(0, 60)), " has ",
                              tensor.name.size(), " bytes. The limit is ", limits::name_bytes,
                              "."));
    }
    if (size_of(tensor.dtype) == 0) refuse<UsageError>(tensor, "has an unknown dtype.");
    if (tensor.shape.size() > limits::dimensions) {
      refuse<ResourceError>(tensor, "has more than ", limits::dimensions, " dimensions.");
    }
    if (tensor.memory != memory && (tensor.data != nullptr || tensor.gradient != nullptr)) {
      refuse<UsageError>(tensor, "is in ", name_of(tensor.memory),
                         " memory, but the backend works on ", name_of(memory), " memory.");
    }
    auto bytes = static_cast<double>(size_of(tensor.dtype));  // a double cannot wrap around
    bool empty = false;
    for (const std::int64_t extent : tensor.shape) {
      if (extent < 0) refuse<UsageError>(tensor, "has the shape ", shape_text(tensor.shape), ".");
      empty = empty || extent == 0;
      bytes *= static_cast<double>(extent);
    }
    if (!empty && bytes > static_cast<double>(limits::total_bytes - total)) {
      refuse<ResourceError>(tensor, "of shape ", shape_text(tensor.shape),
                            " takes the model past the limit of ", limits::total_bytes, " bytes.");
    }
    counts.push_back(tensor.count());
    total += counts.back() * size_of(tensor.dtype);
  }
  const std::vector<std::size_t> by_name = sorted_indices(
      tensors.size(),
      [&](std::size_t a, std::size_t b) { return tensors[a].name < tensors[b].name; });
  for (std::size_t i = 1; i < by_name.size(); ++i) {
    if (tensors[by_name[i]].name != tensors[by_name[i - 1]].name) continue;
    refuse<UsageError>(tensors[by_name[i]], "is listed twice. List a tied parameter once.");
  }
  return counts;
}

/// The checked parameters, and what every rank knows of each.
class Model {
 public:
  Model() = default;

  /// `accumulation` has the type in which each gradient is stored.
  Model(std::vector<Parameter> parameters, std::vector<DType> accumulation, Memory memory)
      : parameters_(std::move(parameters)),
        accumulation_(std::move(accumulation)),
        counts_(checked_counts(parameters_, memory)),
        memory_(memory) {
    for (ParamId id = 0; id < size(); ++id) {
      Parameter& parameter = parameters_[id];
      parameter.memory = memory;
      dtypes_.push_back(parameter.dtype);
      if (!is_floating(parameter.dtype)) {
        refuse<UsageError>(parameter, "is ", name_of(parameter.dtype),
                           ", but a parameter must be fp32, fp64, fp16 or bf16.");
      }
      if (!is_floating(accumulation_[id])) {
        refuse<UsageError>(parameter, "would be summed in ", name_of(accumulation_[id]),
                           ". The precision policy must choose a floating-point type.");
      }
    }
  }

  [[nodiscard]] std::size_t size() const noexcept { return parameters_.size(); }
  [[nodiscard]] const Parameter& operator[](ParamId id) const noexcept { return parameters_[id]; }
  [[nodiscard]] std::span<const Parameter> parameters() const noexcept { return parameters_; }
  [[nodiscard]] std::span<const DType> accumulation() const noexcept { return accumulation_; }
  [[nodiscard]] Memory memory() const noexcept { return memory_; }
  [[nodiscard]] std::size_t count(ParamId id) const noexcept { return counts_[id]; }
  [[nodiscard]] DType dtype(ParamId id) const noexcept { return dtypes_[id]; }
  [[nodiscard]] std::size_t gradient_bytes(ParamId id) const noexcept {
    return counts_[id] * size_of(accumulation_[id]);
  }

  /// Whether the caller has chosen where its gradient lies: in its own memory, or in the block.
  [[nodiscard]] bool placed_by_caller(ParamId id) const noexcept {
    return parameters_[id].gradient != nullptr || parameters_[id].block_offset.has_value();
  }

  /// Throws unless each parameter was given with its values, which `purpose` needs.
  void require_values(const char* purpose) const {
    for (ParamId id = 0; id < size(); ++id) {
      if (parameters_[id].data != nullptr || count(id) == 0) continue;
      refuse<UsageError>(parameters_[id], "was given with no data pointer, which ", purpose,
                         " needs.");
    }
  }

  void set_frozen(ParamId id, bool frozen) noexcept { parameters_[id].frozen = frozen; }

  /// Takes the shards of the next parameter, in the order of ids. Throws `PlanError`.
  void add_shards(std::vector<Shard> shards, int ranks) {
    const ParamId id = shards_.size();
    std::erase_if(shards, [](const Shard& shard) { return shard.count == 0; });
    last_owned_.resize(static_cast<std::size_t>(ranks), ~ParamId{0});
    std::size_t covered = 0;
    for (const Shard& shard : shards) {
      if (shard.rank < 0 || shard.rank >= ranks ||
          std::exchange(last_owned_[static_cast<std::size_t>(shard.rank)], id) == id) {
        refuse<PlanError>(parameters_[id], "has a shard on rank ", shard.rank,
                          ". Each of the ranks 0 to ", ranks - 1, " may own one shard of it.");
      }
      if (shard.offset != covered || shard.count > count(id) - covered) {
        refuse<PlanError>(parameters_[id], "has a shard of ", shard.count, " elements at ",
                          shard.offset, ", but its shards must follow each other from 0 to ",
                          count(id), ".");
      }
      covered += shard.count;
    }
    if (covered != count(id)) {
      refuse<PlanError>(parameters_[id], "has shards for ", covered, " of its ", count(id),
                        " elements.");
    }
    shards_.push_back(std::move(shards));
  }

  [[nodiscard]] bool sharded() const noexcept { return !shards_.empty(); }
  [[nodiscard]] std::span<const Shard> shards(ParamId id) const noexcept { return shards_[id]; }

  /// The elements whose gradient `rank` gets.
  [[nodiscard]] Shard shard_of(ParamId id, int rank) const noexcept {
    if (!sharded()) return {rank, 0, count(id)};
    for (const Shard& shard : shards_[id]) {
      if (shard.rank == rank) return shard;
    }
    return {rank, 0, 0};
  }

  [[nodiscard]] std::vector<std::string> names(std::span<const ParamId> ids) const {
    std::vector<std::string> result;
    result.reserve(ids.size());
    for (const ParamId id : ids) result.push_back(parameters_[id].name);
    return result;
  }

 private:
  std::vector<Parameter> parameters_;
  // What each arrival needs stands apart from the parameters, so that it stays in the cache.
  std::vector<DType> accumulation_;
  std::vector<DType> dtypes_;
  std::vector<std::size_t> counts_;
  std::vector<std::vector<Shard>> shards_;
  std::vector<ParamId> last_owned_;  ///< By rank, while shards are being added.
  Memory memory_ = Memory::host;
};

}  // namespace gradsync::detail
