// A tensor type that gradsync does not ship: Eigen's matrices. Two ranks fit a linear map.

#include <Eigen/Core>
#include <array>
#include <cstdio>
#include <gradsync/gradsync.hpp>
#include <stdexcept>
#include <string_view>

// Describes a parameter. The reducer reads it once, at construction.
template <class Scalar>
struct EigenParameter {
  std::string_view label;
  Eigen::MatrixX<Scalar>* matrix;

  [[nodiscard]] std::string_view name() const { return label; }
  [[nodiscard]] std::array<Eigen::Index, 2> shape() const {
    return {matrix->rows(), matrix->cols()};
  }
  [[nodiscard]] gradsync::DType dtype() const { return gradsync::dtype_of<Scalar>; }
  [[nodiscard]] void* data() const { return matrix->data(); }
};

static_assert(gradsync::ParameterView<EigenParameter<float>>);

// Lets `add` take a whole matrix. Blocks and transposes, which lie otherwise, do not compile.
template <class Scalar>
struct gradsync::ViewAdapter<Eigen::MatrixX<Scalar>> {
  static ConstView view(const Eigen::MatrixX<Scalar>& matrix) {
    return {matrix.data(), static_cast<std::size_t>(matrix.size())};
  }
};

// A reduced gradient as a matrix, with no copy.
template <class Matrix>
Eigen::Map<Matrix> gradient_like(const Matrix& matrix, gradsync::View view) {
  return {view.as<typename Matrix::Scalar>().data(), matrix.rows(), matrix.cols()};
}

int main() {
  const Eigen::MatrixXf truth{{1, -2, 3, 0}, {4, 5, -6, 7}};
  gradsync::run_threads(2, [&](gradsync::backend::Threads ranks) {
    const Eigen::Index rank = ranks.rank();
    Eigen::MatrixXf weight = Eigen::MatrixXf::Constant(2, 4, static_cast<float>(rank));
    const std::array parameters{EigenParameter<float>{"weight", &weight}};
    gradsync::Reducer reducer(parameters, std::move(ranks), {.broadcast_parameters = true});

    // Each rank sees half of the inputs, so neither could learn the map alone.
    const Eigen::MatrixXf inputs = Eigen::MatrixXf::Identity(4, 4).middleCols(2 * rank, 2);
    for (int step = 0; step < 30; ++step) {
      const Eigen::MatrixXf residual = weight.lazyProduct(inputs) - truth.lazyProduct(inputs);
      const Eigen::MatrixXf gradient = residual.lazyProduct(inputs.transpose());
      reducer.add(0, gradient);
      reducer.finish();
      weight -= gradient_like(weight, reducer.gradient(0));
      reducer.clear();
    }

    reducer.check_replicas();
    if (!weight.isApprox(truth)) throw std::runtime_error("the map was not learnt");
    if (rank == 0) std::printf("weight(1, 2) = %.3f\n", weight(1, 2));
  });
}
