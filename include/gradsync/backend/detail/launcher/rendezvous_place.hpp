#pragma once

#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <string>
#include <system_error>

#include "gradsync/backend/detail/launcher/launched_job.hpp"
#include "gradsync/backend/detail/local/process.hpp"
#include "gradsync/detail/util/hash.hpp"

namespace gradsync::detail {

/// Where a job's ranks leave files for each other: their folder, and the start of their names.
struct RendezvousPlace {
  std::string folder;
  std::string stem;
};

/// So that a later change of the working directory does no harm.
inline std::string absolute_folder(const std::string& folder) {
  std::error_code error;
  if (!folder.empty() && folder.find('\0') == std::string::npos) {
    std::string absolute = std::filesystem::absolute(folder, error);
    if (!error) return absolute;
  }
  throw UsageError(cat("the ranks need a folder to meet in, and ", quote(folder), " names none."));
}

/// A folder on this host that only this user can enter.
inline std::string private_folder() {
  const Variable temporary("TMPDIR");
  std::string folder =
      absolute_folder(cat(temporary ? temporary.text() : "/tmp", "/gradsync-", geteuid()));
  struct stat status{};
  std::string problem;
  if ((mkdir(folder.c_str(), S_IRWXU) != 0 && errno != EEXIST) ||
      lstat(folder.c_str(), &status) != 0) {
    problem = std::generic_category().message(errno);
  } else if (!S_ISDIR(status.st_mode) || status.st_uid != geteuid() ||
             (status.st_mode & (S_IWGRP | S_IWOTH)) != 0) {
    problem = "it is not this user's alone";
  }
  if (problem.empty()) return folder;
  throw BackendError(cat("the ranks cannot meet in ", quote(folder), " (", problem,
                         "). Set GRADSYNC_RENDEZVOUS_DIR or TMPDIR to another folder."));
}

/// Throws a `UsageError` that names the variables which are missing. A lone rank needs none.
inline RendezvousPlace rendezvous_place(const LaunchedJob& job) {
  if (job.size == 1) return {};
  const Variable name("GRADSYNC_JOB_ID");
  if (!name && !job.unidentified.empty()) {
    throw UsageError(cat(job.source, " are set, but nothing tells this job from another. Set ",
                         job.unidentified, ", or GRADSYNC_JOB_ID, to the same on every rank."));
  }
  const bool one_host = job.hosts == LaunchedJob::Hosts::one;
  const Variable folder("GRADSYNC_RENDEZVOUS_DIR");
  if (!folder && !one_host) {
    throw UsageError(cat("the job's ", job.size, " ranks ",
                         job.hosts == LaunchedJob::Hosts::several ? "are" : "may be",
                         " on several hosts (", job.hosts_source,
                         "), but GRADSYNC_RENDEZVOUS_DIR is not set. Set it to a folder that all "
                         "hosts share."));
  }
  // Jobs on two hosts may both be at "localhost:29500".
  const auto hash = Hash().add(name ? name.text() : job.identity).add(one_host ? boot_id() : "");
  return {folder ? absolute_folder(std::string(folder.text())) : private_folder(),
          cat(hash.value(), ".")};
}

}  // namespace gradsync::detail
