// Sampling in passes over a padded copy of the logits, with no sort.

#include "kernels/cpu/vector/entries.h"
#include "kernels/cpu/vector/math.h"
#include "kernels/host_backend.h"
#include "kernels/random.h"

namespace bitsift::cpu::BITSIFT_ISA {
namespace {

// The sum of term(vector) over one stretch of kScratchQuantum values.
float StretchSum(const float* values, const auto& term) {
  Floats sums{};
#pragma GCC unroll 16
  for (int i = 0; i < kScratchQuantum; i += kLanes) sums += term(Load(values + i));
  return SumOfLanes(sums);
}

// Stretches are added in double, where a long tail of small terms is not lost.
double Sum(const float* values, int count, const auto& term) {
  double sum = 0;
  for (int i = 0; i < count; i += kScratchQuantum) sum += StretchSum(values + i, term);
  return sum;
}

float Largest(const float* values, int count) {
  Strip bests = {Load(values), Load(values)};
  for (int i = 0; i < count; i += kStrip) {
    bests = {Max(bests[0], Load(values + i)), Max(bests[1], Load(values + i + kLanes))};
  }
  return MaxOfLanes(Max(bests[0], bests[1]));
}

int32_t IndexOf(const float* values, float wanted) {
  int index = 0;
  while (MaxOfLanes((Load(values + index) == wanted) & 1) == 0) index += kLanes;
  while (values[index] != wanted) ++index;
  return index;
}

// Pads with minus infinity, and says whether no logit is NaN or plus infinity.
bool CopyLogits(const float* logits, int vocabulary, int padded, float* copy) {
  Ints usable = Splat(1);
  for (int i = 0; i < padded; i += kLanes) {
    const Floats values = LoadUpTo(logits + i, vocabulary - i, kMinusInfinity);
    usable &= values < -kMinusInfinity;
    Store(values, copy + i);
  }
  return SumOfLanes(usable) == kLanes;
}

// Assigning from the untouched logits counts a token once, however often it occurs.
void Penalize(const SampleOp& op, int row, const float* logits, float* copy) {
  const SampleRequest& request = op.requests[row];
  const SamplingSettings& settings = request.settings;
  if (settings.repetition_penalty == 1 && settings.presence_penalty == 0 &&
      settings.frequency_penalty == 0)
    return;
  const int sequence = op.batch.token_sequences[op.row_tokens[row]];
  const int last = op.batch.positions[op.row_tokens[row]];
  for (int position = 0; position <= last; ++position) {
    const int32_t id = op.history[SlotOf(op.batch, sequence, position)];
    copy[id] = logits[id] > 0 ? logits[id] / settings.repetition_penalty
                              : logits[id] * settings.repetition_penalty;
    if (position >= request.prompt_tokens) copy[id] -= settings.presence_penalty;
  }
  for (int position = request.prompt_tokens; position <= last; ++position) {
    copy[op.history[SlotOf(op.batch, sequence, position)]] -= settings.frequency_penalty;
  }
}

// Integers in the order of the floats whose bits they come from, and back.
int32_t Ordered(int32_t bits) { return bits < 0 ? bits ^ INT32_MAX : bits; }

// The greatest threshold from `least` to `most` at which the values that reach it measure up to
// `target`, by bisection over all floats.
float Threshold(const float* values, int count, float least, float most, double target,
                const auto& measure) {
  const auto to_float = [](int64_t key) { return __builtin_bit_cast(float, Ordered(key)); };
  int64_t low = Ordered(__builtin_bit_cast(int32_t, least));
  int64_t high = Ordered(__builtin_bit_cast(int32_t, most));
  while (low < high) {
    const int64_t middle = high - (high - low) / 2;
    const float threshold = to_float(middle);
    const auto kept = [&](Floats some) { return some >= threshold ? measure(some) : Floats{}; };
    if (Sum(values, count, kept) >= target) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  return to_float(low);
}

// Overwrites the logits with their weights.
int32_t Draw(const SamplingSettings& settings, float draw, float* weights, int count) {
  const float best = Largest(weights, count);
  if (!__builtin_isfinite(best)) return kNoToken;  // no token is allowed, or a penalty overflowed
  if (settings.temperature == 0) return IndexOf(weights, best);
  // Found among the logits: at a high temperature, different ones have the same weight.
  const auto one = [](Floats) { return Splat(1.0F); };
  const float least_logit =
      settings.top_k > 0 ? Threshold(weights, count, kMinusInfinity, best, settings.top_k, one)
                         : kMinusInfinity;
  for (int i = 0; i < count; i += kLanes) {
    const Floats logits = Load(weights + i);
    Store(logits >= least_logit ? Exp((logits - best) / settings.temperature) : Floats{},
          weights + i);
  }

  float least = 0;
  const auto kept = [&least](Floats values) { return values >= least ? values : Floats{}; };
  if (settings.top_p < 1) {
    least = Threshold(weights, count, 0, 1, settings.top_p * Sum(weights, count, kept),
                      [](Floats values) { return values; });
  }
  least = std::max(least, settings.min_p);

  const double target = draw * Sum(weights, count, kept);
  double sum = 0;
  int start = 0;
  for (;; start += kScratchQuantum) {
    const float stretch = StretchSum(weights + start, kept);
    if (sum + stretch > target) break;
    sum += stretch;
  }
  // Added one by one the stretch may round a little short; its last kept token then stands.
  int32_t token = start;
  for (int i = start; i < start + kScratchQuantum && sum <= target; ++i) {
    if (weights[i] < least || weights[i] == 0) continue;
    sum += weights[i];
    token = i;
  }
  return token;
}

int Padded(int vocabulary) {
  return (vocabulary + kScratchQuantum - 1) / kScratchQuantum * kScratchQuantum;
}

double LogTotal(const float* logits, int padded) {
  const float best = Largest(logits, padded);
  return best +
         __builtin_log(Sum(logits, padded, [best](Floats values) { return Exp(values - best); }));
}

}  // namespace

void Logprobs(const LogprobsOp& op, int row, float* scratch) {
  const int padded = Padded(op.vocabulary);
  CopyLogits(op.logits + int64_t{row} * op.vocabulary, op.vocabulary, padded, scratch);
  const double log_total = LogTotal(scratch, padded);
  for (int i = row * op.count; i < (row + 1) * op.count; ++i) {
    op.results[i] = {op.ids[i], static_cast<float>(scratch[op.ids[i]] - log_total)};
  }
}

SampleResult Sample(const SampleOp& op, int row, float* scratch) {
  const SampleRequest& request = op.requests[row];
  const float* logits = op.logits + int64_t{row} * op.vocabulary;
  const int padded = Padded(op.vocabulary);
  if (!CopyLogits(logits, op.vocabulary, padded, scratch)) return {};

  const double log_total = request.want_logprob ? LogTotal(scratch, padded) : 0;
  SampleResult result{request.forced_token};
  if (result.token == kNoToken) {
    Penalize(op, row, logits, scratch);
    const float draw = RandomUnit(request.settings.seed, op.DrawIndex(row));
    result.token = Draw(request.settings, draw, scratch, padded);
  }
  if (request.want_logprob && result.token != kNoToken)
    result.logprob = logits[result.token] - log_total;
  return result;
}

}  // namespace bitsift::cpu::BITSIFT_ISA
