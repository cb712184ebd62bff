// Sampling, with a block for each row of logits and no sort. Top-k and top-p each find their least
// logit by a radix selection. Weights are summed as integers, so the order of the additions, and
// with it the schedule of the warps, cannot change a draw.

#include <algorithm>
#include <cfloat>
#include <string>

#include "kernels/cuda/attention/kv_cache.cuh"
#include "kernels/cuda/logits/selection.cuh"
#include "kernels/cuda/runtime/device.h"
#include "kernels/random.h"

namespace bitsift::gpu {
namespace {

using namespace selection;

// Up to here, the weights of a row add up within 64 bits.
constexpr int kMaxVocabulary = 1 << 23;

constexpr ScratchArray<uint32_t> kPenalizedLogits{{"penalized logits"}};  // [blocks][vocabulary]

__global__ void RecordTokens(RecordTokensOp op) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= op.batch.tokens) return;
  int32_t token = op.tokens[i];
  if (token < 0) op.tokens[i] = token = max(op.previous[PendingToken(token)].token, 0);
  const int32_t* table = PageTable(op.batch, op.batch.token_sequences[i]);
  op.history[PagedIndex(table, op.batch.positions[i])] = token;
}

// The lowest id with the highest logit, or kNoToken if that is not finite or a logit is NaN.
__device__ int BestToken(Row row) {
  float best = -INFINITY;
  uint32_t best_id = 0;
  bool usable = true;
  row.ForEach([&](int id, float logit) {
    usable = usable && logit < INFINITY;
    if (logit > best) best_id = id;
    best = max(best, logit);
  });
  const Mass winner = BlockReduce(Mass{RankOf(best)} << 32 | ~best_id, Max());
  usable = usable && winner >> 32 != RankOf(-INFINITY);
  return __syncthreads_and(usable) != 0 ? static_cast<int>(~winner) : kNoToken;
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
    const bool allowed = logit != -INFINITY;
    const uint32_t uses = scratch[id];
    if (uses != 0) {
      logit = logit > 0 ? logit / settings.repetition_penalty
                        : __fmul_rn(logit, settings.repetition_penalty);
    }
    if (const uint32_t in_reply = uses & ~kInPrompt; in_reply > 0) {
      logit -= settings.presence_penalty + __fmul_rn(settings.frequency_penalty, in_reply);
    }
    scratch[id] = __float_as_uint(allowed ? min(max(logit, -FLT_MAX), FLT_MAX) : -INFINITY);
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

template <>
void Plan(const Device& /*device*/, const RecordTokensOp& /*op*/, ScratchSizes& /*sizes*/) {}

template <>
void Run(Device& device, const RecordTokensOp& op) {
  device.Enqueue(op.batch.tokens, "recording tokens", [&](const Queue& queue) {
    RecordTokens<<<CeilDiv(op.batch.tokens, kThreads), kThreads, 0, queue.stream>>>(op);
  });
}

template <>
void Plan(const Device& device, const SampleOp& op, ScratchSizes& sizes) {
  if (op.vocabulary > kMaxVocabulary) {
    sizes.Refuse(absl::InvalidArgumentError("a vocabulary on the GPU has at most " +
                                            std::to_string(kMaxVocabulary) + " tokens, got " +
                                            std::to_string(op.vocabulary)));
  }
  sizes.Need(kPenalizedLogits,
             int64_t{std::min(op.rows, device.queue.multiprocessors)} * op.vocabulary);
}

template <>
void Run(Device& device, const SampleOp& op) {
  device.Enqueue(op.rows, "starting to sample", [&](const Queue& queue) {
    Sample<<<std::min(op.rows, queue.multiprocessors), kThreads, 0, queue.stream>>>(
        op, device.scratch[kPenalizedLogits].data());
  });
}

}  // namespace bitsift::gpu
