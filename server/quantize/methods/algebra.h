// Dense matrices on the host. No result depends on the number of threads.
#pragma once

#include <Eigen/Core>
#include <vector>

#include "absl/status/statusor.h"
#include "base/thread_pool.h"
#include "kernels/quant/quant_matrix.h"

namespace bitsift::quantizer {

using Matrix = Eigen::Matrix<float, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;
using Row = Eigen::RowVectorXf;
using Indexes = std::vector<int64_t>;

// 0, 1, ..., count - 1.
Indexes Ascending(int64_t count);

// At most `most` of them, evenly spaced.
Indexes Spread(int64_t count, int64_t most);

inline Eigen::Map<Row> AsRow(std::vector<float>& values) {
  return {values.data(), std::ssize(values)};
}
inline Eigen::Map<const Row> AsRow(const std::vector<float>& values) {
  return {values.data(), std::ssize(values)};
}

Matrix Decode(const QuantMatrix& matrix);
Matrix Decode(const QuantMatrix& matrix, const Indexes& rows);
QuantMatrix ViewOf(const Matrix& matrix);
QuantMatrix CopyOf(const Matrix& matrix);

Matrix RowsOf(const Matrix& matrix, const Indexes& rows);
Matrix ColumnsOf(const Matrix& matrix, const Indexes& columns);
Matrix ScaleColumns(Matrix matrix, const Row& factors);
// An RMSNorm of each row, with no weights.
Matrix DivideByRms(Matrix matrix, float epsilon);

// Calls use(first, count) for each run of `size` items, on several threads.
void ForEachRun(int64_t items, int64_t size, ThreadPool& pool,
                absl::FunctionRef<void(int64_t first, int64_t count)> use);

Matrix MatMul(const Matrix& left, const Matrix& right, ThreadPool& pool);

// The lower triangular L for which L * L^T is a symmetric matrix.
class Cholesky {
 public:
  // Fails unless the matrix is positive definite.
  static absl::StatusOr<Cholesky> Of(const Matrix& symmetric);

  double operator()(int64_t row, int64_t column) const { return lower_(row, column); }

  // `rows` times the matrix's inverse.
  Matrix Solve(const Matrix& rows, ThreadPool& pool) const;

 private:
  Eigen::MatrixXd lower_;
};

}  // namespace bitsift::quantizer
