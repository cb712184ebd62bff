#include "server/checkpoint/gguf/tensor_view.h"

#include <array>
#include <cstring>

namespace bitsift::checkpoint {
namespace {

int64_t MatricesOf(const GgufTensorView& view) {
  return view.shape.size() == 3 ? view.shape[0] : 1;
}

int64_t RowBytesOf(const GgufTensorView& view) {
  return view.type->BytesOf(view.shape.size() == 1 ? 1 : view.shape.back());
}

// A row of a view, counted through all its matrices.
struct ViewRow {
  const std::byte* Blocks() const {
    return &view.data[row / view.rows() * view.expert_stride +
                      row % view.rows() * RowBytesOf(view)];
  }
  float Scale() const {
    return view.scales.empty() ? 1 : ElementAt<float>(view.scales, row / view.rows());
  }

  const GgufTensorView& view;
  int64_t row;
};

QuantMatrix ImportRows(const GgufTensorView& like, int64_t rows,
                       absl::FunctionRef<ViewRow(int64_t row)> source_of, ThreadPool& pool) {
  const auto blocks_of = [&](int64_t row) { return source_of(row).Blocks(); };
  QuantMatrix matrix = ImportBlocks(*like.type, rows, like.shape.back(), blocks_of, pool);
  if (!IsQuantized(matrix.format().codec)) return matrix;
  for (int64_t row = 0; row < rows; ++row)
    matrix.set_row_factor(row, matrix.row_factor(row) * source_of(row).Scale());
  return matrix;
}

void AddDataOf(const GgufTensorView& view, StoredWeight& weight) {
  weight.data.push_back(view.data);
  if (!view.scales.empty()) weight.data.push_back(view.scales);
}

// A StoredWeight with every member set but `import`.
StoredWeight DescribeView(const GgufTensorView& view) {
  StoredWeight weight = {.type = std::string(view.type->name),
                         .shape = view.shape,
                         .never_transposed = true,
                         .format = view.type->format};
  AddDataOf(view, weight);
  return weight;
}

}  // namespace

GgufTensorView GgufTensorView::Of(const Gguf::Tensor& tensor) {
  GgufTensorView view = {tensor.type, tensor.shape, tensor.data};
  view.expert_stride = std::ssize(view.data) / MatricesOf(view);
  return view;
}

GgufTensorView GgufTensorView::Rows(int64_t first, int64_t count) const {
  DCHECK(first >= 0 && count > 0 && first + count <= rows());
  GgufTensorView part = *this;
  part.shape[shape.size() == 3 ? 1 : 0] = count;
  part.data = data.subspan(first * RowBytesOf(*this),
                           (MatricesOf(*this) - 1) * expert_stride + count * RowBytesOf(*this));
  return part;
}

GgufTensorView GgufTensorView::Expert(int64_t index) const {
  return {.type = type,
          .shape = {shape[1], shape[2]},
          .data = data.subspan(index * expert_stride, rows() * RowBytesOf(*this)),
          .scales = scales.empty() ? scales : scales.subspan(index * sizeof(float), sizeof(float))};
}

GgufTensorView GgufTensorView::Flattened() const {
  GgufTensorView vector = AsMatrix();
  vector.shape = {vector.shape[0] * vector.shape[1]};
  return vector;
}

GgufTensorView GgufTensorView::AsMatrix() const {
  DCHECK(shape.size() <= 2);
  GgufTensorView matrix = *this;
  if (shape.size() == 1) matrix.shape = {1, shape[0]};
  return matrix;
}

StoredWeight GgufMatrix(const GgufTensorView& view, GgufRowOrder order) {
  StoredWeight weight = DescribeView(view);
  weight.import = [view, order = std::move(order)](ThreadPool& pool) {
    const int64_t rows = MatricesOf(view) * view.rows();
    const Codec codec = view.type->format.codec;
    if (!order && !IsQuantized(codec) && std::ssize(view.data) == rows * RowBytesOf(view)) {
      return QuantMatrix::View(codec, rows, view.shape.back(), view.data.data());
    }
    const auto source_of = [&](int64_t row) { return ViewRow{view, order ? order(row) : row}; };
    return ImportRows(view, rows, source_of, pool);
  };
  return weight;
}

StoredWeight GgufVector(const GgufTensorView& view, GgufRowOrder order, GgufValueMap restore) {
  StoredWeight weight = DescribeView(view);
  weight.format = {Codec::kF32};
  weight.import = [view, order = std::move(order), restore](ThreadPool& pool) {
    const int64_t size = view.shape[0];
    std::vector<float> values(size);
    const auto whole = [&](int64_t /*row*/) { return ViewRow{view, 0}; };
    ImportRows(view, 1, whole, pool).DecodeRow(0, values);
    QuantMatrix vector({Codec::kF32}, 1, size);
    for (int64_t i = 0; i < size; ++i) {
      const float stored = values[order ? order(i) : i];
      const float value = restore != nullptr ? restore(stored) : stored;
      std::memcpy(&vector.mutable_codes(0)[i * sizeof(value)], &value, sizeof(value));
    }
    return vector;
  };
  return weight;
}

StoredWeight AlternateGgufValues(const GgufTensorView& even, const GgufTensorView& odd) {
  StoredWeight weight = DescribeView(even);
  weight.shape[1] *= 2;
  weight.format = {Codec::kF32};
  AddDataOf(odd, weight);
  weight.import = [halves = std::array{even, odd}](ThreadPool& pool) {
    const int64_t rows = halves[0].rows();
    std::vector<float> values(halves[0].shape[1]);
    QuantMatrix both({Codec::kF32}, rows, 2 * std::ssize(values));
    for (size_t half = 0; half < halves.size(); ++half) {
      const auto source_of = [&](int64_t row) { return ViewRow{halves[half], row}; };
      const QuantMatrix matrix = ImportRows(halves[half], rows, source_of, pool);
      for (int64_t row = 0; row < rows; ++row) {
        matrix.DecodeRow(row, values);
        for (size_t i = 0; i < values.size(); ++i) {
          std::memcpy(&both.mutable_codes(row)[(2 * i + half) * sizeof(float)], &values[i],
                      sizeof(float));
        }
      }
    }
    return both;
  };
  return weight;
}

StoredWeight JoinGgufExperts(const GgufTensorView& gate, const GgufTensorView& up) {
  StoredWeight weight = DescribeView(gate);
  weight.shape[1] *= 2;
  AddDataOf(up, weight);
  weight.import = [gate, up](ThreadPool& pool) {
    const int64_t size = gate.rows();
    const auto source_of = [&](int64_t row) {
      return ViewRow{row / size % 2 == 0 ? gate : up, row / (2 * size) * size + row % size};
    };
    return ImportRows(gate, 2 * MatricesOf(gate) * size, source_of, pool);
  };
  return weight;
}

}  // namespace bitsift::checkpoint
