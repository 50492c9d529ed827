#pragma once

#include <memory>
#include <string_view>

#include "gradsync/backend/any.hpp"
#include "gradsync/core/trace.hpp"
#include "settings.hpp"

namespace train {

/// Trains one rank's replica. Rank 0 prints the progress and the results. `trace` may be null.
/// Throws `gradsync::DriftError`, after printing, if the replicas end up different.
void train_rank(const Settings& settings, std::string_view text, gradsync::backend::Any backend,
                const std::shared_ptr<gradsync::Trace>& trace);

}  // namespace train
