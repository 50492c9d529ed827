#pragma once

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "gradsync/backend/c10d.hpp"
#include "gradsync/backend/shared_memory.hpp"
#include "gradsync/elastic/group.hpp"

namespace gradsync {

/// A job of processes, over the Gloo groups that `connect` makes, and within a host over
/// `shared_memory`. `store` must outlive every rank, and serves one job at a time. `address` is
/// this host's on the interface of those groups, in digits.
inline ElasticGroup elastic_c10d(const backend::C10d::Store& store, int rank, int size,
                                 const backend::C10d::Connect& connect, const std::string& address,
                                 const std::optional<backend::SharedMemoryOptions>& shared_memory =
                                     backend::SharedMemoryOptions{}) {
  if (address.empty()) throw UsageError("an elastic c10d group needs this host's address.");
  const auto backend_of = [=](const std::string& name, int own, int ranks) -> backend::Any {
    backend::C10d gloo(c10::make_intrusive<c10d::PrefixStore>(name, store), own, ranks, connect);
    if (!shared_memory) return gloo;
    return backend::SharedMemory(std::move(gloo), *shared_memory);
  };
  return {{detail::c10d_library(store, connect).store, backend_of, address,
           detail::gloo_transport_kind(shared_memory.has_value())},
          rank,
          size};
}

}  // namespace gradsync
