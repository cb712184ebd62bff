// Sampling, with a block for each row of logits and no sort. Top-k and top-p each find their least
// logit by a radix selection. Weights are summed as integers, so the order of the additions, and
// with it the schedule of the warps, cannot change a draw.

#include "kernels/cuda/sample.h"

#include <algorithm>
#include <cfloat>

#include "kernels/cuda/kv_cache.cuh"
#include "kernels/cuda/reduce.cuh"
#include "kernels/random.h"

namespace bitsift::gpu {
namespace {

constexpr int kThreads = kWarpSize * kWarpSize;  // a warp for each lane
constexpr int kDigitBits = 8;
constexpr int kDigits = 1 << kDigitBits;

// A count, or a probability in units of 2^-40 of the best token's.
using Mass = unsigned long long;

__global__ void RecordTokens(RecordTokensOp op) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= op.batch.tokens) return;
  int32_t token = op.tokens[i];
  if (token < 0) op.tokens[i] = token = max(op.previous[PendingToken(token)].token, 0);
  const int32_t* table = PageTable(op.batch, op.batch.token_sequences[i]);
  op.history[PagedIndex(table, op.batch.positions[i])] = token;
}

// An integer that orders as the logit does. Adding zero makes -0 equal to 0.
__device__ uint32_t RankOf(float logit) {
  const uint32_t bits = __float_as_uint(logit + 0.0f);
  return bits ^ (static_cast<int32_t>(bits) >> 31 | 0x80000000);
}

__device__ float LogitOf(uint32_t rank) {
  return __uint_as_float(rank ^ (~static_cast<int32_t>(rank) >> 31 | 0x80000000));
}

struct Row {
  const float* logits;
  int size;

  // Calls visit(id, logit) for the ids from `first` to `end`, `Stride` apart. Loads are issued in
  // batches, as one block has few threads to hide their latency with.
  template <int Stride, typename Visitor>
  __device__ void Visit(int first, int end, Visitor visit) const {
    constexpr int kBatch = 8;
    int id = first;
#pragma unroll 1
    for (; id + (kBatch - 1) * Stride < end; id += kBatch * Stride) {
      const float* first_logit = logits + id;
      float batch[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) batch[i] = first_logit[i * Stride];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) visit(id + i * Stride, batch[i]);
    }
#pragma unroll 1
    for (; id < end; id += Stride) visit(id, logits[id]);
  }

  // The same for this thread's share of the row.
  template <typename Visitor>
  __device__ void ForEach(Visitor visit) const {
    Visit<kThreads>(threadIdx.x, size, visit);
  }
};

// The lowest id with the highest logit, or kNoToken if a logit is not finite.
__device__ int BestToken(Row row) {
  float best = -INFINITY;
  uint32_t best_id = 0;
  float zero_if_finite = 0;
  row.ForEach([&](int id, float logit) {
    zero_if_finite += logit * 0;
    if (logit > best) best_id = id;
    best = max(best, logit);
  });
  const Mass winner = BlockReduce(Mass{RankOf(best)} << 32 | ~best_id, Max());
  return __syncthreads_and(zero_if_finite == 0) != 0 ? static_cast<int>(~winner) : kNoToken;
}

// Returns the penalized logits, which it writes to `scratch`.
__device__ Row Penalize(const SampleOp& op, int token, const SampleRequest& request, Row row,
                        uint32_t* scratch) {
  // Until then, a word counts its token's uses in the reply, and has this bit for the prompt.
  constexpr uint32_t kInPrompt = 0x80000000;
  for (int id = threadIdx.x; id < row.size; id += kThreads) scratch[id] = 0;
  __syncthreads();
  const int32_t* table = PageTable(op.batch, op.batch.token_sequences[token]);
  for (int position = threadIdx.x; position <= op.batch.positions[token]; position += kThreads) {
    uint32_t* uses = &scratch[op.history[PagedIndex(table, position)]];
    if (position < request.prompt_tokens) {
      atomicOr(uses, kInPrompt);
    } else {
      atomicAdd(uses, 1);
    }
  }
  __syncthreads();

  const SamplingSettings& settings = request.settings;
  row.ForEach([&](int id, float logit) {
    const uint32_t uses = scratch[id];
    if (uses != 0) {
      logit = logit > 0 ? logit / settings.repetition_penalty
                        : __fmul_rn(logit, settings.repetition_penalty);
    }
    if (const uint32_t in_reply = uses & ~kInPrompt; in_reply > 0) {
      logit -= settings.presence_penalty + __fmul_rn(settings.frequency_penalty, in_reply);
    }
    scratch[id] = __float_as_uint(min(max(logit, -FLT_MAX), FLT_MAX));
  });
  __syncthreads();
  return {reinterpret_cast<const float*>(scratch), row.size};
}

// The tokens that are still in the draw, and their weights.
struct Distribution {
  float best;
  float temperature;
  float least_logit = -INFINITY;
  float least_weight = 0;

  __device__ Mass operator()(float logit) const {
    if (logit < least_logit) return 0;
    const float weight = expf((logit - best) / temperature);
    return weight < least_weight ? 0 : __float2ull_rn(weight * 0x1p40f);
  }
};

// Where a running sum over the lanes first exceeds a goal.
struct Crossing {
  int lane;
  Mass before;  // the sum of the lanes before it
};

// The whole warp calls it. The goal must be less than the sum of all lanes.
__device__ Crossing FindCrossing(Mass own, Mass goal) {
  Mass running = own;
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const Mass earlier = __shfl_up_sync(kAllLanes, running, distance);
    if (threadIdx.x % kWarpSize >= distance) running += earlier;
  }
  const int lane = __ffs(__ballot_sync(kAllLanes, running > goal)) - 1;
  return {lane, __shfl_sync(kAllLanes, running - own, lane)};
}

// The mass of each value of a digit. Logits crowd into a few values, so lanes add to separate
// copies; and in two halves, since shared memory has no 64-bit atomic addition of its own.
class Histogram {
 public:
  __device__ void Clear() {
    for (int i = threadIdx.x; i < kDigits * kCopies; i += kThreads) low_[i] = high_[i] = 0;
    __syncthreads();
  }

  __device__ void Add(int digit, Mass mass) {
    const int index = digit * kCopies + threadIdx.x % kCopies;
    const auto low = static_cast<uint32_t>(mass);
    const bool carry = low != 0 && atomicAdd(&low_[index], low) + low < low;
    if (const uint32_t high = (mass >> 32) + carry; high != 0) atomicAdd(&high_[index], high);
  }

  __device__ void Close() {
    __syncthreads();
    for (int digit = threadIdx.x; digit < kDigits; digit += kThreads) {
      Mass mass = 0;
      for (int i = 0; i < kCopies; ++i) {
        const int index = digit * kCopies + (i + digit / 2) % kCopies;  // each lane in its own bank
        mass += Mass{high_[index]} << 32 | low_[index];
      }
      descending_[kDigits - 1 - digit] = mass;
    }
    __syncthreads();
  }

  __device__ Mass Total() const { return WarpReduce(LaneMass(), Sum()); }

  // Going down from the highest digit, the one at which the mass exceeds `goal`. Takes the mass of
  // the digits above it off `goal`.
  __device__ int Find(Mass& goal) const {
    const int lane = threadIdx.x % kWarpSize;
    const Crossing coarse = FindCrossing(LaneMass(), goal);
    const int first = coarse.lane * kLaneDigits;
    const Crossing fine =
        FindCrossing(lane < kLaneDigits ? descending_[first + lane] : 0, goal - coarse.before);
    goal -= coarse.before + fine.before;
    return kDigits - 1 - first - fine.lane;
  }

 private:
  static constexpr int kCopies = 16;
  static constexpr int kLaneDigits = kDigits / kWarpSize;

  __device__ Mass LaneMass() const {
    const int lane = threadIdx.x % kWarpSize;
    Mass mass = 0;
    for (int i = 0; i < kLaneDigits; ++i) {
      mass += descending_[lane * kLaneDigits + (i + lane / 2) % kLaneDigits];
    }
    return mass;
  }

  uint32_t low_[kDigits * kCopies];
  uint32_t high_[kDigits * kCopies];
  Mass descending_[kDigits];
};

// The highest logit such that the logits from it up have a mass of needed(total mass), which is
// from 1 to that total.
template <typename Measure, typename Needed>
__device__ float SelectLogit(Row row, Histogram& histogram, Measure measure, Needed needed) {
  uint32_t rank = 0;
  uint32_t known_bits = 0;
  Mass goal = 0;
#pragma unroll 1
  for (int shift = 32 - kDigitBits; shift >= 0; shift -= kDigitBits) {
    histogram.Clear();
    row.ForEach([&](int, float logit) {
      const uint32_t own = RankOf(logit);
      if ((own & known_bits) == rank) histogram.Add(own >> shift & (kDigits - 1), measure(logit));
    });
    histogram.Close();
    if (known_bits == 0) goal = needed(histogram.Total()) - 1;
    rank |= static_cast<uint32_t>(histogram.Find(goal)) << shift;
    known_bits |= uint32_t{kDigits - 1} << shift;
  }
  return LogitOf(rank);
}

// The first token at which the weights add up to more than `unit` of their total. Each round gives
// every warp a piece of the ids that are left, and keeps the piece that holds that token.
__device__ int Draw(Row row, const Distribution& weigh, float unit) {
  __shared__ Mass of_warps[kWarpSize];
  const int lane = threadIdx.x % kWarpSize;
  const int warp = threadIdx.x / kWarpSize;
  int first = 0;
  Mass goal = 0;
  for (int count = row.size; count > 1;) {
    const int piece = (count + kWarpSize - 1) / kWarpSize;
    Mass mass = 0;
    row.Visit<kWarpSize>(first + warp * piece + lane, first + min((warp + 1) * piece, count),
                         [&](int, float logit) { mass += weigh(logit); });
    mass = WarpReduce(mass, Sum());
    if (lane == 0) of_warps[warp] = mass;
    __syncthreads();
    mass = of_warps[lane];
    __syncthreads();

    if (count == row.size) goal = __umul64hi(WarpReduce(mass, Sum()), unit * 0x1p64f);
    const Crossing crossing = FindCrossing(mass, goal);
    goal -= crossing.before;
    first += crossing.lane * piece;
    count = min(piece, count - crossing.lane * piece);
  }
  return first;
}

__device__ int FilterAndDraw(Row row, float best, const SamplingSettings& settings, int position) {
  __shared__ Histogram histogram;
  Distribution kept{best, settings.temperature};
  if (settings.top_k > 0 && settings.top_k < row.size) {
    kept.least_logit = SelectLogit(
        row, histogram, [](float) { return Mass{1}; },
        [&](Mass) { return static_cast<Mass>(settings.top_k); });
  }
  if (settings.top_p < 1) {
    kept.least_logit = SelectLogit(row, histogram, kept, [&](Mass total) {
      return max(__double2ull_ru(static_cast<double>(total) * settings.top_p), Mass{1});
    });
  }
  kept.least_weight = settings.min_p;
  return Draw(row, kept, RandomUnit(settings.seed, position));
}

__device__ SampleResult SampleRow(const SampleOp& op, int index, uint32_t* scratch) {
  const SampleRequest request = op.requests[index];
  const SamplingSettings& settings = request.settings;
  const Row row{op.logits + int64_t{index} * op.vocabulary, op.vocabulary};
  int token = BestToken(row);
  if (token == kNoToken) return {};

  const float best = row.logits[token];
  float total = 0;
  if (request.want_logprob) {
    row.ForEach([&](int, float logit) { total += expf(logit - best); });
    total = BlockReduce(total, Sum());
  }

  if (request.forced_token != kNoToken) {
    token = request.forced_token;
  } else {
    Row penalized = row;
    if (settings.repetition_penalty != 1 || settings.presence_penalty != 0 ||
        settings.frequency_penalty != 0) {
      penalized = Penalize(op, op.row_tokens[index], request, row, scratch);
      token = BestToken(penalized);
    }
    if (settings.temperature > 0) {
      token = FilterAndDraw(penalized, penalized.logits[token], settings,
                            op.batch.positions[op.row_tokens[index]]);
    }
  }
  return {token, request.want_logprob ? row.logits[token] - best - logf(total) : 0};
}

__global__ __launch_bounds__(kThreads) void Sample(const __grid_constant__ SampleOp op,
                                                   uint32_t* scratch) {
  for (int row = blockIdx.x; row < op.rows; row += gridDim.x) {
    const SampleResult result = SampleRow(op, row, scratch + int64_t{blockIdx.x} * op.vocabulary);
    if (threadIdx.x == 0) op.results[row] = result;
    __syncthreads();
  }
}

}  // namespace

void LaunchRecordTokens(const Queue& queue, const RecordTokensOp& op) {
  RecordTokens<<<CeilDiv(op.batch.tokens, kThreads), kThreads, 0, queue.stream>>>(op);
}

int64_t SampleScratchWords(const Queue& queue, const Limits& limits) {
  return int64_t{std::min(limits.sample_rows, queue.multiprocessors)} * limits.vocabulary;
}

void LaunchSample(const Queue& queue, const SampleOp& op, uint32_t* scratch) {
  Sample<<<std::min(op.rows, queue.multiprocessors), kThreads, 0, queue.stream>>>(op, scratch);
}

}  // namespace bitsift::gpu
