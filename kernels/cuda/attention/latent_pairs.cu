// What comes before and after latent attention's GEMMs. A warp takes a pair.

#include "kernels/cuda/attention/heads.cuh"
#include "kernels/cuda/attention/latent_attention.h"

namespace bitsift::gpu {
namespace {

constexpr int kPairWarps = 4;
static_assert(kMaxLatentRopeSize <= 2 * kWarpSize);

// Calls store(element, value) for each element of a rotary part, perhaps in place. Interleaved
// pairs come out apart, in queries and keys alike, which keeps their products.
template <typename Store>
__device__ void RotateLatentPart(const LatentAttentionOp& op, int position, const float* part,
                                 Store store) {
  const int half = op.shape.rope_size / 2;
  const int i = min(static_cast<int>(threadIdx.x), half - 1);
  const float first = part[op.interleaved ? 2 * i : i];
  const float second = part[op.interleaved ? 2 * i + 1 : half + i];
  const float* cosines = op.rope + int64_t{position} * op.shape.rope_size;
  __syncwarp();
  if (threadIdx.x >= half) return;
  store(i, first * cosines[i] - second * cosines[half + i]);
  store(half + i, second * cosines[i] + first * cosines[half + i]);
}

__device__ void CacheLatent(const LatentHeads& work, int token, int position) {
  const LatentAttentionOp& op = work.op;
  const LatentShape& shape = op.shape;
  std::byte* page =
      work.Page(PageTable(op.batch, op.batch.token_sequences[token])[position / kPageTokens]);
  const int slot = position % kPageTokens;
  const int rotary = CachedLatentSize(shape);
  const int width = CachedLatentWidth(shape);
  const auto store = [&](int i, float x) {
    if (shape.kv_type == KvType::kF32) {
      reinterpret_cast<float*>(page)[slot * width + i] = x;
    } else {
      reinterpret_cast<__half*>(page)[F16LatentIndex(slot, i)] = SaturateToHalf(x);
    }
  };
  const float* latent = op.latents + int64_t{token} * (shape.latent_size + shape.rope_size);
  NormVector(latent, shape.latent_size, op.latent_norm, store);
  RotateLatentPart(op, position, latent + shape.latent_size,
                   [&](int i, float x) { store(rotary + i, x); });
  for (int i = shape.latent_size + threadIdx.x; i < width; i += kWarpSize) {
    if (i < rotary || i >= rotary + shape.rope_size) store(i, 0);
  }
}

// The first pair of a pass lists it.
__device__ void ListPass(const LatentHeads& work, const ExpansionPasses& passes, int token,
                         int head, longlong2 slice_bytes) {
  const int done = token - passes.first_token;
  if (threadIdx.x >= 2 || done < 0 || done >= passes.tokens || done % passes.pass_tokens != 0)
    return;
  const int side = threadIdx.x;
  Pass pass{};
  pass.first_token = work.Pair(token, head);
  pass.tokens = min(passes.pass_tokens, passes.tokens - done);
  pass.offsets[0] = (work.first_head + head) * (side == 0 ? slice_bytes.x : slice_bytes.y);
  passes.list[(side * work.heads + head) * passes.head_passes + done / passes.pass_tokens] = pass;
}

// The warp after a token's last head takes its latent.
__global__ void PrepareLatents(const __grid_constant__ LatentHeads work, ExpansionPasses coarse,
                               ExpansionPasses full, longlong2 slice_bytes) {
  const LatentAttentionOp& op = work.op;
  const int token = blockIdx.x;
  const int head = blockIdx.y * kPairWarps + threadIdx.y;
  const int position = op.batch.positions[token];
  if (head == work.heads && work.first_head == 0) CacheLatent(work, token, position);
  if (head >= work.heads) return;

  const float factor = QueryFactor(op.query_scaling, position);
  const float* given = work.GivenQuery(token, head);
  float* copy = work.expanded + work.Pair(token, head) * op.shape.key_size;
  for (int i = threadIdx.x; i < op.shape.key_size; i += kWarpSize) copy[i] = given[i] * factor;
  float* rotary = work.RotaryQuery(token, head);
  RotateLatentPart(op, position, rotary, [&](int i, float x) { rotary[i] = x * factor; });
  ListPass(work, coarse, token, head, slice_bytes);
  ListPass(work, full, token, head, slice_bytes);
}

__global__ void ScatterValues(const __grid_constant__ LatentHeads work) {
  const int head = blockIdx.y * kPairWarps + threadIdx.y;
  if (head >= work.heads) return;
  const int size = work.op.shape.value_size;
  const float* from = work.expanded + work.Pair(blockIdx.x, head) * size;
  float* to = work.op.output + work.Place(blockIdx.x, head) * size;
  for (int i = threadIdx.x; i < size; i += kWarpSize) to[i] = from[i];
}

}  // namespace

void LaunchPrepareLatents(const Queue& queue, const LatentHeads& work,
                          const ExpansionPasses& coarse, const ExpansionPasses& full) {
  const longlong2 slice_bytes = {PackedWeights::Of(work.op.key_expansion).slice_bytes,
                                 PackedWeights::Of(work.op.value_expansion).slice_bytes};
  const dim3 grid(work.op.batch.tokens, CeilDiv(work.heads + 1, kPairWarps));
  PrepareLatents<<<grid, dim3(kWarpSize, kPairWarps), 0, queue.stream>>>(work, coarse, full,
                                                                         slice_bytes);
}

void LaunchScatterValues(const Queue& queue, const LatentHeads& work) {
  const dim3 grid(work.op.batch.tokens, CeilDiv(work.heads, kPairWarps));
  ScatterValues<<<grid, dim3(kWarpSize, kPairWarps), 0, queue.stream>>>(work);
}

}  // namespace bitsift::gpu
