#include "progress.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdio>
#include <random>

#include "text.hpp"

namespace train {
namespace {

std::string json_number(double value) {
  if (!std::isfinite(value)) return "null";
  std::array<char, 32> digits{};
  (void)std::snprintf(digits.data(), digits.size(), "%.9g", value);
  return digits.data();
}

}  // namespace

Progress::Progress(const Settings& settings, std::string_view text, Model& model, int ranks)
    : settings_(settings), model_(model), ranks_(ranks), entropy_(byte_entropy(text)) {
  std::mt19937_64 random(4);
  while (probes_.size() < 2048) probes_.push_back(example_at(text, random() % text.size()));
  first_loss_ = last_loss_ = model_.forward(probes_);

  std::size_t weights = 0;
  for (const Matrix& matrix : model_.parameters()) weights += matrix.values.size();
  std::printf("Training %zu weights on %d rank%s, on %zu byte%s of %s.\n", weights, ranks,
              ranks == 1 ? "" : "s", text.size(), text.size() == 1 ? "" : "s",
              quote(settings.text).c_str());
  std::printf("Byte frequencies alone give a loss of %.3f nats a byte.\n\n", entropy_);
  std::printf("step %5d  loss %.3f\n", 0, first_loss_);
  (void)std::fflush(stdout);
}

void Progress::after_step(const gradsync::StepReport& report) {
  bytes_sent_ += report.bytes_sent;
  late_ += report.late.size();
  unused_ += report.unused.size();
  const int done = static_cast<int>(report.step) + 1;
  if (done % std::clamp(settings_.steps / 10, 1, 1000) != 0 && done != settings_.steps) return;
  last_loss_ = model_.forward(probes_);
  std::printf("step %5d  loss %.3f\n", done, last_loss_);
  (void)std::fflush(stdout);
}

void Progress::conclude(const std::string& last_step, bool replicas_identical) {
  std::printf("\nThe reducer's report on rank 0, for %s\n", last_step.c_str());
  std::printf("A sample:\n%s\n\n", printable(model_.sample(probes_.front(), 300)).c_str());
  std::printf("The loss went from %.3f to %.3f. The replicas %s.\n", first_loss_, last_loss_,
              replicas_identical ? "are identical" : "DIFFER");
  if (settings_.json) {
    std::printf(R"({"first_loss":%s,"last_loss":%s,"replicas_identical":%s,"byte_entropy":%s,)"
                R"("ranks":%d,"steps":%d,"bytes_sent":%zu,"late":%zu,"unused":%zu})"
                "\n",
                json_number(first_loss_).c_str(), json_number(last_loss_).c_str(),
                replicas_identical ? "true" : "false", json_number(entropy_).c_str(), ranks_,
                settings_.steps, bytes_sent_, late_, unused_);
  }
  (void)std::fflush(stdout);
}

}  // namespace train
