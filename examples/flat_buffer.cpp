// The style of hand-written CUDA trainers: one flat buffer of weights, one of gradients, kernels
// that only add, and an optimizer that indexes both. gradsync reduces the buffer where it is.

#include <cmath>
#include <cstddef>
#include <cstdio>
#include <gradsync/gradsync.hpp>
#include <stdexcept>
#include <vector>

namespace {

// The model is y[i] = scale[i] * x + shift[i], for `width` outputs.
constexpr std::size_t width = 1024;
constexpr std::size_t scale_at = 0;
constexpr std::size_t shift_at = width;
enum : gradsync::ParamId { scale, shift };

void add_kernel(float* gradient, const std::vector<float>& error, float factor) {
  for (std::size_t i = 0; i < width; ++i) gradient[i] += factor * error[i];
}

void train(gradsync::backend::Threads ranks) {
  std::vector<float> weights(2 * width);
  std::vector<float> gradients(2 * width);  // zeroed, as a stable place must be
  gradsync::Reducer reducer({{.name = "scale", .shape = {width}, .gradient = &gradients[scale_at]},
                             {.name = "shift", .shape = {width}, .gradient = &gradients[shift_at]}},
                            std::move(ranks), {},
                            gradsync::bucketing::BySize{.cap_bytes = width * sizeof(float)});

  // One input for each rank, so neither could tell the scale from the shift alone.
  const float x = reducer.rank() == 0 ? -1 : 1;
  std::vector<float> error(width);
  bool overlapped = false;
  for (int step = 0; step < 30; ++step) {
    for (std::size_t i = 0; i < width; ++i) {
      error[i] = (weights[scale_at + i] * x) + weights[shift_at + i] - ((3 * x) + 2);
    }

    add_kernel(&gradients[shift_at], error, 1);
    reducer.declare_final(shift);  // it may leave while the next kernel runs
    add_kernel(&gradients[scale_at], error, x);
    reducer.declare_final(scale);
    overlapped = reducer.finish().buckets[0].overlapped;

    for (std::size_t i = 0; i < weights.size(); ++i) weights[i] -= 0.5F * gradients[i];
    reducer.clear();  // zeroes `gradients`
  }

  for (std::size_t i = 0; i < width; ++i) {
    if (!(std::hypot(weights[scale_at + i] - 3, weights[shift_at + i] - 2) < 1e-4F)) {
      throw std::runtime_error("the line was not learnt");
    }
  }
  if (reducer.rank() == 0) {
    std::printf("y = %.3f x + %.3f, %s\n", weights[scale_at], weights[shift_at],
                overlapped ? "with overlap" : "without overlap");
  }
}

}  // namespace

int main() { gradsync::run_threads(2, train); }
