#include <sys/stat.h>

#include <sstream>

#include "backend/forked/ranks.hpp"
#include "gradsync/backend/gloo.hpp"

namespace forked {
namespace {

/// Makes "NAME=value" words the whole environment, with `rank` for each "%". Only for a rank.
void set_environment(std::string words, int rank, const TemporaryFolder& folder) {
  clearenv();
  setenv("TMPDIR", folder.path.c_str(), 1);
  std::ranges::replace(words, '%', static_cast<char>('0' + rank));
  std::istringstream stream(words);
  for (std::string word; stream >> word;) {
    const std::string value = word.substr(word.find('=') + 1);
    setenv(word.substr(0, word.find('=')).c_str(),
           (value == "FOLDER" ? folder.path : value).c_str(), 1);
  }
}

const std::string torchrun =
    " RANK=% WORLD_SIZE=2 LOCAL_RANK=% LOCAL_WORLD_SIZE=2 MASTER_ADDR=a MASTER_PORT=29500 "
    "TORCHELASTIC_RUN_ID=none ";
const std::string srun =
    " SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_PROCID=% SLURM_NTASKS=16 SLURM_STEP_NUM_TASKS=2 "
    "SLURM_STEP_NUM_NODES=1 ";
const std::string open_mpi =
    " OMPI_COMM_WORLD_RANK=% OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_SIZE=2 PMIX_NAMESPACE=9 ";
const std::string mpich = " PMI_RANK=% PMI_SIZE=2 MPI_LOCALNRANKS=2 ";
const std::string one_task = srun + " SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1 ";
const std::string sbatch = " SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_NTASKS=16 ";

TEST_SUITE("gloo") {
  TEST_CASE("the innermost launcher's variables make the ranks of one job") {
    const TemporaryFolder folder;
    const std::vector<std::string> launches{
        torchrun,
        srun,
        open_mpi,
        mpich + "GRADSYNC_JOB_ID=../any/text",
        one_task + torchrun,
        one_task + open_mpi,
        sbatch + open_mpi,
        one_task + mpich + "GRADSYNC_JOB_ID=1",
        one_task + torchrun + "TORCHELASTIC_RUN_ID=",
        srun + "PMI_RANK=% PMI_SIZE=2",
        srun + "RANK=% WORLD_SIZE=2",
        srun +
            "WORLD_SIZE=2 SLURM_STEP_NUM_NODES=2 GRADSYNC_RENDEZVOUS_DIR=FOLDER "
            "GLOO_SOCKET_IFNAME=lo,other",
        "RANK=% WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT=1"};
    CHECK_NOTHROW(run_processes(2, [&](const Processes& rank) {
      for (const std::string& words : launches) {
        set_environment(words, rank.rank(), folder);
        AnyReducer reducer = small_reducer(backend::from_environment());
        expect(reducer.rank() == rank.rank() && reducer.size() == 2, words);
        step(reducer);
      }
      set_environment("RANK=0 WORLD_SIZE=1 TMPDIR=/nowhere", 0, folder);
      AnyReducer alone = small_reducer(backend::from_environment());
      step(alone);
    }));
  }

  TEST_CASE("two jobs that start together in one folder do not mix") {
    const TemporaryFolder folder;
    for (const std::string& launch :
         {torchrun + "MASTER_PORT=", srun + "SLURM_STEP_ID=", open_mpi + "PMIX_NAMESPACE="}) {
      CHECK_NOTHROW(run_processes(4, [&](const Processes& rank) {
        const int job = rank.rank() / 2;
        set_environment(cat(launch, job), rank.rank() % 2, folder);
        backend::Channel channel(backend::from_environment(), {.deadline = Seconds(20)});
        std::uint64_t members = 1U << unsigned(rank.rank());
        channel.combine_bits({&members, 1});
        expect(members == 3U << unsigned(2 * job));
      }));
    }
  }

  TEST_CASE("missing and contradictory variables are named") {
    const TemporaryFolder folder;
    const std::vector<std::pair<std::string, std::string>> refusals{
        {"", "none of RANK and WORLD_SIZE (torchrun), OMPI_COMM_WORLD_RANK"},
        {"RANK=0", "RANK='0' is set, but WORLD_SIZE is not"},
        {torchrun + "RANK=", "WORLD_SIZE='2' is set, but RANK is not"},
        {torchrun + "RANK=2", "RANK='2' and WORLD_SIZE='2' contradict each other"},
        {torchrun + "RANK=-1", "RANK='-1' must be a whole number from 0"},
        {torchrun + "WORLD_SIZE=2x", "WORLD_SIZE='2x' must be a whole number from 1 to 65536"},
        {torchrun + "WORLD_SIZE=99999999999999999999", "must be a whole number"},
        {torchrun + "LOCAL_WORLD_SIZE=3", "LOCAL_WORLD_SIZE='3' contradicts RANK='1' and WORLD"},
        {torchrun + "MASTER_ADDR= MASTER_PORT=",
         "Set MASTER_ADDR and MASTER_PORT, or GRADSYNC_JOB"},
        {torchrun + "LOCAL_WORLD_SIZE=1", "(LOCAL_WORLD_SIZE='1'), but GRADSYNC_RENDEZVOUS_DIR"},
        {torchrun + "LOCAL_WORLD_SIZE=", "(LOCAL_WORLD_SIZE is not set), but GRADSYNC_RENDEZVOUS"},
        {torchrun + "GLOO_SOCKET_IFNAME=nope", "GLOO_SOCKET_IFNAME='nope' is no network interface"},
        {sbatch, "SLURM_STEP_ID names no step"},
        {srun + "SLURM_STEP_ID=4294967290", "Start the program with srun"},
        {srun + "SLURM_PROCID=", "but SLURM_PROCID is not"},
        {srun + "SLURM_STEP_NUM_NODES=2",
         "(SLURM_STEP_NUM_NODES='2'), but GRADSYNC_RENDEZVOUS_DIR"},
        {srun + "RANK=0 WORLD_SIZE=2", "RANK='0' contradicts SLURM_PROCID='1'"},
        {open_mpi + "RANK=0 WORLD_SIZE=1",
         "WORLD_SIZE='1' contradicts OMPI_COMM_WORLD_RANK='1' and"},
        {open_mpi + "OMPI_COMM_WORLD_SIZE=", "but OMPI_COMM_WORLD_SIZE is not"},
        {srun + "OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=1", "but SLURM_STEP_NUM_TASKS='2'"},
        {open_mpi + "RANK=0 WORLD_SIZE=1 TORCHELASTIC_RUN_ID=x", "but OMPI_COMM_WORLD_SIZE='2'"},
        {mpich, "or GRADSYNC_JOB_ID"}};
    CHECK_NOTHROW(run_processes(1, [&](const Processes&) {
      for (const auto& [words, message] : refusals) {
        set_environment(words, 1, folder);
        thrown<UsageError>(message, [] { backend::from_environment(); });
      }
    }));
  }

  TEST_CASE("a temporary folder that others can write to is refused") {
    const TemporaryFolder folder;
    const std::string shared = cat(folder.path, "/gradsync-", geteuid());
    REQUIRE((mkdir(shared.c_str(), 0) == 0 && chmod(shared.c_str(), 0777) == 0));
    thrown<BackendError>("not this user's alone", [&] {
      run_processes(1, [&](const Processes&) {
        set_environment(torchrun, 0, folder);
        backend::from_environment();
      });
    });
  }
}

}  // namespace
}  // namespace forked
