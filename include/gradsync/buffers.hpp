#pragma once

#include <cstddef>
#include <memory>
#include <utility>
#include <vector>

#include "gradsync/backend/any.hpp"
#include "gradsync/core/module_buffer.hpp"
#include "gradsync/core/report.hpp"

namespace gradsync {
namespace detail {
class BufferSet;
}  // namespace detail

/// Keeps the ranks' module buffers equal, bit for bit, by a rule for each.
///
/// Calls come from one thread at a time, and errors leave what a reducer's leave. On a GPU the work
/// is queued between what is on `stream` and what will be. The host waits for it only if an integer
/// buffer has the rule `mean` or `sum_of_changes`, or if the control channel is NCCL itself.
class BufferSync {
 public:
  /// Collective, on a backend of its own. It changes no buffer, and changes count from the values
  /// that it finds. If the ranks' names, sizes or rules differ, every rank throws the same error.
  BufferSync(std::vector<ModuleBuffer> buffers, backend::Any backend, WaitOptions wait = {},
             Stream stream = {});

  BufferSync(BufferSync&& other) noexcept;
  BufferSync& operator=(BufferSync&& other) noexcept;
  ~BufferSync();

  /// Says that the buffer at position `id` now lives in `values`, of the same size and dtype.
  void rebind(std::size_t id, View values);

  /// Collective: applies each buffer's rule. Call it when a step has ended, since backward may
  /// still need what forward saw. `root` is the same on every rank.
  void apply(int root = 0, Stream stream = {});

  /// The same after a reducer's `step`, from the lowest rank that had data in it. All ranks know
  /// that one already, so on a GPU the hosts exchange nothing.
  void apply(const StepReport& step, Stream stream = {});

  /// Collective: copies every buffer that is not local from `root`, and counts changes from there.
  /// Call it after loading a checkpoint, which a sum of changes would count once for each rank.
  void broadcast(int root = 0, Stream stream = {});

  /// What this rank sent in the last of those calls, as the backend counts it.
  [[nodiscard]] std::size_t bytes_sent() const noexcept;

  [[nodiscard]] int rank() const noexcept;
  [[nodiscard]] int size() const noexcept;

 private:
  std::unique_ptr<detail::BufferSet> set_;
};

}  // namespace gradsync

#ifndef GRADSYNC_COMPILED
#include "gradsync/buffers-inl.hpp"
#endif
