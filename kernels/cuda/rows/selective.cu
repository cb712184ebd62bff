// RescoreOp is two kernels, each of which spreads a token over many blocks. The first rescores a
// few leading rows, whose k-th best logit is at most the k-th best of all. The second rescores
// every row whose error bound reaches that threshold.

#include <algorithm>

#include "kernels/cuda/linear/linear.h"
#include "kernels/cuda/rows/row_output.cuh"
#include "kernels/quant/dither.h"

namespace bitsift::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarpSize;
// Rows fall into buckets by their index, modulo this. Each bucket's best row is a leader.
constexpr int kBuckets = kRescoreScratch;
static_assert(kMaxRescoredTopK <= kBuckets && kBuckets <= kThreads);
// A lane's words hold two rows, so a row cannot be read alone.
constexpr int kRowsReadTogether = 2;

// The grid is [kBuckets][tokens].
template <typename Decoder>
__global__ __launch_bounds__(kThreads) void RescoreLeaders(const __grid_constant__ RescoreOp op,
                                                           PackedMatrix matrix, Operands operands) {
  const int64_t token = blockIdx.y;
  float* logits = op.linear.output + token * matrix.rows;
  unsigned long long best = 0;  // a logit's rank, above its row
  for (int row = blockIdx.x + threadIdx.x * kBuckets; row < matrix.rows;
       row += kThreads * kBuckets) {
    const float logit = logits[row];
    if (logit != -INFINITY) best = max(best, RankOf(logit) * (1ULL << 32) + row);
  }
  best = BlockReduce(best, Max());
  if (threadIdx.x >= kWarpSize) return;
  const auto row = static_cast<uint32_t>(best);
  const float logit =
      best != 0 ? RowOutput<Decoder>(op.linear, matrix, operands, token, row) : -INFINITY;
  if (threadIdx.x != 0) return;
  op.scratch[token * kBuckets + blockIdx.x] = logit;
  // So the rows that set the threshold reach it, whatever their bounds.
  if (best != 0) logits[row] = logit;
}

// Writes the logit of this rank, counted from 1, among a token's leaders.
__device__ void FindThreshold(const float* leaders, int rank, float& threshold) {
  if (threadIdx.x >= kBuckets) return;
  const uint32_t own = RankOf(leaders[threadIdx.x]);
  int better = 0;
  for (int i = 0; i < kBuckets; ++i) {
    const uint32_t other = RankOf(leaders[i]);
    better += other > own || (other == own && i < threadIdx.x) ? 1 : 0;
  }
  if (better == rank - 1) threshold = leaders[threadIdx.x];
}

// The matrix that the scan read, and what bounds the scan's error.
struct Scanned {
  PackedMatrix matrix;
  float largest_scale;
  float error_bound;
  bool is_dithered;
};

// Of some inputs: their squares, and their products with DitherOf their columns.
struct InputSums {
  float squares;
  float dither;
};

// Writes the sums of each group. Returns those of all groups, with each dither's magnitude.
template <typename Operand>
__device__ InputSums SumGroups(const Scanned& scanned, const uint4* octets, InputSums* groups) {
  const PackedMatrix& matrix = scanned.matrix;
  InputSums total = {0, 0};
  const int group_octets = matrix.scale_layout.format.group_size / kOctet;
  const int all_octets = matrix.tiles * (kTileColumns / kOctet);
  for (int group = threadIdx.x; group < matrix.scale_layout.groups; group += kThreads) {
    InputSums sums = {0, 0};
    for (int i = group * group_octets; i < min((group + 1) * group_octets, all_octets); ++i) {
      float inputs[kOctet];
      WidenOctet<Operand>(octets[i], inputs);
#pragma unroll
      for (const float input : inputs) sums.squares += input * input;
      if (!scanned.is_dithered) continue;
#pragma unroll
      for (int j = 0; j < kOctet; ++j) sums.dither += inputs[j] * DitherOf(i * kOctet + j);
    }
    groups[group] = sums;
    total.squares += sums.squares;
    total.dither += fabsf(sums.dither);
  }
  return {BlockReduce(total.squares, Sum()), BlockReduce(total.dither, Sum())};
}

// For row `lane % kStripRows` of a strip: the sums with each input times its group's scale.
__device__ InputSums WeighByScales(const PackedMatrix& matrix, int strip, const InputSums* groups) {
  const int lane = threadIdx.x % kWarpSize;
  // A word has the scales of rows g and g + 8, so the warp loads four groups at a time.
  const auto* words = reinterpret_cast<const Pair*>(ScalePackOf(matrix, strip));
  float2 squares = {0, 0};
  float2 dithers = {0, 0};
#pragma unroll 8
  for (int word = lane; word < matrix.scale_layout.groups * kHalfStrip; word += kWarpSize) {
    const float2 scales = Widen<__half>(words[word]);
    const InputSums group = groups[word / kHalfStrip];
    squares.x += scales.x * scales.x * group.squares;
    squares.y += scales.y * scales.y * group.squares;
    dithers.x += scales.x * group.dither;
    dithers.y += scales.y * group.dither;
  }
  const auto total = [&](float2 sums) {
#pragma unroll
    for (int distance = kHalfStrip; distance < kWarpSize; distance *= 2) {
      sums.x += __shfl_xor_sync(kAllLanes, sums.x, distance);
      sums.y += __shfl_xor_sync(kAllLanes, sums.y, distance);
    }
    return lane % kStripRows < kHalfStrip ? sums.x : sums.y;
  };
  return {total(squares), total(dithers)};
}

// The grid is [any][tokens]. Warps take turns with the strips.
template <typename Decoder>
__global__ __launch_bounds__(kThreads) void RescoreContenders(const __grid_constant__ RescoreOp op,
                                                              PackedMatrix matrix, Scanned scanned,
                                                              Operands operands) {
  __shared__ InputSums groups[kMaxRescoredColumns / kGroupQuantum];
  __shared__ float threshold;
  const int64_t token = blockIdx.y;
  FindThreshold(op.scratch + token * kBuckets, TopKOf(op.requests[token].settings), threshold);
  const InputSums all =
      SumGroups<typename Decoder::Operand>(scanned, OperandOctets(operands, matrix, token), groups);
  __syncthreads();

  const int lane = threadIdx.x % kWarpSize;
  const float unit = operands.scales[token] * op.linear.scale;
  const float widest_margin =
      scanned.largest_scale * (all.dither + scanned.error_bound * sqrtf(all.squares));
  float* logits = op.linear.output + token * matrix.rows;
  // Frequent tokens have neighbouring ids, so neighbouring strips go to different blocks.
  for (int strip = blockIdx.x + threadIdx.x / kWarpSize * gridDim.x; strip < matrix.strips;
       strip += kWarps * gridDim.x) {
    const int row = strip * kStripRows + lane % kStripRows;
    const bool is_own = lane < kStripRows && row < matrix.rows;
    const float coarse = is_own ? logits[row] : -INFINITY;
    const float factor = unit * scanned.matrix.factors[row];
    const auto reaching = [&](float margin) {
      // Written so that a NaN contends, and reaches the output. A dither's margin may be negative.
      const bool is_out = coarse < threshold && coarse + margin < threshold;
      return __ballot_sync(kAllLanes, coarse != -INFINITY && !is_out);
    };
    // Most strips fall short even with the largest scale in every group, and need not read theirs.
    unsigned contenders = reaching(fabsf(factor) * widest_margin);
    if (contenders != 0) {
      const InputSums sums = WeighByScales(scanned.matrix, strip, groups);
      contenders = reaching(factor * sums.dither +
                            fabsf(factor) * scanned.error_bound * sqrtf(sums.squares));
    }
    float logit = -INFINITY;
    for (unsigned rest = contenders; rest != 0; rest &= rest - 1) {
      const int owner = __ffs(rest) - 1;
      const float output =
          RowOutput<Decoder>(op.linear, matrix, operands, token, strip * kStripRows + owner);
      if (lane == owner) logit = output;
    }
    if (is_own) logits[row] = logit;
    if (lane == 0 && contenders != 0)
      atomicAdd(op.rows_read, kRowsReadTogether * __popc(contenders));
  }
}

constexpr int kChosenRowsThreads = 128;
constexpr int kChosenRowsWarps = kChosenRowsThreads / kWarpSize;

__global__ void FillWithMinusInfinity(float* values, int64_t count) {
  for (int64_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x)
    values[i] = -INFINITY;
}

// A warp takes a row for a token. The grid is [rows][tokens].
template <typename Decoder>
__global__ void ChosenRows(const __grid_constant__ ChosenRowsOp op, PackedMatrix matrix,
                           Operands operands, int first) {
  const int64_t token = first + blockIdx.y;
  const int place = op.starts[token] + blockIdx.x * kChosenRowsWarps + threadIdx.x / kWarpSize;
  if (place >= op.starts[token + 1]) return;
  const int row = op.rows[place];
  const float output = RowOutput<Decoder>(op.linear, matrix, operands, token, row);
  if (threadIdx.x % kWarpSize == 0) op.linear.output[token * matrix.rows + row] = output;
}

}  // namespace

template <>
void Plan(const Device& device, const ChosenRowsOp& op, ScratchSizes& sizes) {
  Plan(device, op.linear, sizes);
}

template <>
void Run(Device& device, const ChosenRowsOp& op) {
  device.Enqueue(op.linear.tokens, "starting a GEMM", [&](const Queue& queue) {
    const Operands operands = QueueOperands(device, op.linear);
    const LinearOp& linear = op.linear;
    const int64_t outputs = linear.tokens * linear.output_width();
    FillWithMinusInfinity<<<BlocksFor(queue, CeilDiv(outputs, 4 * kChosenRowsThreads)),
                            kChosenRowsThreads, 0, queue.stream>>>(linear.output, outputs);
    if (op.most_rows == 0) return;
    ForEachPrecision(linear.weights[0]->format().codec, linear.tokens, linear.coarse_tokens,
                     [&]<typename Decoder>(Decoder, int first, int count) {
                       ChosenRows<Decoder><<<dim3(CeilDiv(op.most_rows, kChosenRowsWarps), count),
                                             kChosenRowsThreads, 0, queue.stream>>>(
                           op, PackedWeights::Of(linear.weights[0]), operands, first);
                     });
  });
}

template <>
void Plan(const Device& device, const RescoreOp& op, ScratchSizes& sizes) {
  Plan(device, op.linear, sizes);
}

template <>
void Run(Device& device, const RescoreOp& op) {
  device.Enqueue(op.linear.tokens, "rescoring", [&](const Queue& queue) {
    const Operands operands = QueueOperands(device, op.linear);
    constexpr int kBlocksForAMultiprocessor = 4;
    const PackedMatrix& matrix = PackedWeights::Of(op.linear.weights[0]);
    const int tokens = op.linear.tokens;
    const bool is_dithered = op.copy != nullptr;
    const Scanned scanned{PackedWeights::Of(op.scanned()), is_dithered ? 1 : matrix.largest_scale,
                          op.error_bound(), is_dithered};
    const int blocks = std::min<int>(CeilDiv(matrix.strips, kWarps),
                                     kBlocksForAMultiprocessor * queue.multiprocessors);
    const Codec codec = op.linear.weights[0]->format().codec;
    CHECK(InfoOf(codec).bits >= kLeastRescoredBits);
    WithDecoder(codec, Precision::kFull, [&]<typename Decoder>(Decoder) {
      if constexpr (Decoder::kBits >= kLeastRescoredBits) {
        RescoreLeaders<Decoder>
            <<<dim3(kBuckets, tokens), kThreads, 0, queue.stream>>>(op, matrix, operands);
        RescoreContenders<Decoder>
            <<<dim3(blocks, tokens), kThreads, 0, queue.stream>>>(op, matrix, scanned, operands);
      }
    });
  });
}

}  // namespace bitsift::gpu
