#include "../../examples/policies/power_sgd.hpp"

#include <filesystem>
#include <fstream>

#include "../../examples/policies/top_k.hpp"
#include "support/small_model.hpp"

namespace power_sgd {
namespace {

using namespace support;
using Floats = std::vector<float>;

// tests/python/test_power_sgd_reference.py trains the same network on the same numbers.
constexpr std::int64_t inputs = 24;
constexpr std::int64_t hidden = 32;
constexpr std::int64_t outputs = 16;
constexpr std::size_t batch = 8;
constexpr std::size_t steps = 200;
constexpr std::size_t window = 25;

Floats uniform(std::size_t count, std::uint32_t seed, float size) {
  std::uint32_t random = seed * 2654435761U;
  Floats values(count);
  for (float& value : values) {
    random = (random * 1664525U) + 1013904223U;
    value = size * ((static_cast<float>(random >> 8U) / (1U << 23U)) - 1);
  }
  return values;
}

/// y = W2 tanh(W1 x + b)
struct Network {
  std::array<Floats, 3> tensors;

  Network(std::uint32_t seed, float size)
      : tensors{uniform(hidden * inputs, seed, size), uniform(hidden, seed + 1, size),
                uniform(outputs * hidden, seed + 2, size)} {}

  Floats forward(const float* x, Floats& h) const {
    h = tensors[1];
    for (std::size_t i = 0; i < hidden * inputs; ++i)
      h[i / inputs] += tensors[0][i] * x[i % inputs];
    for (float& value : h) value = std::tanh(value);
    Floats y(outputs);
    for (std::size_t i = 0; i < outputs * hidden; ++i)
      y[i / hidden] += tensors[2][i] * h[i % hidden];
    return y;
  }
};

struct Run {
  std::vector<double> losses = std::vector<double>(steps / window);  ///< Rank 0's, by window.
  std::size_t bytes = 0;
};

/// A student learns a teacher's outputs by SGD. The loss is half the squared error of a sample.
Run train(const std::function<wire::Any()>& make) {
  Run run;
  run_threads(2, [&](Threads end) {
    Reducer reducer({{"w1", {hidden, inputs}}, {"b", {hidden}}, {"w2", {outputs, hidden}}},
                    std::move(end), {}, bucketing::BySize{},
                    precision::Any(precision::Native{make()}));
    const Network teacher(1, 0.3F);
    Network student(4, 0.2F);
    for (std::size_t step = 0; step < steps; ++step) {
      const Floats xs = uniform(batch * inputs, 10 + (2 * step) + reducer.rank(), 1);
      Network gradient(0, 0);
      auto& [w1, b, w2] = gradient.tensors;
      for (std::size_t sample = 0; sample < batch; ++sample) {
        const float* x = &xs[sample * inputs];
        Floats h;
        const Floats target = teacher.forward(x, h);
        const Floats y = student.forward(x, h);
        Floats back(hidden);
        for (std::size_t o = 0; o < outputs; ++o) {
          const float off = (y[o] - target[o]) / batch;
          if (reducer.rank() == 0) run.losses[step / window] += off * off * batch / 2 / window;
          for (std::size_t j = 0; j < hidden; ++j) {
            w2[(o * hidden) + j] += off * h[j];
            back[j] += off * student.tensors[2][(o * hidden) + j] * (1 - (h[j] * h[j]));
          }
        }
        for (std::size_t j = 0; j < hidden; ++j) b[j] += back[j];
        for (std::size_t i = 0; i < w1.size(); ++i) w1[i] += back[i / inputs] * x[i % inputs];
      }
      for (ParamId id = 3; id-- > 0;) reducer.add(id, gradient.tensors[id]);
      reducer.finish();
      for (ParamId id = 0; id < 3; ++id) {
        host_device().transfer({student.tensors[id], reducer.gradient(id), -0.1, true}, {});
      }
      reducer.clear();
    }
    if (reducer.rank() == 0) run.bytes = reducer.report().bytes_sent;
  });
  return run;
}

TEST_CASE("the PowerSGD example converges as PyTorch's hook does") {
  const Run plain = train([] { return wire::Plain{}; });
  const Run compressed = train([] { return PowerSgd(2, 2); });
  std::ifstream reference(std::filesystem::path(__FILE__).replace_filename("power_sgd_losses.txt"));
  std::string heading;
  REQUIRE(std::getline(reference, heading).good());
  double worst = 0;
  for (std::size_t i = 0; i < steps / window; ++i) {
    double with_ddp = 0;
    double with_hook = 0;
    REQUIRE((reference >> with_ddp >> with_hook).good());
    CHECK(plain.losses[i] == doctest::Approx(with_ddp).epsilon(1e-4).scale(0));
    // Power iteration magnifies rounding, so the two runs part slowly.
    const double tolerance = i < 2 ? 1e-4 : 0.03;
    CHECK(compressed.losses[i] == doctest::Approx(with_hook).epsilon(tolerance).scale(0));
    worst = std::max(worst, std::abs((compressed.losses[i] / with_hook) - 1));
  }
  MESSAGE("PowerSGD: the loss falls from ", compressed.losses.front(), " to ",
          compressed.losses.back(), " with ", compressed.bytes, " bytes a step, against ",
          plain.losses.front(), " to ", plain.losses.back(), " with ", plain.bytes,
          ". It differs from the hook's by at most ", worst);
  CHECK(compressed.bytes == sizeof(float) * ((2 * (inputs + hidden + hidden + outputs)) + hidden));
}

TEST_CASE("the PowerSGD example sends a matrix of low rank exactly, also after a step of zeros") {
  Reducer reducer({{"w", {20, 30}}}, Threads(), {}, bucketing::BySize{256, 256},
                  precision::Native{PowerSgd(3)});
  give(reducer, 0, 0);
  reducer.finish();
  reducer.clear();
  const Floats left = uniform(20, 1, 1e-12F);
  const Floats right = uniform(30, 2, 1);
  Floats matrix(600);
  for (std::size_t i = 0; i < 600; ++i) matrix[i] = left[i / 30] * right[i % 30];
  reducer.add(0, matrix);
  reducer.finish();
  host_device().transfer({matrix, reducer.gradient(0), -1, true}, {});
  CHECK(std::ranges::all_of(matrix, [](float off) { return std::abs(off) < 1e-18F; }));
}

TEST_CASE("ranks that chose TopK(4) and TopK(8) get a MismatchError") {
  run_threads(2, [](Threads end) {
    const TopK wire(end.rank() == 0 ? 4 : 8);
    expect_error<MismatchError>(
        [&] { Reducer(letters(1), std::move(end), {}, one_each, precision::Native{wire}); },
        {"'top-k'", "one in 4", "one in 8"});
  });
}

}  // namespace
}  // namespace power_sgd
