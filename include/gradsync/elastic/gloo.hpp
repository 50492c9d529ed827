#pragma once

#include <memory>
#include <string>
#include <utility>

#include "gradsync/backend/gloo.hpp"
#include "gradsync/elastic/detail/interface_address.hpp"
#include "gradsync/elastic/group.hpp"

namespace gradsync {

/// A job of processes, over Gloo, and within a host over `shared_memory`. Its store is `folder`,
/// which all ranks must see, and which serves one job at a time. Link `gradsync::gloo`.
inline ElasticGroup elastic_gloo(int rank, int size, const std::string& folder,
                                 const backend::GlooOptions& options = {},
                                 bool shared_memory = true) {
  const std::string place = detail::absolute_folder(folder);
  const std::string interface = detail::choose_interface(options.interface);
  const auto connect = [=](const std::string& name, int own, int ranks) -> backend::Any {
    backend::Gloo gloo(own, ranks, place + "/" + name, {interface});
    if (!shared_memory) return gloo;
    return backend::SharedMemory(std::move(gloo));
  };
  return {{std::make_shared<detail::FolderStore>(place, ""), connect,
           interface.empty() ? detail::device_attributes("").hostname
                             : detail::elastic::interface_address(interface),
           detail::gloo_transport_kind(shared_memory)},
          rank,
          size};
}

}  // namespace gradsync
