#pragma once

// Which network interface Gloo listens on. An empty name stands for the address of the host's name.

#include <gloo/transport/tcp/device.h>
#include <net/if.h>
#include <netdb.h>

#include <array>
#include <cerrno>
#include <exception>
#include <memory>
#include <string>

#include "gradsync/backend/detail/launcher/launched_job.hpp"
#include "gradsync/backend/detail/shm/host_map.hpp"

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

inline bool is_loopback(const std::string& address) {
  return address.starts_with("127.") || address == "::1";
}

/// An address of the host's name that Gloo can listen on, in digits, or nothing. It is a loopback
/// address only if there is no other. Gloo can crash on a name that does not resolve.
inline std::string host_address() {
  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* first = nullptr;
  if (getaddrinfo(host_name().c_str(), nullptr, &hints, &first) != 0) return {};
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(first, freeaddrinfo);
  std::string best;
  for (const addrinfo* entry = first; entry != nullptr; entry = entry->ai_next) {
    std::array<char, NI_MAXHOST> digits{};
    if (getnameinfo(entry->ai_addr, entry->ai_addrlen, digits.data(), digits.size(), nullptr, 0,
                    NI_NUMERICHOST) != 0) {
      continue;
    }
    try {
      (void)gloo::transport::tcp::CreateDeviceAttr(digits.data());
    } catch (const std::exception&) {
      continue;  // it is not this host's
    }
    if (!is_loopback(digits.data())) return digits.data();
    if (best.empty()) best = digits.data();
  }
  return best;
}

/// Where a Gloo device listens.
inline gloo::transport::tcp::attr device_attributes(const std::string& interface) {
  gloo::transport::tcp::attr where;
  where.iface = interface;
  if (interface.empty()) where.hostname = host_address();
  if (!interface.empty() || !where.hostname.empty()) return where;
  throw BackendError(cat("this host's name, ", quote(host_name()),
                         ", has no address to listen on. Set GLOO_SOCKET_IFNAME or "
                         "GlooOptions::interface to a network interface"));
}

/// A job on one host listens only on loopback, unless it is told otherwise.
inline std::string interface_for(const LaunchedJob& job) {
  std::string name = choose_interface("");
  if (!name.empty()) return name;
  if (job.size == 1 || job.hosts == LaunchedJob::Hosts::one) return "lo";
  if (job.hosts == LaunchedJob::Hosts::unknown) return "";
  if (const std::string address = host_address(); !address.empty() && !is_loopback(address))
    return "";
  throw UsageError(cat("the job is on several hosts (", job.hosts_source,
                       "), but this host's name has no address that the others can reach. Set "
                       "GLOO_SOCKET_IFNAME to the network interface that joins them."));
}

}  // namespace gradsync::detail
