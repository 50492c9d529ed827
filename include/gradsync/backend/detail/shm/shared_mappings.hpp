#pragma once

#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <list>
#include <mutex>
#include <system_error>

#include "gradsync/core/view.hpp"

namespace gradsync::detail {

/// What a forked child finds where its parent has shared memory. Its writes stay its own.
enum class AfterFork : std::uint8_t {
  zeros,
  values,  ///< A page follows the parent's until the child writes to it, so a fork copies little.
};

/// This process's shared mappings. It replaces each with private memory in a forked child.
class SharedMappings {
 public:
  static constexpr std::size_t huge_page = std::size_t{2} << 20U;

  /// Maps part of a file, which may then be closed. Only `AfterFork::zeros` allows an `offset`.
  /// Throws `std::system_error`.
  static Buffer map(int file, std::size_t bytes, AfterFork after_fork, std::size_t offset = 0) {
    SharedMappings& all = instance();
    const auto entry = all.add(file, bytes, after_fork, static_cast<off_t>(offset));
    // Most systems give shared memory huge pages only on this request. It may fail, and does before
    // Linux 6.1.
    constexpr int collapse = 25;  // MADV_COLLAPSE, which older headers lack
    (void)madvise(entry->data, bytes, MADV_HUGEPAGE);
    if (bytes >= huge_page) (void)madvise(entry->data, bytes - (bytes % huge_page), collapse);
    return {entry->data, [&all, entry](void* /*data*/) { all.remove(entry); }};
  }

 private:
  /// Up to this size, a copy at each fork is cheaper than a descriptor that stays open.
  static constexpr std::size_t most_copied_bytes = std::size_t{64} << 10U;
  static constexpr int read_write = PROT_READ | PROT_WRITE;

  struct Mapping {
    void* data = nullptr;
    std::size_t bytes = 0;
    AfterFork after_fork = AfterFork::zeros;
    int file = -1;
    bool shared = true;
  };
  using Entry = std::list<Mapping>::iterator;

  SharedMappings() {
    const int code =
        pthread_atfork([] { instance().mutex_.lock(); }, [] { instance().mutex_.unlock(); },
                       [] { instance().in_child(); });
    if (code != 0) throw std::system_error(code, std::generic_category());
  }

  static SharedMappings& instance() {
    static auto* const all = new SharedMappings();  // gradients may outlive static objects
    return *all;
  }

  Entry add(int file, std::size_t bytes, AfterFork after_fork, off_t offset) {
    const std::scoped_lock lock(mutex_);
    const auto entry = mappings_.insert(mappings_.end(), {nullptr, bytes, after_fork});
    const bool keeps_file = after_fork == AfterFork::values && bytes > most_copied_bytes;
    if (keeps_file) entry->file = fcntl(file, F_DUPFD_CLOEXEC, 0);
    entry->data = keeps_file && entry->file < 0 ? MAP_FAILED : map_aligned(file, bytes, offset);
    if (entry->data == MAP_FAILED) {
      const int code = errno;
      close_file(*entry);
      mappings_.erase(entry);
      throw std::system_error(code, std::generic_category());
    }
    return entry;
  }

  /// A huge page can be mapped only at an address that is a multiple of its size.
  static void* map_aligned(int file, std::size_t bytes, off_t offset) noexcept {
    if (bytes < huge_page) return mmap(nullptr, bytes, read_write, MAP_SHARED, file, offset);
    const auto page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
    const std::size_t length = (bytes + page - 1) / page * page;
    void* room = mmap(nullptr, length + huge_page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (room == MAP_FAILED) return MAP_FAILED;
    const std::size_t head = huge_page - (reinterpret_cast<std::uintptr_t>(room) % huge_page);
    std::byte* const first = static_cast<std::byte*>(room) + head;
    munmap(room, head);
    if (head < huge_page) munmap(first + length, huge_page - head);
    void* data = mmap(first, bytes, read_write, MAP_SHARED | MAP_FIXED, file, offset);
    const int code = errno;
    if (data == MAP_FAILED) munmap(first, length);
    errno = code;
    return data;
  }

  void remove(Entry entry) noexcept {
    const std::scoped_lock lock(mutex_);
    munmap(entry->data, entry->bytes);
    close_file(*entry);
    mappings_.erase(entry);
  }

  void in_child() noexcept {
    const int saved = errno;
    for (Mapping& mapping : mappings_) {
      if (mapping.shared && !make_private(mapping))
        mprotect(mapping.data, mapping.bytes, PROT_READ);
      mapping.shared = false;
      close_file(mapping);
    }
    errno = saved;
    mutex_.unlock();
  }

  static bool make_private(const Mapping& mapping) noexcept {
    const auto [data, bytes, after_fork, file, shared] = mapping;
    const int flags = MAP_PRIVATE | MAP_NORESERVE | (file < 0 ? MAP_ANONYMOUS : 0);
    if (file >= 0 || after_fork == AfterFork::zeros)
      return mmap(data, bytes, read_write, flags | MAP_FIXED, file, 0) == data;
    void* copy = mmap(nullptr, bytes, read_write, flags, -1, 0);
    if (copy == MAP_FAILED) return false;
    std::memcpy(copy, data, bytes);
    return mremap(copy, bytes, bytes, MREMAP_MAYMOVE | MREMAP_FIXED, data) == data;
  }

  static void close_file(Mapping& mapping) noexcept {
    if (mapping.file >= 0) close(mapping.file);
    mapping.file = -1;
  }

  std::mutex mutex_;
  std::list<Mapping> mappings_;
};

}  // namespace gradsync::detail
