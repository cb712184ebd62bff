#include <algorithm>
#include <cmath>

#include "kernels/host_backend.h"
#include "kernels/reference/reference.h"

namespace bitsift::reference {
namespace {

void RotatePairs(const LatentAttentionOp& op, int64_t position, std::span<float> part) {
  const size_t half = part.size() / 2;
  const float* cosines = op.rope + position * op.shape.rope_size;
  for (size_t i = 0; i < half; ++i) {
    float& first = part[op.interleaved ? 2 * i : i];
    float& second = part[op.interleaved ? 2 * i + 1 : half + i];
    const double cosine = cosines[i];
    const double sine = cosines[half + i];
    const double old_first = first;
    first = old_first * cosine - second * sine;
    second = second * cosine + old_first * sine;
  }
}

// A slot of the cache holds a token's latent, then its rotary key.
float* LatentSlot(const LatentAttentionOp& op, int64_t token, int position) {
  return CacheSlot(op.batch, op.cache, op.page_gap, op.shape.latent_size + op.shape.rope_size,
                   op.batch.token_sequences[token], position);
}

void AttendToLatents(const LatentAttentionOp& op, int64_t token, int head) {
  const LatentShape& shape = op.shape;
  const int last = op.batch.positions[token];
  const Precision precision = PrecisionOf(token, op.coarse_tokens);
  const float* given =
      op.queries + (token * shape.heads + head) * (shape.key_size + shape.rope_size);
  std::vector<float> query =
      Multiply(*op.key_expansion, head, std::span(given, shape.key_size), precision);
  query.insert(query.end(), given + shape.key_size, given + shape.key_size + shape.rope_size);
  RotatePairs(op, last, std::span(query).last(shape.rope_size));

  std::vector<double> scores;
  for (int position = 0; position <= last; ++position) {
    scores.push_back(op.scale * op.query_scaling.At(last) *
                     Dot(query, LatentSlot(op, token, position)));
  }
  const double best = std::ranges::max(scores);
  double total = 0;
  for (const double score : scores) total += std::exp(score - best);
  std::vector<double> sums(shape.latent_size);
  for (int position = 0; position <= last; ++position) {
    const double weight = std::exp(scores[position] - best) / total;
    const float* latent = LatentSlot(op, token, position);
    for (size_t i = 0; i < sums.size(); ++i) sums[i] += weight * latent[i];
  }
  std::ranges::copy(
      Multiply(*op.value_expansion, head, std::vector<float>(sums.begin(), sums.end()), precision),
      op.output + (token * shape.heads + head) * shape.value_size);
}

}  // namespace

template <>
void Run(const LatentAttentionOp& op) {
  const size_t width = op.shape.latent_size + op.shape.rope_size;
  for (int token = 0; token < op.batch.tokens; ++token) {
    const int position = op.batch.positions[token];
    const std::span slot(LatentSlot(op, token, position), width);
    std::copy_n(op.latents + token * width, width, slot.begin());
    Normalize(op.latent_norm, slot.first(op.shape.latent_size));
    RotatePairs(op, position, slot.last(op.shape.rope_size));
    for (int head = 0; head < op.shape.heads; ++head) AttendToLatents(op, token, head);
  }
}

}  // namespace bitsift::reference
