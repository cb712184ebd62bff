// All of attention in one kernel, for a batch in which each sequence has one token.
//
// The grid is [split-KV parts][KV heads][sequences]. A block prepares the queries that share
// its KV head, and its warps share out its pages, or the slices of a wide head, so each page is
// read once. The last block of a head to finish merges the parts. Only the kernel looks at the
// contexts' lengths, so a graph can repeat it.

#include <algorithm>

#include "kernels/cuda/attention/attention_pages.cuh"
#include "kernels/cuda/attention/heads.cuh"
#include "kernels/cuda/device/launch.cuh"

namespace bitsift::gpu {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
// A block with fewer pages would write nearly as much as it reads.
constexpr int kLeastBlockPages = 2 * kWarps;
// A block with more pages would still be at work when the rest of a batch is done.
constexpr int kMostBlockPages = 64;
// Padding keeps the rows of different queries in different banks.
constexpr int kRowPadding = 8;
constexpr int kMostSharedBytes = 36 << 10;  // of those that SharedBytes counts

int SharedBytes(const AttentionShape& shape) {
  return kWarps / HeadSlices(shape) * (shape.heads / shape.kv_heads) *
         (shape.head_size + kRowPadding) * sizeof(float);
}

// Four elements of a softmax that is not finished, as SplitKv has them.
struct Partial {
  float2 weights;
  float4 values;
};

// Some part has a finite peak, and an empty one gets the weight e^-infinity = 0.
template <typename Weights, typename Values>
__device__ Partial Merge(int count, Weights weights_of, Values values_of) {
  float peak = -INFINITY;
#pragma unroll 4
  for (int i = 0; i < count; ++i) peak = max(peak, weights_of(i).x);
  Partial merged{{peak, 0}, {}};
#pragma unroll 4
  for (int i = 0; i < count; ++i) {
    const float2 weights = weights_of(i);
    const float4 values = values_of(i);
    const float shrink = __expf(weights.x - peak);
    const float4 sum = merged.values;
    merged.weights.y += shrink * weights.y;
    merged.values = {sum.x + shrink * values.x, sum.y + shrink * values.y,
                     sum.z + shrink * values.z, sum.w + shrink * values.w};
  }
  return merged;
}

// Merges the teams' results, and then those of the `blocks` that share the context.
template <int Teams>
__device__ void Finish(const AttentionOp& op, const SplitKv& parts, int blocks,
                       const float2 (&weights)[Teams][kWarpQueries], const float* values) {
  const AttentionShape& shape = op.shape;
  const int group = shape.heads / shape.kv_heads;
  const int quads = shape.head_size / 4;
  const int64_t first_query = int64_t{blockIdx.z} * shape.heads + blockIdx.y * group;
  const auto for_each_quad = [&](auto visit) {
    for (int i = threadIdx.y * kWarpSize + threadIdx.x; i < group * quads; i += kThreads)
      visit(i / quads, i % quads, (first_query + i / quads) * parts.count);
  };
  const auto store = [&](int query, int quad, const Partial& whole) {
    const float inverse = FinishSoftmax(OutputOf(op), first_query + query, whole.weights);
    const float4 sum = whole.values;
    reinterpret_cast<float4*>(op.output)[(first_query + query) * quads + quad] = {
        sum.x * inverse, sum.y * inverse, sum.z * inverse, sum.w * inverse};
  };
  auto* part_values = reinterpret_cast<float4*>(parts.values);

  for_each_quad([&](int query, int quad, int64_t first_part) {
    const Partial merged = Merge(
        Teams, [&](int team) { return weights[team][query]; },
        [&](int team) {
          return reinterpret_cast<const float4*>(
              values)[(team * group + query) * (quads + kRowPadding / 4) + quad];
        });
    if (blocks == 1) return store(query, quad, merged);
    part_values[(first_part + blockIdx.x) * quads + quad] = merged.values;
    if (quad == 0) parts.weights[first_part + blockIdx.x] = merged.weights;
  });
  if (blocks == 1 || !ArrivesLast(parts.arrivals + blockIdx.z * gridDim.y + blockIdx.y, blocks))
    return;
  for_each_quad([&](int query, int quad, int64_t first_part) {
    store(query, quad,
          Merge(
              blocks, [&](int part) { return __ldcg(parts.weights + first_part + part); },
              [&](int part) { return __ldcg(part_values + (first_part + part) * quads + quad); }));
  });
}

template <int Units, int Slices, typename Element>
__global__ __launch_bounds__(kThreads) void DecodeAttention(const __grid_constant__ AttentionOp op,
                                                            SplitKv parts) {
  constexpr int kTeams = kWarps / Slices;
  extern __shared__ float4 team_values[];
  __shared__ float2 team_weights[kTeams][kWarpQueries];
  __shared__ uint4 shared_queries[kWarpQueries][4 * Units * Slices];
  AwaitEarlierKernels();
  const AttentionShape& shape = op.shape;
  const int group = shape.heads / shape.kv_heads;
  const int warp = threadIdx.y;
  const int kv_head = blockIdx.y;
  const int token = blockIdx.z;
  const int position = op.batch.positions[token];
  const int first_page = op.FirstSeenFrom(position) / kPageTokens;
  const int pages = position / kPageTokens + 1 - first_page;
  // Enough blocks to fill the device, while each keeps kLeastBlockPages, and more than that if a
  // block would pass kMostBlockPages. The grid is sized for the longest context, so other blocks
  // leave.
  const int wanted = max(min(parts.filling, (pages + kLeastBlockPages - 1) / kLeastBlockPages),
                         (pages + kMostBlockPages - 1) / kMostBlockPages);
  const int blocks = min(gridDim.x, wanted);
  if (blockIdx.x >= blocks) return;

  for (int query = warp; query < group; query += kWarps) {
    auto* narrow = reinterpret_cast<__half*>(shared_queries[query]);
    TransformQuery(op, token, position, kv_head * group + query, kv_head,
                   [&](int i, float x) { narrow[i] = SaturateToHalf(x); });
  }
  // Only the last block reads the token's own page, and the barrier orders these writes before
  // that.
  if (blockIdx.x == blocks - 1 && warp < 2 && op.source != KvSource::kCache)
    CacheHead(op, token, shape.heads + warp * shape.kv_heads + kv_head);
  __syncthreads();

  const int first = SliceStart<Units, Slices>();
  Query queries[2];
  uint4 octets[2][Units] = {};
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const int query = 8 * row + threadIdx.x / 4;
    queries[row] = {token, query, position, query < group};
#pragma unroll
    for (int unit = 0; unit < Units; ++unit) {
      const int octet = first / 8 + 4 * unit + threadIdx.x % 4;
      if (query < group && 8 * octet < shape.head_size)
        octets[row][unit] = shared_queries[query][octet];
    }
  }
  const auto start_of = [&](int share) {
    return first_page + static_cast<int>(int64_t{pages} * share / (blocks * kTeams));
  };
  const int team = warp / Slices;
  const int share = blockIdx.x * kTeams + team;
  OnlineSoftmax<Units> softmax;
  AttendToPages<LanePage<Units, Slices, Element, true>>(
      op, PageTable(op.batch, token), {start_of(share), start_of(share + 1), 1}, kv_head, position,
      queries, octets, softmax);
  auto* values = reinterpret_cast<float*>(team_values);
  softmax.Store(first, shape.head_size, queries,
                [&](const Query& query, float2 weights, bool leader) {
                  if (leader) team_weights[team][query.head] = weights;
                  return QueryResult<>{
                      values + (team * group + query.head) * (shape.head_size + kRowPadding), 1};
                });
  __syncthreads();
  Finish(op, parts, blocks, team_weights, values);
}

}  // namespace

bool FitsDecodeAttention(const AttentionOp& op) {
  return op.batch.longest_run == 1 && op.shape.kv_type != KvType::kF32 && !op.norms_span_heads &&
         op.shape.heads / op.shape.kv_heads <= kWarpQueries &&
         SharedBytes(op.shape) <= kMostSharedBytes;
}

void LaunchDecodeAttention(const Queue& queue, const AttentionOp& op, const SplitKv& parts) {
  const Grid grid{dim3(parts.count, op.shape.kv_heads, op.batch.sequences), dim3(kWarpSize, kWarps),
                  static_cast<size_t>(SharedBytes(op.shape))};
  WithPageType(op.shape, [&]<int Units, int Slices, typename Element> {
    const auto kernel = DecodeAttention<Units, Slices, Element>;
    // With what the kernel declares itself, that may pass the default limit.
    if (Slices > 1)
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kMostSharedBytes);
    Launch(queue, grid, kernel, op, parts);
  });
}

}  // namespace bitsift::gpu
