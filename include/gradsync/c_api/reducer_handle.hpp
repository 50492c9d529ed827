#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "gradsync/adapter_access.hpp"
#include "gradsync/c_api/open_slots.hpp"
#include "gradsync/c_api/settings.hpp"

/// A reducer, and what the C functions keep beside it.
struct gradsync_reducer {
  using Inner = gradsync::Reducer<gradsync::bucketing::Any, gradsync::precision::Any,
                                  gradsync::unused::Any, gradsync::backend::Any>;

  gradsync_reducer(Inner built, std::shared_ptr<gradsync::Trace> events)
      : owned(std::move(built)), reducer(*owned), trace(std::move(events)) {}
  /// For the reducer of an `Elastic`.
  gradsync_reducer(gradsync::ReducerBase* borrowed, std::shared_ptr<gradsync::Trace> events)
      : reducer(*borrowed), trace(std::move(events)) {}

  /// The reducer, for a call that ends a step.
  gradsync::ReducerBase& for_ending() {
    if (owned) return reducer;
    throw gradsync::UsageError(
        "this is the reducer of a gradsync_elastic. End its steps with gradsync_elastic_finish or "
        "gradsync_elastic_abandon.");
  }

  void wait(gradsync::Stream stream) {
    complete_step([&] { for_ending().wait(stream); });
  }

  /// Calls `complete`, and notes its result, which the next step's communication thread may write.
  template <class Complete>
  void complete_step(Complete complete) {
    try {
      complete();
    } catch (const gradsync::UnusedParameterError&) {
      has_report = true;
      throw;
    } catch (const gradsync::DriftError&) {
      has_report = true;
      throw;
    }
    has_report = true;
    last_rank_with_data = gradsync::AdapterAccess(reducer).last_rank_with_data();
  }

  /// An `Elastic` has put a new reducer at the same address.
  void note_replacement() noexcept {
    collectives = gradsync::Collectives(reducer);
    has_report = false;
  }

  std::uint64_t tag = gradsync::detail::c::kind_of(this).tag;
  std::optional<Inner> owned;
  gradsync::ReducerBase& reducer;
  std::shared_ptr<gradsync::Trace> trace;
  gradsync::Collectives collectives{reducer};
  gradsync::detail::c::OpenSlots slots{reducer};
  int last_rank_with_data = 0;
  bool has_report = false;  ///< A step has ended.
  // The last of each that was given to the caller
  std::string text;
  std::vector<std::byte> saved;
};

namespace gradsync::detail::c {

inline gradsync_view shown_view(ConstView view) noexcept {
  return {0, const_cast<void*>(view.data), view.count, static_cast<int>(view.dtype),
          view.memory == Memory::host ? 0 : 1};
}

/// The body of a function that only calls the reducer.
template <class Handle, class Call>
gradsync_status on_reducer(Handle* handle, Call call) noexcept {
  return status_of([&] { call(required(handle, "reducer").reducer); });
}

/// The same, for a call that ends a step.
template <class Call>
gradsync_status end_step(gradsync_reducer* handle, Call call) noexcept {
  return status_of([&] { call(required(handle, "reducer").for_ending()); });
}

/// The same, for a call that returns a view.
template <class Handle, class Call>
gradsync_status view_from(Handle* handle, gradsync_view* shown, Call call) noexcept {
  return on_reducer(handle, [&](auto& reducer) {
    fill_struct(shown, [&] { return shown_view(call(reducer)); });
  });
}

}  // namespace gradsync::detail::c
