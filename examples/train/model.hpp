#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace train {

/// A byte, and the bytes before it.
struct Example {
  static constexpr std::size_t context = 6;
  std::array<std::uint8_t, context> before{};
  std::uint8_t next = 0;
};

/// The example at `position`. The text is taken as a ring, so that any length will do.
Example example_at(std::string_view text, std::size_t position);

struct Matrix {
  std::string name;
  std::size_t rows = 0;
  std::size_t columns = 0;
  std::vector<float> values;
};

/// A byte-level language model that knows nothing of gradsync:
///
///     mixed  = projection * tanh(hidden * [the embeddings of the context])
///     logits = embedding * (mixed + tanh(expert[last byte % 32] * mixed)) + bias
///
/// It has three things that a data-parallel reducer finds hard. The embedding is used twice, a
/// batch reaches only some of the experts, and nothing uses `spare_head`.
class Model {
 public:
  using HandOver = std::function<void(std::size_t id, std::span<const float> gradient)>;

  static constexpr std::size_t vocabulary = 256;
  static constexpr std::size_t experts = 32;

  /// Positions in `parameters()`.
  enum Id : std::size_t {
    embedding,
    hidden,
    projection,
    first_expert,
    bias = first_expert + experts,
    spare_head
  };

  /// Every model starts with the same values.
  Model();

  [[nodiscard]] std::span<Matrix> parameters() { return parameters_; }

  /// The mean loss, in nats a byte.
  double forward(std::span<const Example> batch);

  /// Hands over the gradients of the last `forward` as they are computed: one for each use of a
  /// parameter. Each is valid only during its call.
  void backward(const HandOver& hand_over);

  /// Continues `start` by `length` bytes.
  std::string sample(Example start, std::size_t length);

 private:
  static constexpr std::size_t width = 32;
  static constexpr std::size_t hidden_width = 64;

  /// One example's activations, and the gradients of the loss with respect to them.
  struct Row {
    Example example;
    std::size_t expert;
    std::array<float, Example::context * width> input, d_input;
    std::array<float, hidden_width> hidden, d_hidden;
    std::array<float, width> mixed, d_mixed, routed, d_routed, output, d_output;
    std::array<float, vocabulary> chances, d_logits;
  };

  std::vector<Matrix> parameters_;
  std::vector<Row> rows_;
  std::vector<float> gradient_;
};

}  // namespace train
