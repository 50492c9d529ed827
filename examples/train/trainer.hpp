#pragma once

#include <functional>
#include <memory>
#include <string_view>

#include "gradsync/adamw.hpp"
#include "gradsync/backend/any.hpp"
#include "gradsync/core/trace.hpp"
#include "settings.hpp"

namespace train {

/// `gradsync::adamw`, or for GPUs `gradsync::cuda_adamw`, which only nvcc can compile.
using MakeAdamW = std::function<gradsync::UpdateRule(
    gradsync::ReducerBase&, const gradsync::AdamWOptions&, const gradsync::AdjustAdamW&)>;

/// Trains one rank's replica. Rank 0 prints the progress and the results. `trace` may be null.
/// Throws `gradsync::DriftError`, after printing, if the replicas end up different.
void train_rank(const Settings& settings, std::string_view text, gradsync::backend::Any backend,
                const std::shared_ptr<gradsync::Trace>& trace, const MakeAdamW& adamw);

}  // namespace train
