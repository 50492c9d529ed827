#include <filesystem>
#include <fstream>

#include "support/gpu.hpp"

namespace gpu {
namespace {

struct IdFolder {
  IdFolder() {
    std::string name = std::filesystem::temp_directory_path() / "gradsync-id-XXXXXX";
    REQUIRE(mkdtemp(name.data()) != nullptr);
    path = name;
  }
  IdFolder(const IdFolder&) = delete;
  ~IdFolder() { std::filesystem::remove_all(path); }
  std::filesystem::path path;
};

TEST_CASE("ranks meet through a file, which is gone once they have met") {
  const IdFolder folder;
  once([&] {
    run_threads(std::min(3, device_count()), [&](const backend::Threads& end) {
      backend::Nccl nccl(bootstrap_by_file(end.rank(), end.size(), folder.path / "id"),
                         {.device = end.rank()});
      Watch watch;
      nccl.open(watch);
      std::uint64_t word = 1U << static_cast<unsigned>(end.rank());
      nccl.combine_bits({&word, 1}, watch);
      CHECK(word + 1 == 1U << static_cast<unsigned>(end.size()));
      CHECK(std::filesystem::is_empty(folder.path));
    });
  });
}

TEST_CASE("the id file is private, and never replaces or removes another file") {
  const IdFolder folder;
  const std::string path = folder.path / "id";
  Watch watch({.deadline = Seconds(0.05), .log = [](std::string_view) {}});
  ncclUniqueId id{};
  const auto share = [&](int rank, const std::string& where) {
    bootstrap_by_file(rank, 2, where).share_id(id, watch);
  };
  {
    const NcclBootstrap writer = bootstrap_by_file(0, 2, path);
    writer.share_id(id, watch);
    using std::filesystem::perms;
    CHECK(std::filesystem::status(path).permissions() == (perms::owner_read | perms::owner_write));
  }
  const auto timeout = thrown_by<TimeoutError>([&] { share(1, path); });
  CHECK((timeout && timeout->ranks() == std::vector{0}));
  check_throws<BackendError>("could not create", [&] { share(0, path + "/no/folder"); });

  std::ofstream(path) << "a checkpoint";
  check_throws<BackendError>("Use a new path", [&] { share(0, path); });
  check_throws<BackendError>("does not hold an NCCL id", [&] { share(1, path); });
  CHECK(std::filesystem::file_size(path) == 12);
  CHECK(std::distance(std::filesystem::directory_iterator(folder.path), {}) == 1);
}

}  // namespace
}  // namespace gpu
