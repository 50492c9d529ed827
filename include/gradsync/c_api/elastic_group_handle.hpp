#pragma once

#include <cstdint>
#include <utility>

#include "gradsync/c_api.h"
#include "gradsync/c_api/handle_tag.hpp"
#include "gradsync/core/errors.hpp"
#include "gradsync/core/parameter.hpp"
#include "gradsync/elastic/group.hpp"

/// A group without its rank, which each `gradsync_elastic` sets in a copy.
struct gradsync_elastic_group {
  explicit gradsync_elastic_group(gradsync::ElasticGroup made) : group(std::move(made)) {
    using namespace gradsync;
    if (group.size < 1 || group.size > limits::ranks) {
      throw UsageError(
          detail::cat("a group needs 1 to ", limits::ranks, " ranks, not ", group.size, "."));
    }
  }

  std::uint64_t tag = gradsync::detail::c::kind_of(this).tag;
  gradsync::ElasticGroup group;
};
