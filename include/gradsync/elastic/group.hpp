#pragma once

#include <functional>
#include <memory>
#include <string>
#include <utility>

#include "gradsync/backend/any.hpp"
#include "gradsync/backend/detail/key_store.hpp"

namespace gradsync {
namespace detail {

/// What a job that may lose ranks needs of a transport.
struct ElasticTransport {
  std::shared_ptr<KeyStore> store;
  /// One rank's end of a new host backend. The ends with the same `name` belong together.
  std::function<backend::Any(const std::string& name, int rank, int size)> connect;
  /// This host's address in digits, where the peers probe it. Empty if all are in one process.
  std::string address;
  /// What the backends run over, in words. Ranks that differ in it could not connect.
  std::string kind;
};

/// The `kind` of a transport over Gloo.
inline const char* gloo_transport_kind(bool shared_memory) noexcept {
  return shared_memory ? "shared memory" : "Gloo alone";
}

}  // namespace detail

/// One rank's way into a job that may lose ranks: the store in which the members agree, and the
/// backend that they connect. elastic/threads.hpp, gloo.hpp and c10d.hpp make them.
struct ElasticGroup {
  detail::ElasticTransport transport;
  /// The name that this rank keeps. One that joins a running job may be `size` or above.
  int rank = 0;
  /// The job starts when ranks 0 to `size - 1` have come.
  int size = 1;
  /// This process replaces one that has ended. If the job has finished meanwhile, it gets a
  /// `JoinError` within 10 s, and does not wait the deadline for a new job to start.
  bool restarted = false;
};

}  // namespace gradsync
