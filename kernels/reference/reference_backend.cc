#include "kernels/reference/reference_backend.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>
#include <vector>

#include "kernels/host_backend.h"
#include "kernels/reference/sample.h"

namespace bitsift {
namespace {

struct ReferenceWeights final : Weights {
  explicit ReferenceWeights(const QuantMatrix& source)
      : Weights(source.format(), source.rows(), source.columns()),
        matrix(source.Rows(0, source.rows())) {}

  QuantMatrix matrix;
};

std::vector<float> RowOf(const Weights& weights, int64_t row) {
  std::vector<float> values(weights.columns());
  static_cast<const ReferenceWeights&>(weights).matrix.DecodeRow(row, values);
  return values;
}

double Dot(std::span<const float> a, const float* b) {
  double sum = 0;
  for (size_t i = 0; i < a.size(); ++i) sum += double{a[i]} * b[i];
  return sum;
}

void Normalize(const Norm& norm, std::span<float> values) {
  if (norm.kind == NormKind::kNone) return;
  const auto count = static_cast<double>(values.size());
  const double mean = norm.kind == NormKind::kLayer
                          ? std::accumulate(values.begin(), values.end(), 0.0) / count
                          : 0;
  double variance = 0;
  for (const float value : values) variance += (value - mean) * (value - mean) / count;
  for (size_t i = 0; i < values.size(); ++i) {
    values[i] = (values[i] - mean) / std::sqrt(variance + norm.epsilon) * norm.weight[i] +
                (norm.bias != nullptr ? norm.bias[i] : 0);
  }
}

double Activate(Activation activation, double x) {
  switch (activation) {
    case Activation::kSilu: return x / (1 + std::exp(-x));
    case Activation::kGeluTanh:
      return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
    case Activation::kNone: break;
  }
  return x;
}

void Rotate(const float* cosines_and_sines, std::span<float> head) {
  const size_t half = head.size() / 2;
  for (size_t i = 0; i < half; ++i) {
    const double cosine = cosines_and_sines[i];
    const double sine = cosines_and_sines[half + i];
    const double first = head[i];
    head[i] = first * cosine - head[half + i] * sine;
    head[half + i] = head[half + i] * cosine + first * sine;
  }
}

// A slot of the cache holds a token's keys for all heads, then its values.
float* CacheSlot(const AttentionOp& op, int sequence, int position) {
  return reinterpret_cast<float*>(op.cache) +
         SlotOf(op.batch, sequence, position) * 2 * op.shape.kv_heads * op.shape.head_size;
}

void PrepareToken(const AttentionOp& op, int token) {
  const AttentionShape& shape = op.shape;
  const size_t size = shape.head_size;
  const int position = op.batch.positions[token];
  const std::span<float> qkv(op.qkv + token * shape.qkv_width(), shape.qkv_width());
  for (int head = 0; head < shape.heads + shape.kv_heads; ++head) {
    const std::span<float> values = qkv.subspan(head * size, size);
    Normalize(head < shape.heads ? op.query_norm : op.key_norm, values);
    if (op.rope != nullptr) Rotate(op.rope + position * size, values);
  }
  std::ranges::copy(qkv.subspan(shape.heads * size),
                    CacheSlot(op, op.batch.token_sequences[token], position));
}

void Attend(const AttentionOp& op, int64_t token, int head) {
  const AttentionShape& shape = op.shape;
  const size_t size = shape.head_size;
  const int sequence = op.batch.token_sequences[token];
  const int kv_head = head / (shape.heads / shape.kv_heads);
  const std::span<const float> query(op.qkv + token * shape.qkv_width() + head * size, size);

  std::vector<double> scores;
  for (int position = 0; position <= op.batch.positions[token]; ++position) {
    scores.push_back(op.scale * Dot(query, CacheSlot(op, sequence, position) + kv_head * size));
  }
  const double best = std::ranges::max(scores);
  double total = 0;
  std::vector<double> sums(size);
  for (int position = 0; position <= op.batch.positions[token]; ++position) {
    const double weight = std::exp(scores[position] - best);
    const float* value = CacheSlot(op, sequence, position) + (shape.kv_heads + kv_head) * size;
    total += weight;
    for (size_t i = 0; i < size; ++i) sums[i] += weight * value[i];
  }
  float* output = op.output + (token * shape.heads + head) * size;
  for (size_t i = 0; i < size; ++i) output[i] = sums[i] / total;
}

// weights * inputs[t] + bias, for each token t and for the rows of all the matrices.
std::vector<std::vector<double>> Project(const LinearOp& op,
                                         const std::vector<std::vector<float>>& inputs) {
  std::vector<std::vector<double>> products(op.tokens);
  int64_t rows_done = 0;
  for (const Weights* matrix : op.weights) {
    for (int64_t row = 0; row < matrix->rows(); ++row, ++rows_done) {
      const std::vector<float> weights = RowOf(*matrix, row);
      const float bias = op.bias != nullptr ? op.bias[rows_done] : 0;
      for (int t = 0; t < op.tokens; ++t)
        products[t].push_back(Dot(weights, inputs[t].data()) + bias);
    }
  }
  return products;
}

class ReferenceBackend final : public HostBackend {
 public:
  DeviceInfo device() const override { return {"reference", "scalar float32"}; }

  absl::StatusOr<std::unique_ptr<Weights>> Pack(const QuantMatrix& matrix) override {
    return std::make_unique<ReferenceWeights>(matrix);
  }

  absl::StatusOr<int64_t> Reserve(const Limits& /*limits*/) override { return 0; }

  int64_t KvPageBytes(const AttentionShape& shape) const override {
    return int64_t{sizeof(float)} * kPageTokens * 2 * shape.kv_heads * shape.head_size;
  }

  void GatherRows(const GatherRowsOp& op) override {
    float* output = op.output;
    for (int i = 0; i < op.count; ++i) {
      for (const float value : RowOf(*op.table, op.indexes[i])) {
        *output = op.accumulate ? *output + value : value;
        ++output;
      }
    }
  }

  void Linear(const LinearOp& op) override {
    std::vector<std::vector<float>> inputs;
    for (int t = 0; t < op.tokens; ++t) {
      const float* row =
          op.input + (op.input_rows != nullptr ? op.input_rows[t] : t) * op.columns();
      Normalize(op.norm, inputs.emplace_back(row, row + op.columns()));
    }
    const int64_t width = op.output_width();
    float* output = op.output;
    for (const std::vector<double>& product : Project(op, inputs)) {
      for (int64_t i = 0; i < width; ++i, ++output) {
        const double value =
            Activate(op.activation, product[i]) * (op.gated ? product[width + i] : 1);
        *output = op.accumulate ? *output + value : value;
      }
    }
  }

  void Attention(const AttentionOp& op) override {
    for (int token = 0; token < op.batch.tokens; ++token) {
      PrepareToken(op, token);
      for (int head = 0; head < op.shape.heads; ++head) Attend(op, token, head);
    }
  }

  void Sample(const SampleOp& op) override {
    for (int row = 0; row < op.rows; ++row) op.results[row] = ReferenceSample(op, row);
  }
};

}  // namespace

std::unique_ptr<Backend> CreateReferenceBackend() { return std::make_unique<ReferenceBackend>(); }

}  // namespace bitsift
