#pragma once

// Exceptions become statuses here.

#include <cstdint>
#include <exception>
#include <new>
#include <string>
#include <vector>

#include "gradsync/c_api.h"
#include "gradsync/core/errors.hpp"

namespace gradsync::detail::c {

/// One thread's last failure. It keeps the exception, into which the C struct points.
class LastError {
 public:
  static LastError& of_this_thread() noexcept {
    thread_local LastError last;
    return last;
  }

  [[nodiscard]] const gradsync_error& shown() const noexcept { return shown_; }
  [[nodiscard]] const std::exception_ptr& exception() const noexcept { return exception_; }
  void clear() noexcept { shown_ = none; }

  /// Takes the exception that is being handled.
  gradsync_status take() noexcept {
    exception_ = std::current_exception();
    shown_ = none;
    shown_.status = GRADSYNC_ERROR_OTHER;
    try {
      std::rethrow_exception(exception_);
    } catch (const Error& error) {
      show(error);
    } catch (const std::bad_alloc&) {
      shown_.status = GRADSYNC_ERROR_RESOURCE;
      shown_.message = "the host is out of memory.";
    } catch (const std::exception& error) {
      shown_.message = error.what();
    } catch (...) {
      shown_.message = "an exception was thrown that is no std::exception.";
    }
    return shown_.status;
  }

 private:
  static constexpr gradsync_error none{
      sizeof(gradsync_error), GRADSYNC_OK, "", -1, nullptr, 0, nullptr, 0};

  template <class Type>
  void classify(const Error& error, gradsync_status status) noexcept {
    if (dynamic_cast<const Type*>(&error) != nullptr) shown_.status = status;
  }

  void show(const Error& error) noexcept {
    classify<UsageError>(error, GRADSYNC_ERROR_USAGE);
    classify<PlanError>(error, GRADSYNC_ERROR_PLAN);
    classify<MismatchError>(error, GRADSYNC_ERROR_MISMATCH);
    classify<UnusedParameterError>(error, GRADSYNC_ERROR_UNUSED_PARAMETER);
    classify<DriftError>(error, GRADSYNC_ERROR_DRIFT);
    classify<ResourceError>(error, GRADSYNC_ERROR_RESOURCE);
    classify<TimeoutError>(error, GRADSYNC_ERROR_TIMEOUT);
    classify<PeerError>(error, GRADSYNC_ERROR_PEER);
    classify<BackendError>(error, GRADSYNC_ERROR_BACKEND);
    classify<AbortedError>(error, GRADSYNC_ERROR_ABORTED);
    classify<MembershipError>(error, GRADSYNC_ERROR_MEMBERSHIP);
    classify<JoinError>(error, GRADSYNC_ERROR_JOIN);
    shown_.message = error.what();
    if (const auto step = error.step()) shown_.step = static_cast<std::int64_t>(*step);
    shown_.ranks = error.ranks().data();
    shown_.rank_count = error.ranks().size();
    names_.clear();
    try {
      for (const std::string& name : error.parameters()) names_.push_back(name.c_str());
    } catch (const std::bad_alloc&) {  // the message has the names too
    }
    shown_.parameters = names_.data();
    shown_.parameter_count = names_.size();
  }

  gradsync_error shown_ = none;
  std::exception_ptr exception_;
  std::vector<const char*> names_;
};

/// Runs the body of a C function.
template <class Body>
gradsync_status status_of(Body body) noexcept {
  try {
    body();
    return GRADSYNC_OK;
  } catch (...) {
    return LastError::of_this_thread().take();
  }
}

}  // namespace gradsync::detail::c
