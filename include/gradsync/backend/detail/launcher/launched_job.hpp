#pragma once

// What torchrun, mpirun and srun tell a process through its environment.

#include <charconv>
#include <cstdint>
#include <cstdlib>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <system_error>

#include "gradsync/core/errors.hpp"
#include "gradsync/core/parameter.hpp"

namespace gradsync::detail {

/// An environment variable. One that is empty counts as not set.
class Variable {
 public:
  Variable(const char* name) : name_(name), text_(std::getenv(name)) {}

  explicit operator bool() const noexcept { return !text().empty(); }
  [[nodiscard]] const char* name() const noexcept { return name_; }
  [[nodiscard]] std::string_view text() const noexcept { return text_ == nullptr ? "" : text_; }
  /// "NAME='text'", for a message.
  [[nodiscard]] std::string shown() const { return cat(name_, "=", quote(text())); }

  [[nodiscard]] std::int64_t number(std::int64_t least, std::int64_t most) const {
    std::int64_t value = 0;
    const std::string_view digits = text();
    const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), value);
    if (error != std::errc() || end != digits.data() + digits.size() || value < least ||
        value > most)
      throw UsageError(cat(shown(), " must be a whole number from ", least, " to ", most, "."));
    return value;
  }
  [[nodiscard]] int rank() const { return static_cast<int>(number(0, limits::ranks - 1)); }
  [[nodiscard]] int count() const { return static_cast<int>(number(1, limits::ranks)); }

 private:
  const char* name_;
  const char* text_;
};

/// This process's part in a job, as one launcher describes it.
struct LaunchedJob {
  enum class Hosts : std::uint8_t { unknown, one, several };

  /// Throws `UsageError` unless both variables are set and fit together.
  LaunchedJob(Variable rank_from, Variable size_from) {
    if (!rank_from || !size_from) {
      throw UsageError(cat((rank_from ? rank_from : size_from).shown(), " is set, but ",
                           (rank_from ? size_from : rank_from).name(), " is not. Set both."));
    }
    rank = rank_from.rank();
    size = size_from.count();
    source = cat(rank_from.shown(), " and ", size_from.shown());
    if (rank >= size)
      throw UsageError(cat(source, " contradict each other: a rank must be below the size."));
  }

  /// Learns of the hosts from a count, if that is set, which is `on_one_host` if there is one host.
  void count_hosts(Variable count, int on_one_host) {
    hosts_source = count ? count.shown() : cat(count.name(), " is not set");
    if (!count) return;
    if (count.count() > size) {
      throw UsageError(cat(count.shown(), " contradicts ", source,
                           ": it cannot be more than the job has ranks."));
    }
    hosts = count.count() == on_one_host ? Hosts::one : Hosts::several;
  }

  /// Names the job by these variables, or notes those that are missing.
  void identify(std::initializer_list<Variable> needed, Variable optional) {
    for (const Variable& variable : needed) {
      identity += variable.shown();
      if (!variable) unidentified += cat(unidentified.empty() ? "" : " and ", variable.name());
    }
    identity += optional.shown();
  }

  int rank = 0;
  int size = 1;
  std::string source;  ///< The variables behind those two, for messages.
  Hosts hosts = Hosts::unknown;
  std::string hosts_source;
  std::string identity;      ///< The same on all ranks, and not that of another running job.
  std::string unidentified;  ///< The variables that `identity` lacks.
};

inline LaunchedJob torchrun_job() {
  LaunchedJob job("RANK", "WORLD_SIZE");
  job.count_hosts("LOCAL_WORLD_SIZE", job.size);
  const Variable address("MASTER_ADDR");
  const std::string_view host = address.text();
  if (job.hosts == LaunchedJob::Hosts::unknown &&
      (host == "localhost" || host == "::1" || host.starts_with("127."))) {
    job.hosts = LaunchedJob::Hosts::one;
  }
  job.identify({address, "MASTER_PORT"}, "TORCHELASTIC_RUN_ID");
  return job;
}

/// A batch script and the shell of `salloc` have Slurm's variables too, but are not tasks of
/// srun's.
inline bool in_slurm_step() {
  constexpr std::int64_t last_ordinary_step = 0xfffffff0;
  const Variable step("SLURM_STEP_ID");
  if (!step || step.text().starts_with('-')) return false;
  return step.number(0, 0xffffffff) <= last_ordinary_step;
}

/// The job of mpirun or srun. mpirun comes first, since it starts its daemons with srun.
inline std::optional<LaunchedJob> cluster_job() {
  if (Variable("OMPI_COMM_WORLD_RANK") || Variable("OMPI_COMM_WORLD_SIZE")) {
    LaunchedJob job("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE");
    job.count_hosts("OMPI_COMM_WORLD_LOCAL_SIZE", job.size);
    job.identify({"PMIX_NAMESPACE"}, "OMPI_MCA_orte_precondition_transports");
    return job;
  }
  // MPICH's. srun can set the first two as well, but not the third.
  const bool hydra = Variable("MPI_LOCALNRANKS") || !in_slurm_step();
  if (hydra && (Variable("PMI_RANK") || Variable("PMI_SIZE"))) {
    LaunchedJob job("PMI_RANK", "PMI_SIZE");
    job.count_hosts("MPI_LOCALNRANKS", job.size);
    job.identify({"MASTER_ADDR", "MASTER_PORT"}, "SLURM_JOB_ID");
    return job;
  }
  if (!in_slurm_step()) return std::nullopt;
  // SLURM_NTASKS may be the whole allocation's.
  const Variable tasks("SLURM_STEP_NUM_TASKS");
  LaunchedJob job("SLURM_PROCID", tasks ? tasks : "SLURM_NTASKS");
  job.count_hosts("SLURM_STEP_NUM_NODES", Variable("SLURM_HET_SIZE") ? 0 : 1);
  job.identify({"SLURM_JOB_ID", "SLURM_STEP_ID"}, "SLURM_CLUSTER_NAME");
  return job;
}

inline LaunchedJob innermost_job() {
  const Variable rank("RANK");
  const Variable size("WORLD_SIZE");
  if (Variable("TORCHELASTIC_RUN_ID") && (rank || size)) return torchrun_job();
  const std::optional<LaunchedJob> outer = cluster_job();
  if (!outer) {
    if (rank || size) return torchrun_job();
    if (const Variable job("SLURM_JOB_ID"); job) {
      throw UsageError(cat(job.shown(),
                           " is set, but SLURM_STEP_ID names no step of srun's, so this process "
                           "is not one of the job's tasks. Start the program with srun."));
    }
    throw UsageError(
        "no launcher has started this process: none of RANK and WORLD_SIZE (torchrun), "
        "OMPI_COMM_WORLD_RANK or PMI_RANK (mpirun), and SLURM_PROCID with SLURM_STEP_ID (srun) is "
        "set. For one process, set RANK=0 and WORLD_SIZE=1.");
  }
  // Each of the outer launcher's tasks may have started several ranks, as torchrun would.
  if (rank && size && Variable("LOCAL_RANK") && size.count() > outer->size) return torchrun_job();
  const auto require_equal = [&](const Variable& variable, int value, int expected) {
    if (value == expected) return;
    throw UsageError(cat(variable.shown(), " contradicts ", outer->source, ". Unset ",
                         variable.name(), ", or make it agree."));
  };
  if (size) require_equal(size, size.count(), outer->size);
  if (rank) require_equal(rank, rank.rank(), outer->rank);
  return *outer;
}

/// Variables that an earlier launcher has left would make each of another's tasks train alone.
inline void require_meant_alone(const LaunchedJob& job) {
  if (job.size > 1 || Variable("GRADSYNC_JOB_ID")) return;
  const char* const step_tasks =
      Variable("SLURM_STEP_NUM_TASKS") ? "SLURM_STEP_NUM_TASKS" : "SLURM_NTASKS";
  for (const char* name : {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", step_tasks}) {
    const Variable tasks(name);
    if (!tasks || (name == step_tasks && !in_slurm_step()) || tasks.count() == 1) continue;
    throw UsageError(cat(job.source, " make a job of one rank, but ", tasks.shown(),
                         ". Unset the stale ones, or set GRADSYNC_JOB_ID if each task is meant to "
                         "train alone."));
  }
}

/// The job of the innermost launcher. Throws a `UsageError` that names the variables at fault.
inline LaunchedJob launched_job() {
  LaunchedJob job = innermost_job();
  require_meant_alone(job);
  return job;
}

}  // namespace gradsync::detail
