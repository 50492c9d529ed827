#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <random>
#include <string>
#include <system_error>

#include "gradsync/backend/detail/descriptor.hpp"
#include "gradsync/backend/detail/shm/shared_mappings.hpp"

namespace gradsync::detail {

/// Memory that other processes of the same user can map. It has no name in any file system, so the
/// kernel frees it with its last mapping however the processes end, and the size of /dev/shm does
/// not limit it. Failures are `std::system_error`s.
class MemoryFile {
 public:
  /// What another process needs to find the file while it is open.
  struct Address {
    std::uint64_t process = 0;
    std::uint64_t descriptor = 0;
    std::uint64_t token = 0;
    std::uint64_t bytes = 0;
  };

  /// A new file of zeros. Its pages are reserved now, so touching them cannot raise SIGBUS.
  /// `sharers` processes of this host are making one each.
  MemoryFile(std::size_t bytes, std::size_t sharers) {
    require_room(bytes, sharers);
    std::random_device random;
    const std::uint64_t token = (std::uint64_t{random()} << 32U) | random();
    file_.number = checked(memfd_create(name(token).c_str(), MFD_CLOEXEC));
    checked(fchmod(file_.number, S_IRUSR | S_IWUSR));
    address_ = {static_cast<std::uint64_t>(getpid()), static_cast<std::uint64_t>(file_.number),
                token, bytes};
    ask_for_huge_pages();
    // In parts, since a signal undoes the whole of one call.
    constexpr std::size_t part = std::size_t{16} << 20U;
    for (std::size_t done = 0; done < bytes;) {
      const std::size_t length = std::min(part, bytes - done);
      if (fallocate(file_.number, 0, static_cast<off_t>(done), static_cast<off_t>(length)) == 0) {
        done += length;
      } else if (errno != EINTR) {
        fail(errno);
      }
    }
  }

  /// Opens another process's file.
  explicit MemoryFile(const Address& address) : address_(address) {
    // In another container the same process id is some other process, whose files are left alone.
    const std::string path = cat("/proc/", address.process, "/fd/", address.descriptor);
    std::array<char, 128> target{};
    checked(static_cast<int>(readlink(path.c_str(), target.data(), target.size() - 1)));
    if (target.data() != cat("/memfd:", name(address.token), " (deleted)")) fail(ESRCH);
    file_.number = checked(::open(path.c_str(), O_RDWR | O_CLOEXEC));
  }

  [[nodiscard]] const Address& address() const noexcept { return address_; }

  /// Maps all of it. The mapping outlives the file's descriptor.
  [[nodiscard]] Buffer map(AfterFork after_fork = AfterFork::zeros) const {
    return SharedMappings::map(file_.number, address_.bytes, after_fork);
  }

 private:
  static std::string name(std::uint64_t token) { return cat("gradsync-", token); }

  [[noreturn]] static void fail(int code) {
    throw std::system_error(code, std::generic_category());
  }

  static int checked(int result) {
    if (result < 0) fail(errno);
    return result;
  }

  /// Mapping turns each stretch that has a page into a huge one. Doing so now saves allocating the
  /// small pages, and sharers that ask at the same time would hinder each other.
  void ask_for_huge_pages() const {
    constexpr std::size_t huge = SharedMappings::huge_page;
    if (address_.bytes < huge) return;
    checked(ftruncate(file_.number, static_cast<off_t>(address_.bytes)));
    for (std::size_t first = 0; first + huge <= address_.bytes; first += huge) {
      (void)fallocate(file_.number, 0, static_cast<off_t>(first), 1);
    }
    (void)map();
  }

  /// The kernel answers these two excesses with a signal and not with an error.
  static void require_room(std::size_t bytes, std::size_t sharers) {
    rlimit limit{};
    if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && bytes > limit.rlim_cur) fail(EFBIG);
    struct sysinfo host{};
    if (sysinfo(&host) == 0 && bytes / host.mem_unit > (host.totalram + host.totalswap) / sharers) {
      fail(ENOMEM);
    }
  }

  Descriptor file_;
  Address address_;
};

}  // namespace gradsync::detail
