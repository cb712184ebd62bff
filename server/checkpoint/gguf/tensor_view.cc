#include "server/checkpoint/gguf/tensor_view.h"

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

StoredWeight GgufVector(const GgufTensorView& view, GgufRowOrder order, float offset) {
  StoredWeight weight = DescribeView(view);
  weight.format = {Codec::kF32};
  weight.import = [view, order = std::move(order), offset](ThreadPool& pool) {
    const int64_t size = view.shape[0];
    std::vector<float> values(size);
    const auto whole = [&](int64_t /*row*/) { return ViewRow{view, 0}; };
    ImportRows(view, 1, whole, pool).DecodeRow(0, values);
    QuantMatrix vector({Codec::kF32}, 1, size);
    for (int64_t i = 0; i < size; ++i) {
      const float value = values[order ? order(i) : i] - offset;
      std::memcpy(&vector.mutable_codes(0)[i * sizeof(value)], &value, sizeof(value));
    }
    return vector;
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
