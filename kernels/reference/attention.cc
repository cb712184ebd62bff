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
  for (int i = 0; i < (std::ssize(qkv) - queries) / 2; ++i)
    qkv[queries + i] = (qkv[queries + i] - op.smoothing.means[i]) / op.smoothing.scales[i];
}

// A slot of the cache holds a token's keys for all heads, then its values.
float* KvSlot(const AttentionOp& op, int sequence, int position) {
  return CacheSlot(op.batch, op.cache, op.page_gap,
                   int64_t{2} * op.shape.kv_heads * op.shape.head_size, sequence, position);
}

void WriteKv(const AttentionOp& op, int token, std::span<float> keys_and_values) {
  const size_t size = op.shape.head_size;
  // The cache is float32, but holds only values that an 8-bit one could.
  for (size_t first = 0; first < keys_and_values.size(); first += size)
    RoundToBytes(op.shape.kv_type, keys_and_values.subspan(first, size));
  std::ranges::copy(keys_and_values,
                    KvSlot(op, op.batch.token_sequences[token], op.batch.positions[token]));
}

void Attend(const AttentionOp& op, int64_t token, int head, std::span<const float> query) {
  const AttentionShape& shape = op.shape;
  const size_t size = shape.head_size;
  const int sequence = op.batch.token_sequences[token];
  const int kv_head = head / (shape.heads / shape.kv_heads);

  const int last = op.batch.positions[token];
  const int first = op.FirstSeenFrom(last);
  std::vector<double> scores;
  for (int position = first; position <= last; ++position) {
    const double score = op.scale * Dot(query, KvSlot(op, sequence, position) + kv_head * size);
    scores.push_back(op.score_cap > 0 ? Capped(score, op.score_cap) : score);
  }
  if (op.sinks != nullptr) scores.push_back(op.sinks[head]);
  const double best = std::ranges::max(scores);
  double total = 0;
  for (const double score : scores) total += std::exp(score - best);
  std::vector<double> sums(size);
  for (int position = first; position <= last; ++position) {
    const double weight = std::exp(scores[position - first] - best);
    const float* value = KvSlot(op, sequence, position) + (shape.kv_heads + kv_head) * size;
    for (size_t i = 0; i < size; ++i) sums[i] += weight * value[i];
  }
  float* output = op.output + (token * shape.heads + head) * size;
  for (size_t i = 0; i < size; ++i) output[i] = sums[i] / total;
}

}  // namespace

float* CacheSlot(const Batch& batch, std::byte* cache, int64_t page_gap, int64_t slot_floats,
                 int sequence, int position) {
  const int64_t slot = SlotOf(batch, sequence, position);
  return reinterpret_cast<float*>(cache + slot / kPageTokens * page_gap) + slot * slot_floats;
}

std::vector<float> PrepareHeads(const AttentionOp& op, int token) {
  const size_t size = op.shape.head_size;
  const size_t query_width = op.shape.heads * size;
  const size_t kv_width = op.source == KvSource::kCache ? 0 : op.shape.kv_heads * size;
  const float* row = op.qkv + token * op.row_width();
  std::vector<float> qkv(row, row + query_width + kv_width);
  const float* values = row + query_width + (op.source == KvSource::kKeys ? 0 : kv_width);
  qkv.insert(qkv.end(), values, values + kv_width);

  const int position = op.batch.positions[token];
  const auto prepare = [&](const Norm& norm, std::span<float> heads) {
    if (op.norms_span_heads) Normalize(norm, heads);
    for (size_t first = 0; first < heads.size(); first += size) {
      if (!op.norms_span_heads) Normalize(norm, heads.subspan(first, size));
      if (op.rope != nullptr)
        Rotate(op.RopeRow(token, position), heads.subspan(first, op.rope_size()));
    }
  };
  prepare(op.query_norm, std::span(qkv).first(query_width));
  prepare(op.key_norm, std::span(qkv).subspan(query_width, kv_width));
  for (size_t i = 0; i < query_width; ++i) qkv[i] *= op.query_scaling.At(position);
  for (size_t first = query_width + kv_width; first < qkv.size(); first += size)
    Normalize(op.value_norm, std::span(qkv).subspan(first, size));
  return qkv;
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
    const size_t size = op.shape.head_size;
    std::vector<float> qkv = PrepareHeads(op, token);
    if (op.smoothing.scales != nullptr) Smooth(op, qkv);
    WriteKv(op, token, std::span(qkv).subspan(op.shape.heads * size));
    for (int head = 0; head < op.shape.heads; ++head)
      Attend(op, token, head, std::span(qkv).subspan(head * size, size));
  }
}

}  // namespace bitsift::reference
