#pragma once

// From `gradsync_options` to a reducer's options and policies.

#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "gradsync/c_api/model_handle.hpp"
#include "gradsync/gradsync.hpp"

namespace gradsync::detail::c {

// Enumerators are cast from one language to the other.
template <auto... Values, class... Numbers>
constexpr bool numbered(Numbers... numbers) {
  return ((static_cast<int>(Values) == static_cast<int>(numbers)) && ...);
}
static_assert(numbered<DType::f32, DType::f64, DType::f16, DType::bf16, DType::u8, DType::i32,
                       DType::i64>(GRADSYNC_F32, GRADSYNC_F64, GRADSYNC_F16, GRADSYNC_BF16,
                                   GRADSYNC_U8, GRADSYNC_I32, GRADSYNC_I64));
static_assert(numbered<Combine::sum, Combine::mean, Combine::min, Combine::max>(
    GRADSYNC_SUM, GRADSYNC_MEAN, GRADSYNC_MIN, GRADSYNC_MAX));
static_assert(numbered<Reduction::mean, Reduction::weighted_mean, Reduction::sum>(
    GRADSYNC_REDUCE_MEAN, GRADSYNC_REDUCE_WEIGHTED_MEAN, GRADSYNC_REDUCE_SUM));
static_assert(numbered<Outcome::reduced, Outcome::no_weight, Outcome::abandoned,
                       Outcome::all_joined, Outcome::rejected>(
    GRADSYNC_OUTCOME_REDUCED, GRADSYNC_OUTCOME_NO_WEIGHT, GRADSYNC_OUTCOME_ABANDONED,
    GRADSYNC_OUTCOME_ALL_JOINED, GRADSYNC_OUTCOME_REJECTED));

inline Options options_of(const gradsync_options& given, const gradsync_model& model) {
  Options options{.reduction = choice<Reduction>(given.reduction, GRADSYNC_REDUCE_SUM, "reduction"),
                  .launch = given.manual_launch != 0 ? Launch::manual : Launch::automatic,
                  .broadcast_parameters = given.broadcast_parameters != 0,
                  .check_replicas_every = given.check_replicas_every,
                  .trace = given.trace != 0 ? std::make_shared<Trace>() : nullptr,
                  .block_elements = given.block_elements,
                  .metrics = model.metrics};
  if (given.deadline_seconds != 0) options.wait.deadline = Seconds(given.deadline_seconds);
  options.wait.stall_warning = Seconds(given.stall_warning_seconds);
  if (given.log != nullptr) {
    options.wait.log = [log = given.log, context = given.context](std::string_view text) {
      log(context, std::string(text).c_str());
    };
  }
  if (given.interrupted != nullptr) {
    options.wait.interrupted = [poll = given.interrupted, context = given.context] {
      return poll(context) != 0;
    };
  }
  return options;
}

inline bucketing::Any unsharded_bucketing_of(const gradsync_options& given,
                                             const gradsync_model& model) {
  bucketing::BySize sizes;
  if (given.bucket_bytes != 0) sizes.cap_bytes = given.bucket_bytes;
  if (given.first_bucket_bytes != 0) sizes.first_bytes = given.first_bucket_bytes;
  const int kind = choice(given.buckets, GRADSYNC_BUCKETS_BY_GROUP, "buckets");
  if (kind == GRADSYNC_BUCKETS_BY_GROUP) return bucketing::Groups{model.groups, sizes};
  if (!model.groups.empty()) {
    throw UsageError("the model has groups, so 'buckets' must be GRADSYNC_BUCKETS_BY_GROUP.");
  }
  if (kind == GRADSYNC_BUCKETS_BY_SIZE) return sizes;
  return bucketing::ByArrival{sizes.cap_bytes, sizes.first_bytes};
}

inline bucketing::Any bucketing_of(const gradsync_options& given, const gradsync_model& model) {
  bucketing::Any inner = unsharded_bucketing_of(given, model);
  const int shards = choice(given.shards, GRADSYNC_SHARDS_EVEN, "shards");
  if (shards == GRADSYNC_SHARDS_NONE) return inner;
  return bucketing::Sharded{std::move(inner), shards == GRADSYNC_SHARDS_EVEN
                                                  ? bucketing::even_shards
                                                  : bucketing::balanced_shards};
}

inline wire::Any wire_of(const gradsync_options& given) {
  switch (choice(given.wire, GRADSYNC_WIRE_INT8, "wire")) {
    case GRADSYNC_WIRE_BF16: return wire::Bf16();
    case GRADSYNC_WIRE_FP16: return wire::Fp16();
    case GRADSYNC_WIRE_INT8: return wire::Int8();
    default: return wire::Plain();
  }
}

inline precision::Any precision_of(const gradsync_options& given) {
  if (given.main_grad != 0) return precision::MainGrad{wire_of(given)};
  return precision::Native{wire_of(given)};
}

inline unused::Any unused_of(const gradsync_options& given) {
  switch (choice(given.unused, GRADSYNC_UNUSED_FORBID, "unused")) {
    case GRADSYNC_UNUSED_ZERO_FILL: return unused::ZeroFill();
    case GRADSYNC_UNUSED_FORBID: return unused::Forbid();
    default: break;
  }
  if (given.warn_unused_after == 0) return unused::KeepAbsent();
  return unused::KeepAbsent{
      static_cast<std::uint64_t>(std::max<std::int64_t>(given.warn_unused_after, 0))};
}

}  // namespace gradsync::detail::c
