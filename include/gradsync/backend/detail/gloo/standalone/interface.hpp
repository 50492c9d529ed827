#pragma once

// Which network interface Gloo listens on. An empty name stands for the address of the host's name.

#include <gloo/transport/tcp/device.h>
#include <net/if.h>
#include <netinet/in.h>

#include <cerrno>
#include <cstring>
#include <exception>
#include <string>

#include "gradsync/backend/detail/launcher/launched_job.hpp"

namespace gradsync::detail {

/// `given`, or else the first of `GLOO_SOCKET_IFNAME`, which PyTorch lets be a list.
inline std::string choose_interface(const std::string& given) {
  const Variable variable("GLOO_SOCKET_IFNAME");
  std::string name = given;
  if (name.empty()) name = variable.text().substr(0, variable.text().find(','));
  if (name.empty() || if_nametoindex(name.c_str()) != 0 || errno != ENODEV) return name;
  throw UsageError(cat(given.empty() ? variable.shown() : quote(given),
                       " is no network interface of this host. `ip link` lists them."));
}

/// Whether other hosts could connect to the address of this host's name.
inline bool host_name_is_reachable() {
  sockaddr_storage address{};
  try {
    address = gloo::transport::tcp::CreateDeviceAttr({}).ai_addr;
  } catch (const std::exception&) {
    return false;
  }
  sockaddr_in v4{};
  sockaddr_in6 v6{};
  std::memcpy(&v4, &address, sizeof(v4));
  std::memcpy(&v6, &address, sizeof(v6));
  if (address.ss_family == AF_INET) return ntohl(v4.sin_addr.s_addr) >> 24U != IN_LOOPBACKNET;
  return IN6_IS_ADDR_LOOPBACK(&v6.sin6_addr) == 0;
}

/// A job on one host listens only on loopback, unless it is told otherwise.
inline std::string interface_for(const LaunchedJob& job) {
  std::string name = choose_interface("");
  if (!name.empty()) return name;
  if (job.size == 1 || job.hosts == LaunchedJob::Hosts::one) return "lo";
  if (job.hosts == LaunchedJob::Hosts::unknown || host_name_is_reachable()) return "";
  throw UsageError(cat("the job is on several hosts (", job.hosts_source,
                       "), but this host's name has no address that the others can reach. Set "
                       "GLOO_SOCKET_IFNAME to the network interface that joins them."));
}

}  // namespace gradsync::detail
