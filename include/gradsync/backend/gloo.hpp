#pragma once

#include <memory>
#include <string>
#include <utility>

#include "gradsync/backend/detail/gloo/collectives.hpp"
#include "gradsync/backend/detail/gloo/standalone/connector.hpp"
#include "gradsync/backend/detail/gloo/standalone/folder_store.hpp"
#include "gradsync/backend/detail/gloo/standalone/interface.hpp"
#include "gradsync/backend/detail/launcher/rendezvous_place.hpp"
#include "gradsync/backend/shared_memory.hpp"
#include "gradsync/core/parameter.hpp"

namespace gradsync::backend {

/// Settings of `Gloo`.
struct GlooOptions {
  /// The network interface to listen on, such as "eth0". Empty means that of `GLOO_SOCKET_IFNAME`,
  /// or else the address of the host's name.
  std::string interface{};
};

/// Host memory, over TCP, on the Gloo library alone. Link `gradsync::gloo`. It needs Linux.
///
/// Slices are summed in rank order, so the bits equal those of the other host backends. The
/// backends of one folder must be opened in the same order on every rank. No constructor is
/// collective. If SIGPIPE would end the process, `open` gives it a handler that does nothing.
class Gloo : public detail::GlooCollectives {
 public:
  /// The ranks find each other through files in `folder`, which all of them must see and which is
  /// made if it is missing. Jobs may use one folder one after another, but not at the same time.
  /// Throws `UsageError` for a rank outside the size, no folder or an unknown interface.
  Gloo(int rank, int size, const std::string& folder, const GlooOptions& options = {})
      : Gloo(library_of(size, {detail::absolute_folder(folder), ""},
                        detail::choose_interface(options.interface)),
             rank, size) {}

  /// This process's rank in the job that torchrun, srun or mpirun has started. Throws a
  /// `UsageError` that names the variables, if some are missing or contradict each other.
  static Gloo from_environment() {
    const detail::LaunchedJob job = detail::launched_job();
    const detail::RendezvousPlace place = detail::rendezvous_place(job);
    return {library_of(job.size, place, detail::interface_for(job)), job.rank, job.size};
  }

  /// A backend with the same ranks, for another reducer.
  [[nodiscard]] Gloo duplicate() const { return {library(), rank(), size()}; }

 private:
  Gloo(detail::GlooLibrary library, int rank, int size)
      : GlooCollectives(std::move(library), rank, size) {}

  static detail::GlooLibrary library_of(int size, const detail::RendezvousPlace& place,
                                        const std::string& interface) {
    if (size > limits::ranks) {
      throw UsageError(
          detail::cat("a group needs 1 to ", limits::ranks, " ranks, not ", size, "."));
    }
    std::shared_ptr<detail::KeyStore> store;
    if (size > 1) store = std::make_shared<detail::FolderStore>(place.folder, place.stem);
    const auto connector = [store,
                            interface = store ? interface : "lo"](const std::string& prefix) {
      return std::make_shared<detail::StandaloneConnector>(store, prefix, interface);
    };
    return {.name = "Gloo", .store = store, .connector = connector, .reads_sign_ins = true};
  }
};

static_assert(SlicingBackend<Gloo> && SubgroupBackend<Gloo>);

/// The backend for a process that torchrun, srun or mpirun has started: shared memory within each
/// host, and `Gloo::from_environment()` between them. Call it once for each reducer.
inline SharedMemory<Gloo> from_environment() { return SharedMemory(Gloo::from_environment()); }

}  // namespace gradsync::backend
