#pragma once

#include <array>
#include <cstddef>
#include <gradsync/core/parameter.hpp>
#include <string>
#include <vector>

/// A framework's tensor, which knows nothing of gradsync.
struct Matrix {
  std::string label;
  std::size_t rows;
  std::size_t columns;
  std::vector<float> values = std::vector<float>(rows * columns);
};

/// Parameter view: how gradsync sees a `Matrix`.
struct MatrixView {
  Matrix* matrix;

  [[nodiscard]] const std::string& name() const { return matrix->label; }
  [[nodiscard]] auto shape() const { return std::array{matrix->rows, matrix->columns}; }
  [[nodiscard]] static gradsync::DType dtype() { return gradsync::DType::f32; }
  [[nodiscard]] void* data() const { return matrix->values.data(); }
};

static_assert(gradsync::ParameterView<MatrixView>);
