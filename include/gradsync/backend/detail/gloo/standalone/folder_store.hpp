#pragma once

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <random>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include "gradsync/backend/detail/descriptor.hpp"
#include "gradsync/backend/detail/gloo/library.hpp"

namespace gradsync::detail {

/// A file for each key, in a folder that all ranks see. It takes no locks, which shared file
/// systems may lack and a stopped rank would hold. Gloo's own file store cannot count or erase.
class FolderStore final : public KeyStore {
 public:
  /// The folder is made at the first write. The files' names begin with `stem`.
  FolderStore(std::string folder, std::string stem)
      : folder_(std::move(folder)), stem_(std::move(stem)) {}

  void set(const std::string& key, const std::string& value) override {
    const Draft draft(*this, value);
    if (rename(draft.path.c_str(), path(key).c_str()) != 0) fail("write to", errno);
  }

  void set_if_absent(const std::string& key, const std::string& value) override {
    const Draft draft(*this, value);
    if (link(draft.path.c_str(), path(key).c_str()) != 0 && errno != EEXIST)
      fail("write to", errno);
  }

  bool has_all(const std::vector<std::string>& keys) override {
    refresh();
    return std::ranges::all_of(
        keys, [&](const std::string& key) { return access(path(key).c_str(), F_OK) == 0; });
  }

  std::optional<std::string> find(const std::string& key) override {
    refresh();
    const Descriptor file(open(path(key).c_str(), O_RDONLY | O_CLOEXEC));
    std::string value;
    std::array<char, 4096> block{};
    for (ssize_t length = 0; file.number >= 0 && length >= 0;) {
      length = read(file.number, block.data(), block.size());
      if (length == 0) return value;
      if (length > 0) value.append(block.data(), static_cast<std::size_t>(length));
    }
    if (errno != ENOENT && errno != ESTALE) fail("read", errno);
    return std::nullopt;
  }

  /// The count is the file's length.
  std::int64_t count(const std::string& key, bool increment) override {
    const Descriptor file(create(path(key), O_APPEND));
    struct stat status{};
    if ((increment && write(file.number, "+", 1) != 1) || fstat(file.number, &status) != 0)
      fail("write to", errno);
    return status.st_size;
  }

  void erase(const std::string& key) override { (void)unlink(path(key).c_str()); }

 private:
  /// A whole value under a name of its own, so that no reader sees a part of it.
  struct Draft {
    Draft(const FolderStore& store, const std::string& value) {
      std::random_device random;
      path = store.path(cat("draft-", random(), "-", random()));
      const Descriptor file(store.create(path, O_EXCL));
      errno = ENOSPC;  // what a short write means
      if (std::cmp_equal(write(file.number, value.data(), value.size()), value.size())) return;
      const int cause = errno;
      (void)unlink(path.c_str());
      store.fail("write to", cause);
    }
    Draft(const Draft&) = delete;
    Draft& operator=(const Draft&) = delete;
    ~Draft() { (void)unlink(path.c_str()); }

    std::string path;
  };

  [[nodiscard]] std::string path(std::string key) const {
    std::ranges::replace(key, '/', '.');
    return cat(folder_, "/", stem_, key);
  }

  [[nodiscard]] int create(const std::string& name, int flags) const {
    const auto attempt = [&] {
      return open(name.c_str(), O_WRONLY | O_CREAT | O_NOFOLLOW | O_CLOEXEC | flags, 0600);
    };
    int file = attempt();
    if (file < 0 && errno == ENOENT) {
      std::error_code error;
      std::filesystem::create_directories(folder_, error);
      if (error) fail("create", error.value());
      file = attempt();
    }
    if (file < 0) fail("write to", errno);
    return file;
  }

  /// NFS remembers that a file was absent until it looks at the folder again, as it does on `open`.
  void refresh() const { const Descriptor folder(open(folder_.c_str(), O_RDONLY | O_CLOEXEC)); }

  [[noreturn]] void fail(const char* verb, int cause) const {
    const std::string text = cat("could not ", verb, " the rendezvous folder ", quote(folder_),
                                 " (", std::generic_category().message(cause), ")");
    for (const int shortage : {EMFILE, ENFILE, ENOMEM, ENOSPC, EDQUOT}) {
      if (cause == shortage) throw ResourceError(text + ". See `ulimit -n` and the free space.");
    }
    throw BackendError(text + ". It must be one that every rank can write to.");
  }

  std::string folder_;
  std::string stem_;
};

}  // namespace gradsync::detail
