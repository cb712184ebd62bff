#include <algorithm>
#include <cmath>

#include "kernels/host_backend.h"
#include "kernels/reference/reference.h"

namespace bitsift::reference {
namespace {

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

void Smooth(const AttentionOp& op, std::span<float> qkv) {
  const int size = op.shape.head_size;
  const int group = op.shape.heads / op.shape.kv_heads;
  const int queries = op.shape.heads * size;
  for (int i = 0; i < queries; ++i)
    qkv[i] *= op.smoothing.scales[i / size / group * size + i % size];
  for (int i = 0; i < op.shape.kv_heads * size; ++i)
    qkv[queries + i] = (qkv[queries + i] - op.smoothing.means[i]) / op.smoothing.scales[i];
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
  NormAndRotate(op, token);
  if (op.smoothing.scales != nullptr) Smooth(op, qkv);
  for (int head = shape.heads; head < shape.heads + 2 * shape.kv_heads; ++head) {
    // The cache is float32, but holds only values that an 8-bit one could.
    RoundToBytes(shape.kv_type, qkv.subspan(head * size, size));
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

  const int last = op.batch.positions[token];
  const int first = op.FirstSeenFrom(last);
  std::vector<double> scores;
  for (int position = first; position <= last; ++position) {
    const double score = op.scale * Dot(query, CacheSlot(op, sequence, position) + kv_head * size);
    scores.push_back(op.score_cap > 0 ? Capped(score, op.score_cap) : score);
  }
  const double best = std::ranges::max(scores);
  double total = 0;
  std::vector<double> sums(size);
  for (int position = first; position <= last; ++position) {
    const double weight = std::exp(scores[position - first] - best);
    const float* value = CacheSlot(op, sequence, position) + (shape.kv_heads + kv_head) * size;
    total += weight;
    for (size_t i = 0; i < size; ++i) sums[i] += weight * value[i];
  }
  float* output = op.output + (token * shape.heads + head) * size;
  for (size_t i = 0; i < size; ++i) output[i] = sums[i] / total;
}

}  // namespace

void NormAndRotate(const AttentionOp& op, int token) {
  const AttentionShape& shape = op.shape;
  const size_t size = shape.head_size;
  const std::span<float> qkv(op.qkv + token * shape.qkv_width(), shape.qkv_width());
  if (op.norms_span_heads) {
    Normalize(op.query_norm, qkv.first(shape.heads * size));
    Normalize(op.key_norm, qkv.subspan(shape.heads * size, shape.kv_heads * size));
  }
  for (int head = 0; head < shape.heads + shape.kv_heads; ++head) {
    const std::span<float> values = qkv.subspan(head * size, size);
    if (!op.norms_span_heads) Normalize(head < shape.heads ? op.query_norm : op.key_norm, values);
    if (op.rope == nullptr) continue;
    Rotate(op.RopeRow(token, op.batch.positions[token]), values.first(op.rope_size()));
  }
}

void RoundToBytes(KvType type, std::span<float> head) {
  if (type != KvType::kInt8 && type != KvType::kFp8) return;
  const CodecInfo& codec = InfoOf(type == KvType::kInt8 ? Codec::kInt8 : Codec::kFp8);
  float largest = 0;
  for (const float value : head) largest = std::max(largest, std::abs(value));
  if (largest == 0) return;
  const float scale = largest / (type == KvType::kInt8 ? 127.0F : 448.0F);
  for (float& value : head) value = codec.decode(codec.encode(value / scale)) * scale;
}

template <>
void Run(const AttentionOp& op) {
  for (int token = 0; token < op.batch.tokens; ++token) {
    PrepareToken(op, token);
    for (int head = 0; head < op.shape.heads; ++head) Attend(op, token, head);
  }
}

}  // namespace bitsift::reference
