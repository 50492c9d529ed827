#pragma once

// The one C++ translation unit of gradsync::c includes this. It defines GRADSYNC_C_MPI,
// GRADSYNC_C_GLOO and GRADSYNC_C_NCCL as 0 or 1.

#include "gradsync/c_api/backends-inl.hpp"
#include "gradsync/c_api/elastic-inl.hpp"
#include "gradsync/c_api/optimizer-inl.hpp"
#include "gradsync/c_api/optional_backends-inl.hpp"
#include "gradsync/c_api/report-inl.hpp"
#include "gradsync/c_api/results-inl.hpp"
#include "gradsync/c_api/setup-inl.hpp"
#include "gradsync/c_api/step-inl.hpp"
#include "gradsync/version.hpp"

extern "C" {

int gradsync_version(void) { return GRADSYNC_VERSION; }

size_t gradsync_dtype_size(int dtype) {
  if (dtype < GRADSYNC_F32 || dtype > GRADSYNC_I64) return 0;
  return gradsync::size_of(static_cast<gradsync::DType>(dtype));
}

const gradsync_error* gradsync_last_error(void) {
  return &gradsync::detail::c::LastError::of_this_thread().shown();
}

}  // extern "C"
