// A trainer in the style of llm.c: one flat buffer of weights, one of gradients in the same layout,
// and tensors that hold all their layers. gradsync provides the gradient buffer.

#include <cstddef>
#include <cstdio>
#include <gradsync/gradsync.hpp>
#include <span>
#include <vector>

namespace flat_block {

// Each of `layers` layers is y[i] = scale[i] * x[i] + shift[i].
constexpr std::size_t layers = 3;
constexpr std::size_t width = 1000;
constexpr std::size_t scale_at = 0;
constexpr std::size_t shift_at = 3072;  // after the scales, and some padding
constexpr std::size_t total = 6144;
constexpr std::size_t loss_metric = 0;

void train(gradsync::backend::Threads ranks) {
  std::vector<float> weights(total);
  for (std::size_t i = 0; i < layers * width; ++i) weights[scale_at + i] = 1;

  const gradsync::Parameter scale{
      .name = "scale", .shape = {layers, width}, .block_offset = scale_at};
  const gradsync::Parameter shift{
      .name = "shift", .shape = {layers, width}, .block_offset = shift_at};
  std::vector<gradsync::Parameter> model;
  for (std::size_t layer = 0; layer < layers; ++layer) {
    model.push_back(gradsync::layer_of(scale, layer));  // id 2 * layer
    model.push_back(gradsync::layer_of(shift, layer));  // id 2 * layer + 1
  }
  gradsync::Reducer reducer(
      model, std::move(ranks),
      {.block_elements = total, .metrics = {{"loss", gradsync::Combine::mean}}},
      gradsync::bucketing::BySize{.cap_bytes = 2 * width * sizeof(float)});
  const std::span<float> gradients = reducer.block().as<float>();

  // One input for each rank, so neither could tell a scale from a shift alone.
  const float input = reducer.rank() == 0 ? -1 : 1;
  const float target = (2 * input) + 1;
  std::vector<float> x((layers + 1) * width, input);
  std::vector<float> error(width);
  const auto forward = [&] {
    for (std::size_t i = 0; i < layers * width; ++i) {
      x[i + width] = (weights[scale_at + i] * x[i]) + weights[shift_at + i];
    }
    double loss = 0;
    for (std::size_t i = 0; i < width; ++i) {
      error[i] = x[(layers * width) + i] - target;
      loss += error[i] * error[i] / width;
    }
    return loss;
  };
  const auto backward = [&](std::size_t layer) {
    for (std::size_t i = 0, at = layer * width; i < width; ++i, ++at) {
      gradients[scale_at + at] += error[i] * x[at];
      gradients[shift_at + at] += error[i];
      error[i] *= weights[scale_at + at];
    }
  };

  for (int step = 0; step < 60; ++step) {
    reducer.set_metric(loss_metric, forward());
    for (std::size_t layer = layers; layer-- > 0;) {
      backward(layer);
      reducer.declare_final(2 * layer);  // the layer travels while the next one is computed
      reducer.declare_final((2 * layer) + 1);
    }
    const gradsync::StepReport& report = reducer.finish();
    if (reducer.rank() == 0 && step == 0) std::printf("loss %g", *report.metrics[loss_metric]);

    for (std::size_t i = 0; i < total; ++i) weights[i] -= 0.1F * gradients[i];
    reducer.clear();
  }

  gradsync::Collectives collectives(reducer);
  const double worst = collectives.max(forward());
  if (reducer.rank() == 0) std::printf(" at first, and at most %.6f at the end\n", worst);
}

}  // namespace flat_block

int main() { gradsync::run_threads(2, flat_block::train); }
