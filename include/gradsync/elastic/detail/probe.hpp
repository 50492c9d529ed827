#pragma once

// Tells a dead process from a slow one and from one that is cut off. Each rank listens on a port
// that carries no data. Its kernel accepts a connection even while the process is stopped, and
// refuses one once it has ended.

#include <netdb.h>
#include <poll.h>
#include <pthread.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <system_error>
#include <thread>
#include <vector>

#include "gradsync/backend/detail/descriptor.hpp"
#include "gradsync/core/start_thread.hpp"
#include "gradsync/core/watch.hpp"
#include "gradsync/elastic/detail/records.hpp"

namespace gradsync::detail::elastic {

enum class Sign : std::uint8_t { alive, dead, unreachable };

/// An address in digits, and a port.
class Endpoint {
 public:
  Endpoint(const std::string& address, int port) {
    addrinfo hints{};
    hints.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV;
    hints.ai_socktype = SOCK_STREAM;
    addrinfo* found = nullptr;
    if (getaddrinfo(address.c_str(), std::to_string(port).c_str(), &hints, &found) != 0)
      throw UsageError(cat(quote(address), " is no IP address in digits."));
    info_.reset(found);
  }

  [[nodiscard]] int open_socket(int flags) const {
    const int opened = socket(info_->ai_family, SOCK_STREAM | SOCK_CLOEXEC | flags, 0);
    if (opened >= 0) return opened;
    throw ResourceError(cat("could not open a socket (", std::generic_category().message(errno),
                            "). See `ulimit -n`."));
  }
  [[nodiscard]] const addrinfo* operator->() const noexcept { return info_.get(); }

 private:
  std::unique_ptr<addrinfo, void (*)(addrinfo*)> info_{nullptr, freeaddrinfo};
};

/// The port on which this rank is probed. It must not be destroyed in a forked child.
class ProbePort {
 public:
  explicit ProbePort(const std::string& address) : ProbePort(Endpoint(address, 0), address) {}
  ProbePort(const ProbePort&) = delete;
  ProbePort& operator=(const ProbePort&) = delete;

  ~ProbePort() {
    (void)shutdown(socket_.number, SHUT_RDWR);
    acceptor_.join();
    const std::scoped_lock lock(open_ports().mutex);
    std::erase(open_ports().sockets, socket_.number);
  }

  [[nodiscard]] int number() const noexcept { return number_; }

 private:
  ProbePort(const Endpoint& local, const std::string& address) : socket_(local.open_socket(0)) {
    sockaddr_storage bound{};
    auto* const name = reinterpret_cast<sockaddr*>(&bound);
    socklen_t length = sizeof(bound);
    std::array<char, NI_MAXSERV> digits{};
    if (bind(socket_.number, local->ai_addr, local->ai_addrlen) != 0 ||
        listen(socket_.number, SOMAXCONN) != 0 || getsockname(socket_.number, name, &length) != 0 ||
        getnameinfo(name, length, nullptr, 0, digits.data(), digits.size(), NI_NUMERICSERV) != 0) {
      throw BackendError(cat("could not listen on ", quote(address), " (",
                             std::generic_category().message(errno), ")."));
    }
    number_ = std::stoi(digits.data());
    acceptor_ = start_thread([listener = socket_.number] {
      for (;;) {
        const Descriptor peer(accept4(listener, nullptr, nullptr, SOCK_CLOEXEC));
        if (peer.number >= 0) continue;
        if (errno == EINVAL || errno == EBADF) return;  // it was shut down
        std::this_thread::sleep_for(std::chrono::milliseconds(10));
      }
    });
    const std::scoped_lock lock(open_ports().mutex);
    open_ports().sockets.push_back(socket_.number);
  }

  /// A forked child closes them, or a data loader's worker would keep its dead parent alive.
  struct OpenPorts {
    std::mutex mutex;
    std::vector<int> sockets;
  };

  static OpenPorts& open_ports() {
    static OpenPorts* const ports = [] {
      auto* const made = new OpenPorts();
      (void)pthread_atfork([] { open_ports().mutex.lock(); }, [] { open_ports().mutex.unlock(); },
                           [] {
                             for (const int one : open_ports().sockets) close(one);
                             open_ports().sockets.clear();
                             open_ports().mutex.unlock();
                           });
      return made;
    }();
    return *ports;
  }

  Descriptor socket_;
  int number_ = 0;
  std::thread acceptor_;
};

inline Sign sign_of(int connect_error) noexcept {
  if (connect_error == ECONNREFUSED) return Sign::dead;
  return connect_error == 0 || connect_error == ECONNRESET ? Sign::alive : Sign::unreachable;
}

/// Probes all at once. One that gives no answer within `patience` is unreachable, and a thread is
/// always alive.
inline std::vector<Sign> probe(std::span<const Member> members, Seconds patience) {
  std::vector<Sign> signs(members.size(), Sign::alive);
  std::deque<Descriptor> sockets;
  std::vector<pollfd> waits(members.size(), {.fd = -1, .events = POLLOUT, .revents = 0});
  for (std::size_t i = 0; i < members.size(); ++i) {
    if (members[i].address.empty()) continue;
    const Endpoint peer(members[i].address, members[i].port);
    const int own = sockets.emplace_back(peer.open_socket(SOCK_NONBLOCK)).number;
    const linger reset_on_close{.l_onoff = 1, .l_linger = 0};  // so that no port stays in use
    (void)setsockopt(own, SOL_SOCKET, SO_LINGER, &reset_on_close, sizeof(reset_on_close));
    const int error = connect(own, peer->ai_addr, peer->ai_addrlen) == 0 ? 0 : errno;
    signs[i] = sign_of(error);
    if (error == EINPROGRESS) waits[i].fd = own;
  }
  // It counts its own waits and not the clock, since this process may be stopped meanwhile.
  constexpr std::chrono::milliseconds slice(10);
  const auto is_pending = [](const pollfd& wait) { return wait.fd >= 0; };
  while (patience > Seconds::zero() && std::ranges::any_of(waits, is_pending)) {
    if (poll(waits.data(), waits.size(), slice.count()) <= 0) {
      patience -= slice;
      continue;
    }
    for (std::size_t i = 0; i < waits.size(); ++i) {
      if (waits[i].revents == 0) continue;
      int error = 0;
      socklen_t length = sizeof(error);
      (void)getsockopt(waits[i].fd, SOL_SOCKET, SO_ERROR, &error, &length);
      signs[i] = sign_of(error);
      waits[i].fd = -1;
    }
  }
  return signs;
}

/// Long enough for TCP to send a lost first packet again.
inline constexpr Seconds full_probe{1.5};
/// For a wait that only wants to hear of a death, and asks again.
inline constexpr Seconds quick_probe{0.1};

/// Probes applicants, which are in the order in which they applied. A system gives a dead process's
/// port to a later one, so of two on one port the earlier is dead.
inline std::vector<Sign> probe_applicants(std::span<const Member> applicants, Seconds patience) {
  std::vector<Sign> signs = probe(applicants, patience);
  for (std::size_t i = 0; i < applicants.size(); ++i) {
    const Member& one = applicants[i];
    const bool replaced = std::ranges::any_of(applicants.subspan(i + 1), [&](const Member& later) {
      return later.token != one.token && later.port == one.port && later.address == one.address;
    });
    if (replaced && !one.address.empty()) signs[i] = Sign::dead;
  }
  return signs;
}

}  // namespace gradsync::detail::elastic
