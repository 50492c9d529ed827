// Under torchrun, srun or mpirun this process is one rank. Otherwise it starts the ranks itself.

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <string>
#include <system_error>
#include <utility>

#include "gradsync/backend/gloo.hpp"
#include "gradsync/backend/processes.hpp"
#include "job.hpp"

namespace {

namespace backend = gradsync::backend;

bool has_launcher() {
  constexpr std::array names{"RANK", "WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "PMI_RANK",
                             "SLURM_STEP_ID"};
  return std::ranges::any_of(names, [](const char* name) { return std::getenv(name) != nullptr; });
}

void as_one_rank(const train::Settings& settings) {
  train::train_in_process(settings, [&]() -> backend::Any {
    if (settings.shared_memory) return backend::from_environment();
    return backend::Gloo::from_environment();
  });
}

struct TemporaryFolder {
  TemporaryFolder() {
    if (mkdtemp(path.data()) == nullptr)
      throw std::system_error(errno, std::generic_category(), "cannot make " + path);
  }
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path, ignored);
  }

  std::string path = std::filesystem::temp_directory_path() / "train-gloo.XXXXXX";
};

void as_all_ranks(const train::Settings& settings) {
  const TemporaryFolder folder;
  train::train_on_processes(settings, [&](const backend::Processes& me) -> backend::Any {
    backend::Gloo gloo(me.rank(), me.size(), folder.path, {.interface = "lo"});
    if (settings.shared_memory) return backend::SharedMemory(std::move(gloo));
    return gloo;
  });
}

}  // namespace

int main(int argc, char** argv) {
  return train::run_program(argc, argv, "gloo", has_launcher() ? as_one_rank : as_all_ranks);
}
