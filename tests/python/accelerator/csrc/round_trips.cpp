// The extension's GPU backend, over a host channel that counts its exchanges.

#include <atomic>
#include <utility>

#include "examples/python/csrc/nccl.hpp"

namespace {

std::atomic<int> round_trips = 0;

/// The NCCL backend uses no other collective of the host's.
struct CountingHost : gradsync::backend::Any {
  explicit CountingHost(Any host) : Any(std::move(host)) {}

  void combine_bits(std::span<std::uint64_t> words, gradsync::Watch& watch) {
    ++round_trips;
    Any::combine_bits(words, watch);
  }
};

}  // namespace

extern "C" [[gnu::visibility("default")]] int sim_round_trips() { return round_trips; }

extern "C" [[gnu::visibility("default")]] void sim_counting_backend(
    gradsync::backend::Any& backend, const gradsync::python::GpuSettings& settings) {
  // A plain assignment would take only the base.
  backend = gradsync::backend::Any(CountingHost(std::move(backend)));
  gradsync::python::gradsync_nccl_backend(backend, settings);
}
