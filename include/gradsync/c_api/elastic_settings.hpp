#pragma once

// From the C options to those of a job that may lose ranks, and to its reducers' policies.

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "gradsync/backend/threads.hpp"
#include "gradsync/c_api/backend_handle.hpp"
#include "gradsync/c_api/reducer_handle.hpp"
#include "gradsync/elastic/detail/elastic_core.hpp"

namespace gradsync::detail::c {

/// Puts NCCL, on the GPU that is current now, over each host backend that it is given.
inline std::function<backend::Any(backend::Any)> nccl_over_each(gradsync_nccl_options given) {
  if (given.host != nullptr || given.communicator != nullptr || given.id_file != nullptr) {
    throw UsageError(
        "a gradsync_elastic takes NCCL's ranks from its group. Leave host, communicator and "
        "id_file NULL.");
  }
  // A backend handle makes its first backend at once, so that one is a placeholder.
  const auto next = std::make_shared<std::optional<backend::Any>>(backend::Threads());
  gradsync_backend hosts([next] { return *std::exchange(*next, std::nullopt); });
  (void)hosts.source->next();
  given.host = &hosts;
  return [next, make = nccl_maker(given)](backend::Any host) {
    *next = std::move(host);
    return make();
  };
}

inline void require_success(int result, const char* callback, int rank) {
  if (result == 0) return;
  throw AbortedError(
      cat("the callback ", quote(callback), " returned ", result, " on rank ", rank, "."),
      {.ranks = {rank}});
}

/// All but `on_change`.
inline ElasticOptions elastic_options_of(const gradsync_elastic_options& given,
                                         const gradsync_model& model) {
  ElasticOptions options{.min_ranks = given.min_ranks == 0 ? 1 : given.min_ranks,
                         .state = model.state};
  options.first_step = given.first_step;
  if (given.save != nullptr) {
    options.save = [given] {
      const void* saved = nullptr;
      std::size_t count = 0;
      require_success(given.save(given.context, &saved, &count), "save", given.rank);
      try {
        const auto bytes = array_of(static_cast<const std::byte*>(saved), count, "saved");
        return std::vector<std::byte>(bytes.begin(), bytes.end());
      } catch (const UsageError& error) {  // which would be taken for a newcomer's fault
        throw AbortedError(cat("the callback 'save' has failed: ", error.what()),
                           {.ranks = {given.rank}});
      }
    };
  }
  if (given.load != nullptr) {
    options.load = [given](std::span<const std::byte> saved) {
      require_success(given.load(given.context, saved.data(), saved.size()), "load", given.rank);
    };
  }
  if (given.nccl != nullptr) options.device_backend = nccl_over_each(read_struct(given.nccl));
  return options;
}

/// Policies that are chosen at run time cannot be copied, so each reducer's are made anew.
inline elastic::Recipe recipe_of(const gradsync_options& given, const gradsync_model& model) {
  if (bucketing_of(given, model).sharded()) {
    throw UsageError(
        "shards would be lost with their rank, so a gradsync_elastic needs GRADSYNC_SHARDS_NONE.");
  }
  (void)unused_of(given);  // so that a bad one is refused before this rank joins
  return [given, model](std::vector<Parameter> parameters, backend::Any backend, Options options) {
    return elastic::ReducerValue(
        gradsync_reducer::Inner(std::move(parameters), std::move(backend), std::move(options),
                                bucketing_of(given, model), precision_of(given), unused_of(given)));
  };
}

}  // namespace gradsync::detail::c
