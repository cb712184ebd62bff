// What a request may do to its logits, or ask of them, before a token is drawn.

#include "kernels/cuda/logits/sample.h"
#include "kernels/cuda/logits/selection.cuh"

namespace bitsift::gpu {
namespace {

constexpr int kSteeringThreads = 256;

// A warp takes a word of the mask, so its stores fall in one line.
__global__ void Mask(MaskOp op) {
  const int token = blockIdx.x * kSteeringThreads + threadIdx.x;
  const int64_t mask = op.row_masks[blockIdx.y];
  if (mask == kNoMask || token >= op.vocabulary) return;
  const uint32_t word = op.masks[mask * MaskWords(op.vocabulary) + token / 32];
  if ((word >> token % 32 & 1) == 0)
    op.logits[int64_t{blockIdx.y} * op.vocabulary + token] = -INFINITY;
}

__global__ void Bias(BiasOp op) {
  float* logits = op.logits + int64_t{blockIdx.x} * op.vocabulary;
  const int end = op.starts[blockIdx.x + 1];
  for (int i = op.starts[blockIdx.x] + threadIdx.x; i < end; i += kSteeringThreads) {
    logits[op.biases[i].token] += op.biases[i].bias;
  }
}

__global__ void Offset(BiasOp op) {
  const int token = blockIdx.x * kSteeringThreads + threadIdx.x;
  if (token < op.vocabulary)
    op.logits[int64_t{blockIdx.y} * op.vocabulary + token] += op.offsets[blockIdx.y];
}

static_assert(kMaxShortlist <= selection::kThreads);

// A block takes a row.
__global__ __launch_bounds__(selection::kThreads) void Logprobs(LogprobsOp op) {
  const selection::Row row{op.logits + int64_t{blockIdx.x} * op.vocabulary, op.vocabulary};
  uint32_t rank = 0;
  row.ForEach([&](int, float logit) { rank = max(rank, RankOf(logit)); });
  const float best = selection::LogitOf(BlockReduce(rank, Max()));
  float total = 0;
  row.ForEach([&](int, float logit) { total += expf(logit - best); });
  total = BlockReduce(total, Sum());
  if (threadIdx.x >= op.count) return;
  const int index = blockIdx.x * op.count + threadIdx.x;
  op.results[index] = {op.ids[index], row.logits[op.ids[index]] - best - logf(total)};
}

}  // namespace

void LaunchMask(const Queue& queue, const MaskOp& op) {
  const dim3 blocks(CeilDiv(op.vocabulary, kSteeringThreads), op.rows);
  Mask<<<blocks, kSteeringThreads, 0, queue.stream>>>(op);
}

void LaunchBias(const Queue& queue, const BiasOp& op) {
  if (op.offsets == nullptr) {
    Bias<<<op.rows, kSteeringThreads, 0, queue.stream>>>(op);
  } else {
    const dim3 blocks(CeilDiv(op.vocabulary, kSteeringThreads), op.rows);
    Offset<<<blocks, kSteeringThreads, 0, queue.stream>>>(op);
  }
}

void LaunchLogprobs(const Queue& queue, const LogprobsOp& op) {
  Logprobs<<<op.rows, selection::kThreads, 0, queue.stream>>>(op);
}

}  // namespace bitsift::gpu
