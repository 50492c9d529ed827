#include "model.hpp"

#include <algorithm>
#include <cmath>
#include <random>
#include <utility>

namespace train {
namespace {

using Input = std::span<const float>;
using Output = std::span<float>;

// From 0 to 1. The standard's distributions differ between libraries, and its engines do not.
float uniform(std::mt19937& random) { return static_cast<float>(random() >> 8U) * 0x1p-24F; }

// Separate partial sums, so that the compiler may use vectors. The length is a multiple of 16.
float dot(const float* a, Input b) {
  std::array<float, 16> sums{};
  for (std::size_t i = 0; i < b.size(); i += sums.size()) {
    for (std::size_t lane = 0; lane < sums.size(); ++lane) sums[lane] += a[i + lane] * b[i + lane];
  }
  for (std::size_t lane = 0; lane < 4; ++lane) {
    sums[lane] += sums[lane + 4] + sums[lane + 8] + sums[lane + 12];
  }
  return sums[0] + sums[1] + sums[2] + sums[3];
}

void add_scaled(float* to, float scale, Input from) {
  for (std::size_t i = 0; i < from.size(); ++i) to[i] += scale * from[i];
}

void multiply(const Matrix& matrix, Input in, Output out) {
  for (std::size_t r = 0; r < out.size(); ++r) out[r] = dot(&matrix.values[r * in.size()], in);
}

// Adds to the gradients of the matrix and of the input.
void multiply_backward(const Matrix& matrix, Input in, Input d_out, Output d_matrix, Output d_in) {
  for (std::size_t r = 0; r < d_out.size(); ++r) {
    add_scaled(&d_matrix[r * in.size()], d_out[r], in);
    add_scaled(d_in.data(), d_out[r], Input(matrix.values).subspan(r * in.size(), in.size()));
  }
}

void squash(Output values) {
  for (float& value : values) value = std::tanh(value);
}

void squash_backward(Input out, Output gradient) {
  for (std::size_t i = 0; i < out.size(); ++i) gradient[i] *= 1 - (out[i] * out[i]);
}

// Turns logits into chances, and returns minus the logarithm of the chance of `target`.
double softmax(Output values, std::size_t target) {
  const float top = *std::max_element(values.begin(), values.end());
  const float margin = top - values[target];
  double total = 0;
  for (float& value : values) {
    value = std::exp(std::max(value - top, -30.0F));  // no subnormals, which are slow
    total += value;
  }
  for (float& value : values) value /= static_cast<float>(total);
  return margin + std::log(total);
}

}  // namespace

Example example_at(std::string_view text, std::size_t position) {
  Example example;
  position %= text.size();
  example.next = static_cast<std::uint8_t>(text[position]);
  for (std::size_t i = Example::context; i-- > 0;) {
    position = (position == 0 ? text.size() : position) - 1;
    example.before[i] = static_cast<std::uint8_t>(text[position]);
  }
  return example;
}

Model::Model() {
  std::mt19937 random(1);
  const auto add = [&](std::string name, std::size_t rows, std::size_t columns, float range) {
    Matrix matrix{std::move(name), rows, columns, std::vector<float>(rows * columns)};
    for (float& value : matrix.values) value = range * ((2 * uniform(random)) - 1);
    parameters_.push_back(std::move(matrix));
  };
  add("embedding", vocabulary, width, 0.3F);
  add("hidden", hidden_width, Example::context * width, 0.15F);
  add("projection", width, hidden_width, 0.15F);
  for (std::size_t e = 0; e < experts; ++e) add("expert." + std::to_string(e), width, width, 0.1F);
  add("bias", 1, vocabulary, 0);
  add("spare_head", hidden_width, width, 0.1F);
}

double Model::forward(std::span<const Example> batch) {
  rows_.assign(batch.size(), Row{});
  double loss = 0;
  for (std::size_t n = 0; n < batch.size(); ++n) {
    Row& row = rows_[n];
    row.example = batch[n];
    row.expert = first_expert + (row.example.before.back() % experts);
    for (std::size_t i = 0; i < Example::context; ++i) {
      std::copy_n(&parameters_[embedding].values[row.example.before[i] * width], width,
                  &row.input[i * width]);
    }
    multiply(parameters_[hidden], row.input, row.hidden);
    squash(row.hidden);
    multiply(parameters_[projection], row.hidden, row.mixed);
    multiply(parameters_[row.expert], row.mixed, row.routed);
    squash(row.routed);
    row.output = row.mixed;
    add_scaled(row.output.data(), 1, row.routed);
    multiply(parameters_[embedding], row.output, row.chances);
    add_scaled(row.chances.data(), 1, parameters_[bias].values);
    loss += softmax(row.chances, row.example.next);
  }
  return loss / static_cast<double>(batch.size());
}

void Model::backward(const HandOver& hand_over) {
  // Sums the gradient of one use of a parameter over the rows that reach it, if there are any.
  const auto layer = [&](std::size_t id, const auto& add_row) {
    gradient_.assign(parameters_[id].values.size(), 0.0F);
    bool used = false;
    for (Row& row : rows_) {
      if (id >= first_expert && id < first_expert + experts && id != row.expert) continue;
      add_row(row, parameters_[id]);
      used = true;
    }
    if (used) hand_over(id, gradient_);
  };

  const float share = 1 / static_cast<float>(rows_.size());
  layer(bias, [&](Row& row, const Matrix& /*matrix*/) {
    add_scaled(row.d_logits.data(), share, row.chances);
    row.d_logits[row.example.next] -= share;
    add_scaled(gradient_.data(), 1, row.d_logits);
  });
  layer(embedding, [&](Row& row, const Matrix& matrix) {
    multiply_backward(matrix, row.output, row.d_logits, gradient_, row.d_output);
  });
  for (std::size_t e = experts; e-- > 0;) {
    layer(first_expert + e, [&](Row& row, const Matrix& matrix) {
      row.d_mixed = row.d_routed = row.d_output;
      squash_backward(row.routed, row.d_routed);
      multiply_backward(matrix, row.mixed, row.d_routed, gradient_, row.d_mixed);
    });
  }
  layer(projection, [&](Row& row, const Matrix& matrix) {
    multiply_backward(matrix, row.hidden, row.d_mixed, gradient_, row.d_hidden);
  });
  layer(hidden, [&](Row& row, const Matrix& matrix) {
    squash_backward(row.hidden, row.d_hidden);
    multiply_backward(matrix, row.input, row.d_hidden, gradient_, row.d_input);
  });
  layer(embedding, [&](Row& row, const Matrix& /*matrix*/) {
    for (std::size_t i = 0; i < Example::context; ++i) {
      add_scaled(&gradient_[row.example.before[i] * width], 1,
                 Input(row.d_input).subspan(i * width, width));
    }
  });
}

std::string Model::sample(Example start, std::size_t length) {
  std::mt19937 random(2);
  std::string text;
  while (text.size() < length) {
    forward({&start, 1});
    // Squaring the chances is a temperature of one half.
    const auto& chances = rows_[0].chances;
    float left = uniform(random) * dot(chances.data(), chances);
    std::size_t byte = 0;
    for (; byte + 1 < vocabulary; ++byte) {
      left -= chances[byte] * chances[byte];
      if (left < 0) break;
    }
    text += static_cast<char>(byte);
    std::shift_left(start.before.begin(), start.before.end(), 1);
    start.before.back() = static_cast<std::uint8_t>(byte);
  }
  return text;
}

}  // namespace train
