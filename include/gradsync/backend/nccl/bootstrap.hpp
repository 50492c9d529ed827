#pragma once

#include <fcntl.h>
#include <nccl.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <cstdint>
#include <cstdlib>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <system_error>
#include <thread>
#include <utility>

#include "gradsync/core/watch.hpp"

namespace gradsync {

/// How ranks with no host backend find each other. Set one of the two callbacks. Both are
/// collective, and should call `Watch::check` while they wait.
struct NcclBootstrap {
  int rank = 0;
  int size = 1;
  /// Copies rank 0's id to the others, once. The step record then travels over NCCL, which makes
  /// the host wait for the GPU once a step.
  std::function<void(ncclUniqueId& id, Watch& watch)> share_id{};
  /// ORs host memory over the ranks, in place. It carries the id and every step record.
  std::function<void(std::span<std::uint64_t> words, Watch& watch)> combine_bits{};
};

namespace detail::gpu {

/// A file that carries NCCL's id from rank 0 to the others.
class IdFile {
 public:
  explicit IdFile(std::string path) : path_(std::move(path)) {}
  IdFile(const IdFile&) = delete;
  IdFile& operator=(const IdFile&) = delete;
  ~IdFile() {
    if (written_) (void)unlink(path_.c_str());
  }

  // A link appears whole or not at all, and never replaces a file.
  void write(const ncclUniqueId& id) {
    std::string draft = path_ + ".XXXXXX";
    const int file = mkstemp(draft.data());
    if (file < 0) fail("create", errno);
    bool done = ::write(file, &id, sizeof(id)) == static_cast<ssize_t>(sizeof(id));
    done = close(file) == 0 && done && link(draft.c_str(), path_.c_str()) == 0;
    const int cause = errno;
    (void)unlink(draft.c_str());
    if (!done) fail("create", cause);
    written_ = true;
  }

  void read(ncclUniqueId& id, Watch& watch) const {
    int file = -1;
    while ((file = open(path_.c_str(), O_RDONLY | O_CLOEXEC)) < 0) {
      if (errno != ENOENT) fail("read", errno);
      try {
        watch.check();
      } catch (const TimeoutError&) {
        throw TimeoutError(cat("rank 0 did not write ", quote(path_)), {{}, {0}});
      }
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
    }
    const bool whole = lseek(file, 0, SEEK_END) == static_cast<off_t>(sizeof(id)) &&
                       pread(file, &id, sizeof(id), 0) == static_cast<ssize_t>(sizeof(id));
    (void)close(file);
    if (!whole) throw BackendError(cat(quote(path_), " does not hold an NCCL id. ", advice));
  }

 private:
  static constexpr const char* advice =
      "Use a new path for each run, in a folder that all ranks share.";

  [[noreturn]] void fail(const char* verb, int cause) const {
    throw BackendError(cat("could not ", verb, " ", quote(path_), ": ",
                           std::generic_category().message(cause), ". ", advice));
  }

  std::string path_;
  bool written_ = false;
};

}  // namespace detail::gpu

/// Shares the id through a file at `path`, which must not exist yet and which all ranks must see.
/// Only its owner can read it, and rank 0 removes it once the ranks have met.
inline NcclBootstrap bootstrap_by_file(int rank, int size, std::string path) {
  auto file = std::make_shared<detail::gpu::IdFile>(std::move(path));
  return {rank, size, [rank, file = std::move(file)](ncclUniqueId& id, Watch& watch) {
            if (rank == 0) {
              file->write(id);
            } else {
              file->read(id, watch);
            }
          }};
}

}  // namespace gradsync
