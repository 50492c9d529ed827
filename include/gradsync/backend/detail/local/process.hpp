#pragma once

// What Linux tells of this machine and its processes. No descriptor stays open.

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <charconv>
#include <csignal>
#include <cstdint>
#include <cstdio>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "gradsync/detail/util/hash.hpp"

namespace gradsync::detail {

/// The start of a file, in `room`. Empty if it cannot be read.
inline std::string_view read_into(std::span<char> room, const char* path) noexcept {
  const int file = open(path, O_RDONLY | O_CLOEXEC);
  if (file < 0) return {};
  const ssize_t length = read(file, room.data(), room.size());
  close(file);
  return {room.data(), length > 0 ? static_cast<std::size_t>(length) : 0};
}

/// The same for all processes of one running kernel, whatever their containers.
inline std::string boot_id() {
  std::array<char, 64> room{};
  return std::string(read_into(room, "/proc/sys/kernel/random/boot_id"));
}

/// Three fields of /proc/PID/stat.
struct ProcessStatus {
  bool zombie = false;  ///< Only of the first thread. Others may be running.
  std::uint64_t threads = 0;
  std::uint64_t started = 0;

  static std::optional<ProcessStatus> of(pid_t pid) noexcept {
    std::array<char, 32> path{};
    (void)std::snprintf(path.data(), path.size(), "/proc/%d/stat", pid);
    std::array<char, 1024> room{};
    std::string_view text = read_into(room, path.data());
    // The second field is the program's name, which may have spaces and brackets of its own.
    std::size_t end = text.rfind(") ");
    if (end == std::string_view::npos) return std::nullopt;
    text.remove_prefix(end + 2);
    ProcessStatus status{.zombie = text.starts_with('Z') || text.starts_with('X')};
    for (int field = 3; field <= 22; ++field, text.remove_prefix(end + 1)) {
      end = text.find(' ');
      if (end == std::string_view::npos) return std::nullopt;
      if (field != 20 && field != 22) continue;
      std::from_chars(&text.front(), &text[end], field == 20 ? status.threads : status.started);
    }
    return status;
  }
};

/// Tells one process from any other, also from a later one with the same id.
struct ProcessId {
  std::uint64_t scope = 0;  ///< The kernel and the namespace of the id, or 0 if they are unknown.
  std::uint64_t pid = 0;
  std::uint64_t started = 0;

  static ProcessId of_this_process() {
    const auto status = ProcessStatus::of(getpid());
    const std::string kernel = boot_id();
    struct stat ids{};
    if (!status || kernel.empty() || stat("/proc/self/ns/pid", &ids) != 0) return {};
    return {Hash().add(kernel).add(ids.st_ino).value() | 1U, static_cast<std::uint64_t>(getpid()),
            status->started};
  }

  /// Whether `self` sees this very process. Equal scopes are no proof, since virtual machines from
  /// one snapshot share a boot id.
  [[nodiscard]] bool visible_to(const ProcessId& self) const noexcept {
    if (scope == 0 || scope != self.scope) return false;
    const auto status = ProcessStatus::of(static_cast<pid_t>(pid));
    return status && status->started == started;
  }

  /// Needs `visible_to(self)` to have held once. When in doubt, it says no.
  [[nodiscard]] bool has_ended(const ProcessId& self) const noexcept {
    if (kill(static_cast<pid_t>(pid), 0) != 0 && errno == ESRCH) return true;
    const auto status = ProcessStatus::of(static_cast<pid_t>(pid));
    if (!status) return false;
    if (status->started == started) return status->zombie && status->threads <= 1;
    // Another process has the id, unless the job was restored from an image, with new start times.
    const auto own = ProcessStatus::of(static_cast<pid_t>(self.pid));
    return own && own->started == self.started;
  }
};

}  // namespace gradsync::detail
