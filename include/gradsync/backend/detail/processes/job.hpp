#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <system_error>

#include "gradsync/backend/detail/descriptor.hpp"
#include "gradsync/backend/detail/local/futex.hpp"
#include "gradsync/backend/detail/processes/rank_result.hpp"
#include "gradsync/backend/detail/shm/shared_mappings.hpp"

namespace gradsync::detail {

/// The memory file that `run_processes` shares with its ranks. It begins with what the parent and
/// the ranks tell each other, and each channel appends a region. Failures are `ResourceError`s.
class ProcessJob {
 public:
  explicit ProcessJob(int size)
      : size_(size),
        header_bytes_(whole_pages(sizeof(Header) + (index(size) * sizeof(RankResult)))),
        end_(header_bytes_) {
    file_.number = memfd_create("gradsync-job", MFD_CLOEXEC);
    if (file_.number < 0) fail(errno);
    header_ = map(0, header_bytes_);
  }

  [[nodiscard]] int size() const noexcept { return size_; }

  /// For a rank, right after the fork, which has made the parent's mapping private.
  void attach() { header_ = map(0, header_bytes_); }

  /// No rank runs the caller's code before all exist.
  void start() const noexcept {
    header().started.store(1);
    wake_all(header().started);
  }
  void await_start() const noexcept {
    while (header().started.load() == 0) sleep_while(header().started, 0);
  }

  /// The parent notes each rank whose process has ended. The first one stands.
  void note_ended(int rank) const noexcept {
    int none = 0;
    header().first_ended.compare_exchange_strong(none, rank + 1);
  }
  [[nodiscard]] std::optional<int> first_ended() const noexcept {
    const int number = header().first_ended.load();
    return number == 0 ? std::nullopt : std::optional(number - 1);
  }

  [[nodiscard]] RankResult& result(int rank) const noexcept {
    return reinterpret_cast<RankResult*>(&header() + 1)[rank];
  }

  /// Zeroed memory that the ranks' n-th calls share. They must ask for the same `bytes`. Its pages
  /// go back to the system once every rank has let go of it.
  Buffer next_region(std::size_t bytes) {
    const std::size_t length = whole_pages(sizeof(RegionHeader) + bytes);
    const Buffer region = map(end_.fetch_add(length), length);
    auto* const first = static_cast<RegionHeader*>(region.get());
    return {first + 1, [region, first, length, size = size_](void* /*data*/) {
              if (first->released.fetch_add(1) + 1 == size) madvise(first, length, MADV_REMOVE);
            }};
  }

 private:
  struct alignas(64) Header {
    std::atomic<std::uint32_t> started;
    std::atomic<int> first_ended;  ///< That rank plus one.
  };
  struct alignas(64) RegionHeader {
    std::atomic<int> released;
  };

  static std::size_t index(int rank) noexcept { return static_cast<std::size_t>(rank); }
  static std::size_t whole_pages(std::size_t bytes) noexcept {
    const auto page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
    return (bytes + page - 1) / page * page;
  }
  [[nodiscard]] Header& header() const noexcept { return *static_cast<Header*>(header_.get()); }

  [[noreturn]] static void fail(int code) {
    throw ResourceError(cat("could not make the ranks' shared memory (",
                            std::generic_category().message(code),
                            "). See `ulimit -a`, or use fewer ranks or reducers."));
  }

  /// Reserves the pages first, so that touching them cannot raise SIGBUS.
  [[nodiscard]] Buffer map(std::size_t offset, std::size_t bytes) const {
    rlimit limit{};  // the kernel answers this excess with a signal
    if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && offset + bytes > limit.rlim_cur) fail(EFBIG);
    while (fallocate(file_.number, 0, static_cast<off_t>(offset), static_cast<off_t>(bytes)) != 0) {
      if (errno != EINTR) fail(errno);
    }
    try {
      return SharedMappings::map(file_.number, bytes, AfterFork::zeros, offset);
    } catch (const std::system_error& error) {
      fail(error.code().value());
    }
  }

  int size_;
  std::size_t header_bytes_;
  std::atomic<std::size_t> end_;  ///< Of the regions that this process has asked for.
  Descriptor file_;
  Buffer header_;
};

}  // namespace gradsync::detail
