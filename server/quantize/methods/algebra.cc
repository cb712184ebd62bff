#include "server/quantize/methods/algebra.h"

#include <Eigen/Cholesky>
#include <cmath>
#include <numeric>

namespace bitsift::quantizer {
namespace {

// Enough for a GEMM to reach its full speed.
constexpr int64_t kRowsInARun = 96;

}  // namespace

Indexes Ascending(int64_t count) { return Spread(count, count); }

Indexes Spread(int64_t count, int64_t most) {
  Indexes indexes(std::min(count, most));
  for (int64_t i = 0; i < std::ssize(indexes); ++i) indexes[i] = i * count / std::ssize(indexes);
  return indexes;
}

Matrix Decode(const QuantMatrix& matrix) { return Decode(matrix, Ascending(matrix.rows())); }

Matrix Decode(const QuantMatrix& matrix, const Indexes& rows) {
  Matrix values(rows.size(), matrix.columns());
  for (int64_t i = 0; i < values.rows(); ++i)
    matrix.DecodeRow(rows[i], std::span(&values(i, 0), values.cols()));
  return values;
}

QuantMatrix ViewOf(const Matrix& matrix) {
  return QuantMatrix::View(Codec::kF32, matrix.rows(), matrix.cols(),
                           reinterpret_cast<const std::byte*>(matrix.data()));
}

QuantMatrix CopyOf(const Matrix& matrix) { return ViewOf(matrix).Rows(0, matrix.rows()); }

Matrix RowsOf(const Matrix& matrix, const Indexes& rows) { return matrix(rows, Eigen::all); }

Matrix ColumnsOf(const Matrix& matrix, const Indexes& columns) {
  return matrix(Eigen::all, columns);
}

Matrix ScaleColumns(Matrix matrix, const Row& factors) {
  matrix.array().rowwise() *= factors.array();
  return matrix;
}

Matrix DivideByRms(Matrix matrix, float epsilon) {
  for (auto row : matrix.rowwise()) row /= std::sqrt(row.squaredNorm() / row.size() + epsilon);
  return matrix;
}

void ForEachRun(int64_t items, int64_t size, ThreadPool& pool,
                absl::FunctionRef<void(int64_t first, int64_t count)> use) {
  pool.ParallelFor(items, size, [&](int64_t begin, int64_t end, int /*thread*/) {
    for (int64_t first = begin; first < end; first += size) use(first, std::min(size, end - first));
  });
}

Matrix MatMul(const Matrix& left, const Matrix& right, ThreadPool& pool) {
  Matrix product(left.rows(), right.cols());
  ForEachRun(left.rows(), kRowsInARun, pool, [&](int64_t first, int64_t count) {
    product.middleRows(first, count).noalias() = left.middleRows(first, count) * right;
  });
  return product;
}

absl::StatusOr<Cholesky> Cholesky::Of(const Matrix& symmetric) {
  Cholesky factor;
  factor.lower_ = symmetric.cast<double>();
  if (Eigen::LLT<Eigen::Ref<Eigen::MatrixXd>>(factor.lower_).info() != Eigen::Success) {
    return absl::FailedPreconditionError(
        "its inputs are too much alike to solve for: remove the output's .partial folder, and "
        "raise "
        "--damping or give more varied text");
  }
  return factor;
}

Matrix Cholesky::Solve(const Matrix& rows, ThreadPool& pool) const {
  Matrix solved(rows.rows(), rows.cols());
  ForEachRun(rows.rows(), kRowsInARun, pool, [&](int64_t first, int64_t count) {
    Eigen::MatrixXd columns = rows.middleRows(first, count).transpose().cast<double>();
    lower_.triangularView<Eigen::Lower>().solveInPlace(columns);
    lower_.triangularView<Eigen::Lower>().transpose().solveInPlace(columns);
    solved.middleRows(first, count) = columns.transpose().cast<float>();
  });
  return solved;
}

}  // namespace bitsift::quantizer
