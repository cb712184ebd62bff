#include "server/model/run/step_inputs.h"

#include <algorithm>

#include "kernels/quant/quant_matrix.h"

namespace bitsift {
namespace {

constexpr int64_t kAlignment = 16;

template <typename T>
int64_t ArrayBytes(int64_t count) {
  return RoundUp(count * sizeof(T), kAlignment);
}

// The least of the head that a sample can do with.
HeadMode ModeOf(const StepPlan::Run& run, const SampleRequest& sample, bool coarse_head) {
  const bool coarse = run.precision == Precision::kCoarse;
  if (!run.allowed_tokens.empty() && sample.forced_token == kNoToken)
    return coarse && coarse_head ? HeadMode::kAllowedCoarse : HeadMode::kAllowed;
  if (coarse) return coarse_head ? HeadMode::kCoarse : HeadMode::kWhole;
  // A penalty or a bias could lift a token that the scan has ruled out.
  const SamplingSettings& settings = sample.settings;
  const bool penalized = settings.repetition_penalty != 1 || settings.presence_penalty != 0 ||
                         settings.frequency_penalty != 0 || !run.biases.empty();
  if (penalized || sample.want_logprob || sample.forced_token != kNoToken) return HeadMode::kWhole;
  const int32_t top_k = TopKOf(settings);
  return top_k > 0 && top_k <= kMaxRescoredTopK ? HeadMode::kScanned : HeadMode::kWhole;
}

}  // namespace

// Lays arrays out one after another, at the same offsets on both sides.
class StepStager::Block {
 public:
  template <typename T>
  struct Array {
    T* host;
    T* device;
  };

  Block(std::byte* host, std::byte* device) : host_(host), device_(device) {}

  template <typename T>
  Array<T> Add(int64_t count) {
    const int64_t offset = bytes_;
    bytes_ += ArrayBytes<T>(count);
    return {reinterpret_cast<T*>(host_ + offset), reinterpret_cast<T*>(device_ + offset)};
  }

  template <typename T>
  T* Copy(const std::vector<T>& values) {
    const Array<T> array = Add<T>(std::ssize(values));
    std::ranges::copy(values, array.host);
    return array.device;
  }

  int64_t bytes() const { return bytes_; }

 private:
  std::byte* host_;
  std::byte* device_;
  int64_t bytes_ = 0;
};

int64_t MaxStepInputBytes(const StepLimits& limits) {
  // Sequences that share pages each list them.
  const int64_t pages = limits.sequences * CeilDiv(limits.context, kPageTokens);
  const int64_t allowed =
      int64_t{limits.sequences} * std::min(limits.vocabulary, kMaxAllowedTokens);
  const int64_t steering =
      2 * ArrayBytes<int32_t>(limits.tokens + 1) +
      ArrayBytes<uint32_t>(int64_t{limits.sequences} * MaskWords(limits.vocabulary)) +
      ArrayBytes<LogitBias>(int64_t{limits.sequences} * std::min(limits.vocabulary, kMaxBiases));
  return steering + 5 * ArrayBytes<int32_t>(limits.tokens) +
         3 * ArrayBytes<int32_t>(limits.sequences + 1) + ArrayBytes<int32_t>(pages) +
         ArrayBytes<int32_t>(allowed) + ArrayBytes<SampleRequest>(limits.tokens);
}

StepInputs StepStager::Stage(const StepPlan& plan, std::span<const int32_t> previous_rows,
                             std::vector<int32_t>& rows, std::byte* staging, std::byte* device) {
  Block block(staging, device);
  StepInputs inputs;
  StageRuns(plan, previous_rows, block, inputs);
  StageSamples(plan, rows, block, inputs);
  // What varies in length comes last, so that steps of one size agree in the places of the rest.
  inputs.batch.pages = block.Copy(plan.pages);
  inputs.allowed = block.Copy(allowed_);
  inputs.allowed_starts = block.Copy(allowed_starts_);
  StageSteering(plan, rows, block, inputs);
  inputs.bytes = block.bytes();
  return inputs;
}

void StepStager::StageRuns(const StepPlan& plan, std::span<const int32_t> previous_rows,
                           Block& block, StepInputs& inputs) {
  Batch& batch = inputs.batch;
  batch = {.tokens = static_cast<int>(plan.tokens.size()),
           .sequences = static_cast<int>(plan.runs.size())};
  const auto tokens = block.Add<int32_t>(batch.tokens);
  const auto positions = block.Add<int32_t>(batch.tokens);
  const auto token_sequences = block.Add<int32_t>(batch.tokens);
  const auto short_tokens = block.Add<int32_t>(batch.tokens);
  const auto run_starts = block.Add<int32_t>(batch.sequences + 1);
  const auto page_starts = block.Add<int32_t>(batch.sequences);
  moves_.resize(batch.tokens);

  int32_t sequence = 0;
  int32_t token = 0;
  for (const Precision precision : {Precision::kCoarse, Precision::kFull}) {
    inputs.coarse_tokens = token;
    int32_t planned_token = 0;
    int32_t page = 0;
    for (const StepPlan::Run& run : plan.runs) {
      if (run.precision == precision) {
        run_starts.host[sequence] = token;
        page_starts.host[sequence] = page;
        for (int i = 0; i < run.length; ++i, ++token) {
          const int32_t id = plan.tokens[planned_token + i];
          tokens.host[token] = id >= 0 ? id : PendingToken(previous_rows[PendingToken(id)]);
          positions.host[token] = run.position + i;
          token_sequences.host[token] = sequence;
          short_tokens.host[token] = run.short_rope ? 1 : 0;
          moves_[planned_token + i] = {&run, token};
        }
        ++sequence;
        batch.longest_run = std::max(batch.longest_run, run.length);
        batch.longest_context = std::max(batch.longest_context, run.position + run.length);
      }
      planned_token += run.length;
      page += CeilDiv(run.position + run.length, kPageTokens);
    }
  }
  run_starts.host[sequence] = token;

  inputs.tokens = tokens.device;
  inputs.short_tokens = short_tokens.device;
  batch.positions = positions.device;
  batch.token_sequences = token_sequences.device;
  batch.run_starts = run_starts.device;
  batch.page_starts = page_starts.device;
}

Scan StepStager::ChooseModes(const StepPlan& plan) {
  Scan scan;
  modes_.clear();
  for (size_t i = 0; i < plan.samples.size(); ++i) {
    modes_.push_back(ModeOf(*moves_[plan.sample_tokens[i]].run, plan.samples[i], coarse_head_));
    if (modes_.back() != HeadMode::kScanned) continue;
    ++scan.samples;
    scan.top_k = scan.top_k || TopKOf(plan.samples[i].settings) > 1;
  }
  if (policy_ != nullptr && scan.samples > 0) {
    // A step that reads the whole head for one sample has it for the others at no cost.
    const bool reads_whole = std::ranges::count(modes_, HeadMode::kWhole) > 0;
    if (plan.always_scans || (!reads_whole && policy_->ShouldScan(scan))) return scan;
  }
  std::ranges::replace(modes_, HeadMode::kScanned, HeadMode::kWhole);
  return {};
}

void StepStager::StageSamples(const StepPlan& plan, std::vector<int32_t>& rows, Block& block,
                              StepInputs& inputs) {
  const int count = static_cast<int>(plan.samples.size());
  inputs.scan = ChooseModes(plan);
  const auto sample_tokens = block.Add<int32_t>(count);
  const auto requests = block.Add<SampleRequest>(count);
  rows.resize(count);
  allowed_.clear();
  allowed_starts_.assign(1, 0);
  int32_t row = 0;
  for (int mode = 0; mode < kHeadModes; ++mode) {
    for (int i = 0; i < count; ++i) {
      if (modes_[i] != static_cast<HeadMode>(mode)) continue;
      const auto [run, token] = moves_[plan.sample_tokens[i]];
      sample_tokens.host[row] = token;
      requests.host[row] = plan.samples[i];
      rows[i] = row++;
      if (static_cast<HeadMode>(mode) < HeadMode::kAllowedCoarse) continue;
      allowed_.insert(allowed_.end(), run->allowed_tokens.begin(), run->allowed_tokens.end());
      allowed_starts_.push_back(static_cast<int32_t>(allowed_.size()));
      inputs.most_allowed = std::max<int>(inputs.most_allowed, run->allowed_tokens.size());
    }
    inputs.mode_starts[mode + 1] = row;
  }
  inputs.samples = count;
  inputs.sample_tokens = sample_tokens.device;
  inputs.sample_requests = requests.device;
}

void StepStager::StageSteering(const StepPlan& plan, std::span<const int32_t> rows, Block& block,
                               StepInputs& inputs) {
  steering_.assign(rows.size(), nullptr);
  int64_t mask_words = 0;
  int64_t bias_count = 0;
  for (size_t i = 0; i < rows.size(); ++i) {
    const StepPlan::Run& run = *moves_[plan.sample_tokens[i]].run;
    inputs.wants_alternatives = inputs.wants_alternatives || run.wants_alternatives;
    if (plan.samples[i].forced_token != kNoToken) continue;
    steering_[rows[i]] = &run;
    mask_words += std::ssize(run.mask);
    bias_count += std::ssize(run.biases);
  }
  if (mask_words > 0) {
    auto row_masks = block.Add<int32_t>(inputs.samples);
    auto masks = block.Add<uint32_t>(mask_words);
    int32_t count = 0;
    for (const StepPlan::Run* run : steering_) {
      const bool masked = run != nullptr && !run->mask.empty();
      *row_masks.host++ = masked ? count++ : kNoMask;
      if (masked) masks.host = std::ranges::copy(run->mask, masks.host).out;
    }
    inputs.row_masks = row_masks.device;
    inputs.masks = masks.device;
  }
  if (bias_count > 0) {
    auto starts = block.Add<int32_t>(inputs.samples + 1);
    const auto biases = block.Add<LogitBias>(bias_count);
    LogitBias* end = biases.host;
    *starts.host = 0;
    for (const StepPlan::Run* run : steering_) {
      if (run != nullptr) end = std::ranges::copy(run->biases, end).out;
      *++starts.host = static_cast<int32_t>(end - biases.host);
    }
    inputs.bias_starts = starts.device;
    inputs.biases = biases.device;
  }
}

}  // namespace bitsift
