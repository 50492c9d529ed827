#pragma once

#include <ifaddrs.h>
#include <netdb.h>
#include <sys/socket.h>

#include <array>
#include <memory>
#include <string>

#include "gradsync/core/errors.hpp"

namespace gradsync::detail::elastic {

/// A network interface's first address in digits, which is the one that Gloo takes.
inline std::string interface_address(const std::string& interface) {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) throw BackendError("could not list the network interfaces.");
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(first, freeifaddrs);
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    if (entry->ifa_addr == nullptr || interface != entry->ifa_name) continue;
    const auto family = entry->ifa_addr->sa_family;
    const socklen_t length = family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
    std::array<char, NI_MAXHOST> digits{};
    if ((family == AF_INET || family == AF_INET6) &&
        getnameinfo(entry->ifa_addr, length, digits.data(), digits.size(), nullptr, 0,
                    NI_NUMERICHOST) == 0) {
      return digits.data();
    }
  }
  throw UsageError(cat("this host has no network interface ", quote(interface),
                       " with an IP address. `ip address` lists them."));
}

}  // namespace gradsync::detail::elastic
