#pragma once

// The C functions for MPI, Gloo and NCCL. Each exists in every build, and refuses by name if its
// library was left out.

#include <memory>
#include <string>
#include <utility>

#include "gradsync/c_api/arguments.hpp"
#include "gradsync/c_api/backend_handle.hpp"
#include "gradsync/c_api/elastic_group_handle.hpp"
#if GRADSYNC_C_MPI
#include "gradsync/backend/mpi.hpp"
#endif
#if GRADSYNC_C_GLOO
#include "gradsync/backend/gloo.hpp"
#include "gradsync/elastic/gloo.hpp"
#endif

namespace gradsync::detail::c {

using BackendHandle = std::unique_ptr<gradsync_backend>;

[[noreturn]] inline void refuse_missing(const char* library, const char* option) {
  throw UsageError(cat("this gradsync library was built without ", library,
                       ". Install that, and build it again with -D", option, "=ON."));
}

#if GRADSYNC_C_MPI
inline BackendHandle mpi_handle(const gradsync_mpi_options& given) {
  if (!mpi_is_running()) {
    throw UsageError("MPI is not running. Call gradsync_mpi_start or MPI_Init_thread first.");
  }
  backend::MpiOptions options{.native_all_reduce = given.native_all_reduce != 0};
  if (given.chunk_bytes != 0) options.chunk_bytes = given.chunk_bytes;
  MPI_Comm comm = MPI_COMM_WORLD;
  if (given.communicator != nullptr) comm = *static_cast<const MPI_Comm*>(given.communicator);
  return std::make_unique<gradsync_backend>(
      [comm, options] { return backend::Any(backend::Mpi(comm, options)); });
}

inline void keep_mpi_running(bool on) {
  static backend::MpiSession* session = nullptr;  // an exit after a failure must not wait for peers
  if (!on) delete std::exchange(session, nullptr);
  if (on && session == nullptr) session = new backend::MpiSession();
}
#else
inline BackendHandle mpi_handle(const gradsync_mpi_options& /*given*/) {
  refuse_missing("MPI", "GRADSYNC_C_MPI");
}
inline void keep_mpi_running(bool /*on*/) { refuse_missing("MPI", "GRADSYNC_C_MPI"); }
#endif

#if GRADSYNC_C_GLOO
inline std::string text_of(const char* some) { return some == nullptr ? "" : some; }

inline BackendHandle gloo_handle(const gradsync_gloo_options& given) {
  const auto root =
      std::make_shared<backend::Gloo>(given.rank, given.size, text_of(given.folder),
                                      backend::GlooOptions{text_of(given.network_interface)});
  return std::make_unique<gradsync_backend>([root] { return backend::Any(root->duplicate()); });
}

inline BackendHandle environment_handle() {
  return std::make_unique<gradsync_backend>(
      [] { return backend::Any(backend::from_environment()); });
}

inline ElasticGroup gloo_group(int size, const char* folder, const char* interface, bool shared) {
  return elastic_gloo(0, size, text_of(folder), {text_of(interface)}, shared);
}
#else
inline BackendHandle gloo_handle(const gradsync_gloo_options& /*given*/) {
  refuse_missing("Gloo", "GRADSYNC_C_GLOO");
}
inline BackendHandle environment_handle() { refuse_missing("Gloo", "GRADSYNC_C_GLOO"); }
inline ElasticGroup gloo_group(int /*size*/, const char* /*folder*/, const char* /*interface*/,
                               bool /*shared*/) {
  refuse_missing("Gloo", "GRADSYNC_C_GLOO");
}
#endif

#if !GRADSYNC_C_NCCL
// Weak, so that the tests can put the simulated runtime in its place.
[[gnu::weak]] std::function<backend::Any()> nccl_maker(const gradsync_nccl_options& /*options*/) {
  refuse_missing("NCCL", "GRADSYNC_C_NCCL");
}
[[gnu::weak]] UpdateRule gpu_adamw(ReducerBase& /*reducer*/, const AdamWOptions& /*options*/,
                                   const AdjustAdamW& /*adjust*/) {
  refuse_missing("NCCL", "GRADSYNC_C_NCCL");
}
#endif

extern "C" {

int gradsync_features(void) {
  int features = 0;
  if (GRADSYNC_C_MPI) features |= GRADSYNC_WITH_MPI;
  if (GRADSYNC_C_GLOO) features |= GRADSYNC_WITH_GLOO;
  if (GRADSYNC_C_NCCL) features |= GRADSYNC_WITH_NCCL;
  return features;
}

gradsync_status gradsync_mpi_start(void) {
  return status_of([] { keep_mpi_running(true); });
}

gradsync_status gradsync_mpi_end(void) {
  return status_of([] { keep_mpi_running(false); });
}

gradsync_status gradsync_backend_mpi(const gradsync_mpi_options* options,
                                     gradsync_backend** backend) {
  return create(backend, "backend", [&] { return mpi_handle(read_options(options)); });
}

gradsync_status gradsync_backend_gloo(const gradsync_gloo_options* options,
                                      gradsync_backend** backend) {
  return create(backend, "backend", [&] { return gloo_handle(read_struct(options)); });
}

gradsync_status gradsync_backend_from_environment(gradsync_backend** backend) {
  return create(backend, "backend", environment_handle);
}

gradsync_status gradsync_elastic_gloo(int size, const char* folder, const char* network_interface,
                                      int shared_memory, gradsync_elastic_group** group) {
  return create(group, "group", [&] {
    return std::make_unique<gradsync_elastic_group>(
        gloo_group(size, folder, network_interface, shared_memory != 0));
  });
}

gradsync_status gradsync_backend_nccl(const gradsync_nccl_options* options,
                                      gradsync_backend** backend) {
  return create(backend, "backend", [&] {
    const gradsync_nccl_options given = read_struct(options);
    if ((given.host ? 1 : 0) + (given.communicator ? 1 : 0) + (given.id_file ? 1 : 0) != 1) {
      throw UsageError("NCCL needs exactly one of host, communicator and id_file.");
    }
    if (given.host != nullptr) required(given.host, "host");
    return std::make_unique<gradsync_backend>(nccl_maker(given));
  });
}

}  // extern "C"
}  // namespace gradsync::detail::c
