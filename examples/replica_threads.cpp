// Replicas as threads of one process, as PyTorch's DataParallel has them, with a buffer that
// forward redraws. Each replica draws other numbers, and `BufferSync` makes them equal again.

#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <gradsync/buffers.hpp>
#include <gradsync/gradsync.hpp>
#include <random>
#include <utility>

namespace {

constexpr std::size_t features = 64;
constexpr int batch = 16;

/// Fits sin(2x) with random features: y = sum of weight[i] * sin(frequency[i] * x).
struct Replica {
  std::array<float, features> weight{};
  std::array<float, features> frequency{};
  std::array<std::int64_t, 1> examples_seen{};

  /// Returns the mean squared error. Every tenth step first redraws one frequency.
  float forward_backward(int step, std::mt19937& random, std::array<float, features>& gradient) {
    std::normal_distribution<float> normal;
    if (step % 10 == 0) frequency[random() % features] = 2 * normal(random);
    examples_seen[0] += batch;

    gradient = {};
    float loss = 0;
    for (int n = 0; n < batch; ++n) {
      const float x = normal(random);
      std::array<float, features> feature{};
      float error = -std::sin(2 * x);
      for (std::size_t i = 0; i < features; ++i) {
        feature[i] = std::sin(frequency[i] * x);
        error += weight[i] * feature[i];
      }
      for (std::size_t i = 0; i < features; ++i) gradient[i] += error * feature[i] / batch;
      loss += error * error / batch;
    }
    return loss;
  }

  friend bool operator==(const Replica&, const Replica&) = default;
};

float train(Replica& replica, gradsync::backend::Threads ranks) {
  std::mt19937 random(static_cast<unsigned>(ranks.rank()));
  for (float& frequency : replica.frequency)
    frequency = std::normal_distribution(0.0F, 2.0F)(random);

  gradsync::BufferSync buffers(
      {{"frequency", replica.frequency, gradsync::BufferRule::broadcast},
       {"examples_seen", replica.examples_seen, gradsync::BufferRule::sum_of_changes}},
      ranks.duplicate());
  buffers.broadcast();
  gradsync::Reducer reducer({gradsync::parameter("weight", replica.weight)}, std::move(ranks));

  std::array<float, features> gradient{};
  float loss = 0;
  for (int step = 1; step <= 105; ++step) {
    loss = replica.forward_backward(step, random, gradient);
    reducer.add(0, gradient);
    reducer.finish();
    buffers.apply();  // only now, since backward needs what forward saw

    const auto mean = reducer.gradient(0).as<float>();
    for (std::size_t i = 0; i < features; ++i) replica.weight[i] -= 0.1F * mean[i];
    reducer.clear();
  }
  return loss;
}

}  // namespace

int main() {
  std::array<Replica, 4> replicas{};
  std::array<float, 4> losses{};
  gradsync::run_threads(replicas.size(), [&](gradsync::backend::Threads ranks) {
    const auto rank = static_cast<std::size_t>(ranks.rank());
    losses[rank] = train(replicas[rank], std::move(ranks));
  });

  bool equal = true;
  for (const Replica& replica : replicas) equal = equal && replica == replicas[0];
  std::printf("the replicas %s after %lld examples, with a loss of %.3f\n",
              equal ? "are equal" : "DIFFER", static_cast<long long>(replicas[0].examples_seen[0]),
              losses[0]);
  return equal ? 0 : 1;
}
