#pragma once

#include <cstdint>

#include "gradsync/core/parameter.hpp"

namespace gradsync::detail {

/// The right to write one contribution, which `add` and a `Slot` hold while they write.
struct Lease {
  ParamId id = 0;
  View view;
  Stream stream;
  bool overwrite = false;  ///< The view holds nothing yet.
  bool late = false;       ///< The bucket has left, so the view is the side buffer.
  std::uint64_t step = 0;
  Owner memory{};
};

}  // namespace gradsync::detail
