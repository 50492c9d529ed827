#pragma once

#include <chrono>
#include <concepts>
#include <utility>

#include "gradsync/backend/detail/c10d/library.hpp"
#include "gradsync/backend/detail/gloo/collectives.hpp"

namespace gradsync::backend {

/// Host memory, over private Gloo groups with the ranks of a PyTorch process group.
///
/// Slices are summed in rank order, so the bits equal those of the other host backends. Gloo only
/// touches this backend's own staging memory, because work that has failed cannot be cancelled.
/// The backends of one store must be opened in the same order on every rank. No constructor is
/// collective. If SIGPIPE would end the process, `open` gives it a handler that does nothing.
class C10d : public detail::GlooCollectives {
 public:
  using Store = c10::intrusive_ptr<c10d::Store>;
  /// Makes a Gloo group: `connect(store, rank, size, timeout)`. It runs on a thread of the
  /// backend's.
  using Connect = detail::C10dConnect;

  /// With the ranks and options of a `c10d::ProcessGroupGloo`, whose own connections it leaves
  /// alone. `store` is one that just these ranks use, such as the group's.
  template <std::derived_from<c10d::Backend> Gloo>
  C10d(const c10::intrusive_ptr<Gloo>& group, Store store)
      : C10d(std::move(store), group->getRank(), group->getSize(),
             [like = group->getOptions()](const Store& keys, int rank, int size,
                                          std::chrono::milliseconds timeout) {
               auto options = Gloo::Options::create(timeout);
               options->devices = like->devices;
               options->threads = 1;
               return c10::make_intrusive<Gloo>(keys, rank, size, std::move(options));
             }) {}

  /// For a caller that makes Gloo groups in its own way, such as one whose group is NCCL's.
  C10d(Store store, int rank, int size, Connect connect)
      : C10d(detail::c10d_library(std::move(store), std::move(connect)), rank, size) {}

  /// A backend with the same ranks, for another reducer.
  [[nodiscard]] C10d duplicate() const { return {library(), rank(), size()}; }

 private:
  C10d(detail::GlooLibrary library, int rank, int size)
      : GlooCollectives(std::move(library), rank, size) {}
};

static_assert(SlicingBackend<C10d> && SubgroupBackend<C10d>);

}  // namespace gradsync::backend
