#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <vector>

#include "kernels/host_backend.h"
#include "kernels/quant/float_formats.h"
#include "kernels/random.h"
#include "kernels/reference/reference.h"

namespace bitsift::reference {
namespace {

void Penalize(const SampleOp& op, int row, std::span<float> logits) {
  const SampleRequest& request = op.requests[row];
  const SamplingSettings& settings = request.settings;
  const int token = op.row_tokens[row];
  std::map<int32_t, int> uses_in_reply;
  for (int position = 0; position <= op.batch.positions[token]; ++position) {
    const int32_t id = op.history[SlotOf(op.batch, op.batch.token_sequences[token], position)];
    uses_in_reply[id] += position >= request.prompt_tokens ? 1 : 0;
  }
  for (const auto& [id, uses] : uses_in_reply) {
    float& logit = logits[id];
    logit = logit > 0 ? logit / settings.repetition_penalty : logit * settings.repetition_penalty;
    if (uses > 0) logit -= settings.presence_penalty + settings.frequency_penalty * uses;
  }
}

// The least weight that passes top-k, top-p and min-p, where the best token's weight is 1.
double LeastKept(const SamplingSettings& settings, std::vector<double> weights) {
  std::ranges::sort(weights, std::greater());
  if (settings.top_k > 0 && settings.top_k < std::ssize(weights)) {
    std::erase_if(weights, [least = weights[settings.top_k - 1]](double w) { return w < least; });
  }
  size_t last = weights.size() - 1;
  if (settings.top_p < 1) {
    std::vector<double> sums(weights.size());
    std::partial_sum(weights.begin(), weights.end(), sums.begin());
    last = std::ranges::lower_bound(sums, settings.top_p * sums.back()) - sums.begin();
  }
  return std::max<double>(weights[last], settings.min_p);
}

int32_t Draw(const SamplingSettings& settings, std::span<const float> logits, int position) {
  const auto best = std::ranges::max_element(logits);
  if (settings.temperature == 0) return best - logits.begin();

  std::vector<double> weights;
  for (const double logit : logits)
    weights.push_back(std::exp((logit - *best) / settings.temperature));
  const double least = LeastKept(settings, weights);
  std::ranges::replace_if(weights, [least](double weight) { return weight < least; }, 0.0);
  std::partial_sum(weights.begin(), weights.end(), weights.begin());
  const double draw = RandomUnit(settings.seed, position) * weights.back();
  return std::ranges::upper_bound(weights, draw) - weights.begin();
}

SampleResult SampleRow(const SampleOp& op, int row) {
  const SampleRequest& request = op.requests[row];
  const std::span<float> logits(op.logits + int64_t{row} * op.vocabulary, op.vocabulary);
  if (!std::ranges::all_of(logits, [](float logit) { return logit < kInfinity; })) return {};
  if (std::ranges::max(logits) == -kInfinity) return {};
  const std::vector<float> original(logits.begin(), logits.end());

  SampleResult result{request.forced_token};
  if (result.token == kNoToken) {
    Penalize(op, row, logits);
    result.token = Draw(request.settings, logits, op.DrawIndex(row));
  }
  if (request.want_logprob) result.logprob = original[result.token] - LogSumExp(original);
  return result;
}

}  // namespace

template <>
void Run(const RecordTokensOp& op) {
  for (int i = 0; i < op.batch.tokens; ++i) {
    int32_t& token = op.tokens[i];
    if (token < 0) token = std::max(op.previous[PendingToken(token)].token, 0);
    op.history[SlotOf(op.batch, op.batch.token_sequences[i], op.batch.positions[i])] = token;
  }
}

template <>
void Run(const SampleOp& op) {
  for (int row = 0; row < op.rows; ++row) op.results[row] = SampleRow(op, row);
}

}  // namespace bitsift::reference
