#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "gradsync/core/report.hpp"
#include "model.hpp"
#include "settings.hpp"

namespace train {

/// What rank 0 prints. Losses are taken at fixed positions of the text, so that runs compare.
class Progress {
 public:
  /// Measures the first loss. The arguments must outlive this object.
  Progress(const Settings& settings, std::string_view text, Model& model, int ranks);

  void after_step(const gradsync::StepReport& report);

  void conclude(const std::string& last_step, bool replicas_identical);

 private:
  const Settings& settings_;
  Model& model_;
  int ranks_;
  double entropy_;
  std::vector<Example> probes_;
  double first_loss_ = 0;
  double last_loss_ = 0;
  std::size_t bytes_sent_ = 0;
  std::size_t late_ = 0;
  std::size_t unused_ = 0;
};

}  // namespace train
