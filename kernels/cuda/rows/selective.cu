// RescoreOp is two kernels, each of which spreads a token over many blocks. The first rescores a
// few leading rows, whose k-th best logit is at most the k-th best of all. The second rescores
// every row whose error bound reaches that threshold.

#include "kernels/cuda/rows/selective.h"

#include <algorithm>
#include <cfloat>
#include <utility>

#include "kernels/cuda/linear/leaders.cuh"
#include "kernels/cuda/linear/linear.h"
#include "kernels/cuda/rows/row_output.cuh"
#include "kernels/quant/dither.h"

namespace bitsift::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kBlocksForAMultiprocessor = 4;
constexpr int kBuckets = kLeaderBuckets;
static_assert(kMaxRescoredTopK <= kBuckets && kBuckets == 2 * kWarpSize);
// A smaller head is dealt row by row, since runs would leave its buckets uneven.
constexpr int kLeastRowsForRuns = 4 * kLeaderRun * kBuckets;
// The blocks of the first kernel that sum the inputs, while the others find the leaders.
constexpr int kSummingBlocks = 16;
constexpr int kBlockStrips = kThreads / kStripRows;
// A lane's words hold two rows, so a row cannot be read alone.
constexpr int kRowsReadTogether = 2;

// Of some inputs: their squares, and their products with DitherOf their columns.
struct alignas(8) InputSums {
  float squares;
  float dither;
};

constexpr ScratchArray<InputSums> kGroupSums{{"sums of the head's inputs"}};  // [tokens][groups]
constexpr ScratchArray<LeaderKey> kPickedLeaders{{"the head's leaders", true}};

// The matrix that the scan read, and what bounds the scan's error.
struct Scanned {
  __device__ int groups() const { return matrix.scale_layout.groups; }
  __device__ InputSums* SumsOf(int64_t token) const { return group_sums + token * groups(); }

  PackedMatrix matrix;
  InputSums* group_sums;
  float largest_scale;
  float error_bound;
  bool is_dithered;
  LeaderKey* leaders;  // as Gemm::leaders, if the scan picked them
};

// The products of some rows with a token. A row is spread over the warps, so that its weights
// arrive in one trip to memory for each 4,096 columns.
template <int MostRows>
struct RowProducts {
  __device__ static int PartsOf(const PackedMatrix& matrix) {
    return min((matrix.tiles + kWarpTiles - 1) / kWarpTiles, kWarps);
  }

  // The whole block calls it.
  template <typename Decoder, typename RowAt>
  __device__ void Compute(const PackedMatrix& matrix, const uint4* octets, int count,
                          RowAt row_of) {
    const int parts = PartsOf(matrix);
#pragma unroll 1
    for (int i = threadIdx.x / kWarpSize; i < count * parts; i += kWarps) {
      const float term =
          PartialProduct<Decoder>(matrix, octets, row_of(i / parts), i % parts, parts);
      if (threadIdx.x % kWarpSize == 0) terms[i] = term;
    }
    __syncthreads();
  }

  __device__ float Of(const PackedMatrix& matrix, int index) const {
    const int parts = PartsOf(matrix);
    float product = 0;
#pragma unroll 1
    for (int part = 0; part < parts; ++part) product += terms[index * parts + part];
    return product;
  }

  float terms[MostRows * kWarps];
};

// A warp takes a group, and is warp `first` of those that do.
template <typename Operand>
__device__ void SumGroups(const Scanned& scanned, const uint4* octets, int first, InputSums* sums) {
  const int lane = threadIdx.x % kWarpSize;
  const int columns = scanned.matrix.tiles * kTileColumns;
  const int group_size = min(scanned.matrix.scale_layout.format.group_size, int64_t{columns});
#pragma unroll 1
  for (int group = first; group < scanned.groups(); group += kSummingBlocks * kWarps) {
    InputSums own = {0, 0};
    const int end = min((group + 1) * group_size, columns);
#pragma unroll 1
    for (int column = group * group_size + lane; column < end; column += kWarpSize) {
      const float input = Widen<Operand>(reinterpret_cast<const uint16_t*>(octets)[column]).x;
      own.squares += input * input;
      if (scanned.is_dithered) own.dither += input * DitherOf(column);
    }
    own = {WarpReduce(own.squares, Sum()), WarpReduce(own.dither, Sum())};
    if (lane == 0) sums[group] = own;
  }
}

// Leaves the bucket empty for the next scan. The whole block calls it.
__device__ LeaderKey TakeLeader(LeaderKey& bucket) {
  const LeaderKey key = bucket;
  __syncthreads();
  if (threadIdx.x == 0) bucket = 0;
  return key;
}

// For a scan that did not pick the leaders. The whole block calls it.
__device__ LeaderKey FindLeader(const float* logits, int rows, int bucket) {
  constexpr int kBatch = 10;  // loads that overlap: all of a thread's, up to 163,840 rows
  static_assert(kLeaderRun == 1 << 5);
  const int run_bits = rows >= kLeastRowsForRuns ? 5 : 0;
  const int run = threadIdx.x >> run_bits;
  const int own = ((run * kBuckets + bucket - run) << run_bits) + threadIdx.x;
  float best = -FLT_MAX;
  int best_row = -1;
#pragma unroll 1
  for (int first = own; first < rows; first += kBatch * kThreads * kBuckets) {
    float batch[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int row = first + i * kThreads * kBuckets;
      batch[i] = row < rows ? logits[row] : -INFINITY;
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      // A NaN never leads. It contends whatever the threshold.
      if (batch[i] >= best) best_row = first + i * kThreads * kBuckets;
      best = fmaxf(best, batch[i]);
    }
  }
  return BlockReduce(KeyOf(best, best_row), Max());
}

// The grid is [kBuckets + kSummingBlocks][tokens].
template <typename Decoder>
__global__ __launch_bounds__(kThreads, kBlocksForAMultiprocessor) void RescoreLeaders(
    const __grid_constant__ RescoreOp op, const __grid_constant__ PackedMatrix matrix,
    const __grid_constant__ Scanned scanned, Operands operands) {
  __shared__ RowProducts<1> products;
  const int64_t token = blockIdx.y;
  const uint4* octets = OperandOctets(operands, matrix, token);
  AwaitEarlierKernels();
  if (blockIdx.x >= kBuckets) {
    const int warp = (blockIdx.x - kBuckets) * kWarps + threadIdx.x / kWarpSize;
    return SumGroups<typename Decoder::Operand>(scanned, octets, warp, scanned.SumsOf(token));
  }
  float* logits = op.linear.output + token * matrix.rows;
  const int row =
      RowOf(scanned.leaders != nullptr ? TakeLeader(scanned.leaders[token * kBuckets + blockIdx.x])
                                       : FindLeader(logits, matrix.rows, blockIdx.x));
  products.Compute<Decoder>(matrix, octets, row >= 0 ? 1 : 0, [&](int) { return row; });
  if (threadIdx.x != 0) return;
  float logit = -INFINITY;
  // The logit is replaced so that the rows that set the threshold reach it, whatever their bounds.
  if (row >= 0)
    logits[row] = logit = RowOutput(op.linear, operands, token, row, products.Of(matrix, 0));
  op.scratch[token * kBuckets + blockIdx.x] = logit;
}

// The logit of this rank, counted from 1, among a token's leaders. The whole warp calls it.
__device__ float FindThreshold(const float* leaders, int rank) {
  const int lane = threadIdx.x % kWarpSize;
  const float2 logits = {leaders[lane], leaders[lane + kWarpSize]};
  const uint32_t first = RankOf(logits.x);
  const uint32_t second = RankOf(logits.y);
  uint32_t own = max(first, second);
  uint32_t next = min(first, second);
#pragma unroll 1
  for (;; --rank) {
    const uint32_t best = __reduce_max_sync(kAllLanes, own);
    const int winner = __ffs(__ballot_sync(kAllLanes, own == best)) - 1;
    if (rank <= 1) return __shfl_sync(kAllLanes, own == first ? logits.x : logits.y, winner);
    if (lane == winner) own = std::exchange(next, 0);
  }
}

// What a row's margin would be with the largest scale in every group, before its factor. The whole
// warp calls it.
__device__ float WidestMargin(const Scanned& scanned, const InputSums* groups) {
  InputSums own = {0, 0};
#pragma unroll 4
  for (int group = threadIdx.x % kWarpSize; group < scanned.groups(); group += kWarpSize) {
    const InputSums sums = groups[group];
    own = {own.squares + sums.squares, own.dither + fabsf(sums.dither)};
  }
  return scanned.largest_scale * (WarpReduce(own.dither, Sum()) +
                                  scanned.error_bound * sqrtf(WarpReduce(own.squares, Sum())));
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

// A thread's row, and what the scan made of it. Each half of a warp has a strip.
struct Candidate {
  // Written so that a NaN contends, and reaches the output. A dither's margin may be negative.
  __device__ bool Reaches(float threshold, float margin) const {
    return coarse != -INFINITY && !(coarse < threshold && coarse + margin < threshold);
  }

  int row;
  float coarse;
  float factor;  // of its scales, in units of logits
};

// Whether the row could reach the threshold. The whole warp calls it.
__device__ bool Contends(const Scanned& scanned, const InputSums* groups, Candidate own,
                         float threshold, float widest_margin) {
  // Most strips fall short even with the largest scale in every group, and need not read theirs.
  const unsigned hopeful =
      __ballot_sync(kAllLanes, own.Reaches(threshold, fabsf(own.factor) * widest_margin));
  bool contends = false;
#pragma unroll 1
  for (int first_lane = 0; first_lane < kWarpSize; first_lane += kStripRows) {
    if ((hopeful >> first_lane) % (1U << kStripRows) == 0) continue;
    const int strip = __shfl_sync(kAllLanes, own.row, first_lane) / kStripRows;
    const InputSums sums = WeighByScales(scanned.matrix, strip, groups);
    const float margin =
        own.factor * sums.dither + fabsf(own.factor) * scanned.error_bound * sqrtf(sums.squares);
    if (own.row / kStripRows == strip) contends = own.Reaches(threshold, margin);
  }
  return contends;
}

// The grid is [strips / kBlockStrips][tokens], and a thread has a row. The block lists those of its
// rows that contend, and rescores them together.
template <typename Decoder>
__global__ __launch_bounds__(kThreads, kBlocksForAMultiprocessor) void RescoreContenders(
    const __grid_constant__ RescoreOp op, const __grid_constant__ PackedMatrix matrix,
    const __grid_constant__ Scanned scanned, Operands operands) {
  __shared__ RowProducts<kThreads> products;
  __shared__ int contenders[kThreads];
  __shared__ int count;
  __shared__ float threshold;
  __shared__ float widest_margin;
  const int64_t token = blockIdx.y;
  // Frequent tokens have neighbouring ids, so neighbouring strips go to different blocks.
  const int strip = blockIdx.x + threadIdx.x / kStripRows * gridDim.x;
  const int row = strip * kStripRows + threadIdx.x % kStripRows;
  const float row_factor = row < matrix.rows ? scanned.matrix.factors[row] : 0;
  if (threadIdx.x == 0) count = 0;
  AwaitEarlierKernels();

  float* logits = op.linear.output + token * matrix.rows;
  const Candidate own{row, row < matrix.rows ? logits[row] : -INFINITY,
                      operands.scales[token] * op.linear.scale * row_factor};
  const InputSums* groups = scanned.SumsOf(token);
  if (threadIdx.x / kWarpSize == 0)
    threshold = FindThreshold(op.scratch + token * kBuckets, TopKOf(op.requests[token].settings));
  if (threadIdx.x / kWarpSize == 1) widest_margin = WidestMargin(scanned, groups);
  __syncthreads();

  const bool contends = Contends(scanned, groups, own, threshold, widest_margin);
  const int place = contends ? atomicAdd(&count, 1) : 0;
  if (contends) contenders[place] = row;
  if (!contends && own.coarse != -INFINITY) logits[row] = -INFINITY;
  if (__syncthreads_or(contends) == 0) return;

  products.Compute<Decoder>(matrix, OperandOctets(operands, matrix, token), count,
                            [&](int index) { return contenders[index]; });
  if (contends)
    logits[row] = RowOutput(op.linear, operands, token, row, products.Of(matrix, place));
  if (threadIdx.x == 0) atomicAdd(op.rows_read, kRowsReadTogether * count);
}

void LaunchRescoring(const Device& device, const RescoreOp& op, LeaderKey* leaders) {
  const Queue& queue = device.queue;
  const Operands operands = QueueOperands(device, op.linear);
  const PackedMatrix& matrix = PackedWeights::Of(op.linear.weights[0]);
  const int tokens = op.linear.tokens;
  const bool is_dithered = op.copy != nullptr;
  const Scanned scanned{PackedWeights::Of(op.scanned()),
                        device.scratch[kGroupSums].data(),
                        is_dithered ? 1 : matrix.largest_scale,
                        op.error_bound(),
                        is_dithered,
                        leaders};
  const Codec codec = op.linear.weights[0]->format().codec;
  CHECK(InfoOf(codec).bits >= kLeastRescoredBits);
  WithDecoder(codec, Precision::kFull, [&]<typename Decoder>(Decoder) {
    if constexpr (Decoder::kBits >= kLeastRescoredBits) {
      Launch(queue, {dim3(kBuckets + kSummingBlocks, tokens), kThreads}, RescoreLeaders<Decoder>,
             op, matrix, scanned, operands);
      Launch(queue, {dim3(CeilDiv(matrix.strips, kBlockStrips), tokens), kThreads},
             RescoreContenders<Decoder>, op, matrix, scanned, operands);
    }
  });
}

constexpr int kChosenRowsThreads = 128;
constexpr int kChosenRowsWarps = kChosenRowsThreads / kWarpSize;

__global__ void FillWithMinusInfinity(float* values, int64_t count) {
  AwaitEarlierKernels();
  for (int64_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x)
    values[i] = -INFINITY;
}

// A warp takes a row for a token. The grid is [rows][tokens].
template <typename Decoder>
__global__ void ChosenRows(const __grid_constant__ ChosenRowsOp op, PackedMatrix matrix,
                           Operands operands, int first) {
  AwaitEarlierKernels();
  const int64_t token = first + blockIdx.y;
  const int place = op.starts[token] + blockIdx.x * kChosenRowsWarps + threadIdx.x / kWarpSize;
  if (place >= op.starts[token + 1]) return;
  const int row = op.rows[place];
  const float product =
      PartialProduct<Decoder>(matrix, OperandOctets(operands, matrix, token), row, 0, 1);
  if (threadIdx.x % kWarpSize == 0)
    op.linear.output[token * matrix.rows + row] =
        RowOutput(op.linear, operands, token, row, product);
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
    const int blocks = BlocksFor(queue, CeilDiv(outputs, 4 * kChosenRowsThreads));
    Launch(queue, {dim3(blocks), kChosenRowsThreads}, FillWithMinusInfinity, linear.output,
           outputs);
    if (op.most_rows == 0) return;
    ForEachPrecision(linear.weights[0]->format().codec, linear.tokens, linear.coarse_tokens,
                     [&]<typename Decoder>(Decoder, int first, int count) {
                       const dim3 grid(CeilDiv(op.most_rows, kChosenRowsWarps), count);
                       Launch(queue, {grid, kChosenRowsThreads}, ChosenRows<Decoder>, op,
                              PackedWeights::Of(linear.weights[0]), operands, first);
                     });
  });
}

template <>
void Plan(const Device& device, const RescoreOp& op, ScratchSizes& sizes) {
  Plan(device, op.linear, sizes);
  sizes.Need(kGroupSums,
             op.linear.tokens * RoundUp(op.linear.columns(), kTileColumns) / kGroupQuantum);
  sizes.Need(kPickedLeaders, kMostSmallBatchTokens * kBuckets);
}

template <>
void Run(Device& device, const RescoreOp& op) {
  device.Enqueue(op.linear.tokens, "rescoring",
                 [&](const Queue& /*queue*/) { LaunchRescoring(device, op, nullptr); });
}

bool CanPickLeaders(const Device& device, const LinearOp& scan, const RescoreOp& rescore) {
  if (scan != rescore.Scan() || scan.output_width() < kLeastRowsForRuns) return false;
  const std::optional<Gemm> gemm = AsOneGemm(device, scan);
  return gemm && gemm->choice.kernel == GemmKernel::kSmallBatch;
}

void RunPickingLeaders(Device& device, const LinearOp& scan, const RescoreOp& rescore) {
  device.Enqueue(scan.tokens, "rescoring", [&](const Queue& /*queue*/) {
    Gemm gemm = *AsOneGemm(device, scan);
    gemm.leaders = device.scratch[kPickedLeaders].data();
    LaunchFused(device, gemm);
    LaunchRescoring(device, rescore, gemm.leaders);
  });
}

}  // namespace bitsift::gpu
