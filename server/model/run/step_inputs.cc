#include "server/model/run/step_inputs.h"

#include <algorithm>

#include "base/check.h"
#include "kernels/quant/quant_matrix.h"
#include "server/model/run/decode_buckets.h"
#include "server/sampling/settings.h"

namespace bitsift::model {

// All that the places of a step's arrays depend on.
struct StagedCounts {
  int64_t tokens = 0;
  int64_t sequences = 0;
  int64_t samples = 0;
  int64_t groups = 0;
  // Totals over all runs.
  int64_t pages = 0;  // of the history and of every group
  int64_t allowed_tokens = 0;
  int64_t mask_words = 0;
  int64_t biases = 0;
  int64_t sampled = 0;  // tokens in StepInputs::sampled
  // Of hidden states: one for each token, or sample, or none.
  int64_t token_slots = 0;
  int64_t sample_slots = 0;
};

// Gives arrays their offsets, one after another, which are the same on the host and on the device.
struct StagingCursor {
  std::byte* host = nullptr;
  std::byte* device = nullptr;
  int64_t bytes = 0;
};

// An array that is filled in order, and never past the room that it was given.
template <typename T>
class StagedArray {
 public:
  StagedArray(StagingCursor& cursor, int64_t room)
      : cursor_(cursor), offset_(cursor.bytes), room_(room) {
    constexpr int64_t kAlignment = 16;
    cursor.bytes += RoundUp(room * int64_t{sizeof(T)}, kAlignment);
  }

  // Returns the new elements, for the caller to set.
  std::span<T> Extend(int64_t count) {
    CHECK(size_ + count <= room_);
    T* const first = reinterpret_cast<T*>(cursor_.host + offset_) + size_;
    size_ += count;
    return {first, static_cast<size_t>(count)};
  }
  void Add(const T& value) { Extend(1).front() = value; }
  void Append(std::span<const T> values) {
    std::ranges::copy(values, Extend(std::ssize(values)).begin());
  }

  int64_t room() const { return room_; }
  int32_t size() const { return static_cast<int32_t>(size_); }
  std::span<T> host() const {
    return {reinterpret_cast<T*>(cursor_.host + offset_), static_cast<size_t>(size_)};
  }
  T* device() const { return reinterpret_cast<T*>(cursor_.device + offset_); }

 private:
  const StagingCursor& cursor_;
  int64_t offset_;
  int64_t room_;
  int64_t size_ = 0;
};

namespace {

// A forced sample is not drawn, so none of these three applies to it.
std::span<const int32_t> AllowedTokensOf(const StepPlan::Sample& sample) {
  if (sample.forced_token != kNoToken || !sample.filter.mask.empty()) return {};
  if (!sample.filter.listed.empty()) return sample.filter.listed;
  return sample.steering->allowed_tokens;
}

std::span<const uint32_t> MaskOf(const StepPlan::Sample& sample) {
  if (sample.forced_token != kNoToken) return {};
  return sample.filter.mask;
}

std::span<const LogitBias> BiasesOf(const StepPlan::Sample& sample) {
  if (sample.forced_token != kNoToken) return {};
  return sample.steering->biases;
}

// The least of the head that a sample can do with.
HeadMode ModeOf(const StepPlan::Sample& sample, Precision precision, bool coarse_head) {
  const bool coarse = precision == Precision::kCoarse;
  if (!AllowedTokensOf(sample).empty())
    return coarse && coarse_head ? HeadMode::kAllowedCoarse : HeadMode::kAllowed;
  if (coarse) return coarse_head ? HeadMode::kCoarse : HeadMode::kWhole;
  const Steering& steering = *sample.steering;
  if (steering.wants_logprob || sample.forced_token != kNoToken) return HeadMode::kWhole;
  // A penalty or a bias could lift a token that the scan has ruled out.
  const SamplingSettings& settings = steering.settings;
  if (sampling::NeedsAllLogits(settings) || !steering.biases.empty()) return HeadMode::kWhole;
  const int32_t top_k = TopKOf(settings);
  return top_k > 0 && top_k <= kMaxRescoredTopK ? HeadMode::kScanned : HeadMode::kWhole;
}

StagedCounts CountsOf(const StepPlan& plan) {
  StagedCounts counts = {.tokens = std::ssize(plan.tokens),
                         .sequences = std::ssize(plan.runs),
                         .samples = std::ssize(plan.samples),
                         .groups = std::ssize(plan.pages),
                         .pages = std::ssize(plan.history_pages)};
  for (const std::vector<int32_t>& table : plan.pages) counts.pages += std::ssize(table);
  for (const StepPlan::Sample& sample : plan.samples) {
    counts.allowed_tokens += std::ssize(AllowedTokensOf(sample));
    counts.mask_words += std::ssize(MaskOf(sample));
    counts.biases += std::ssize(BiasesOf(sample));
  }
  if (!plan.hidden_slots.empty()) {
    counts.token_slots = counts.tokens;
    counts.sample_slots = counts.samples;
  }
  return counts;
}

StagedCounts LargestCounts(const StepLimits& limits) {
  const int64_t sequences = MostPaddedSequences(limits);
  // Sequences that share pages each list them.
  const int64_t dense_tables = sequences * PagesFor(limits.context);
  int64_t pages = dense_tables;
  pages += sequences * 2 * RecurrentPages(limits.groups);
  for (const StateSpec& group : std::span(limits.groups).first(PagedGroups(limits.groups))) {
    // Beside its tokens, a run lists one window, and a part of a page at each end.
    const int64_t windows = sequences * (PagesFor(group.window) + 2) + PagesFor(limits.tokens);
    pages += group.window == 0 ? dense_tables : std::min(dense_tables, windows);
  }
  const int64_t steered = sequences + limits.drafts;
  return {.tokens = limits.tokens,
          .sequences = sequences,
          .samples = limits.tokens,
          .groups = std::ssize(limits.groups),
          .pages = pages,
          .allowed_tokens = steered * std::min(limits.vocabulary, kMaxAllowedTokens),
          .mask_words = steered * MaskWords(limits.vocabulary),
          .biases = steered * std::min(limits.vocabulary, kMaxBiases),
          .sampled = sequences,
          .token_slots = limits.tokens,
          .sample_slots = limits.reads_hidden_states ? limits.tokens : 0};
}

}  // namespace

// The one statement of the layout, from which the staging memory's size is derived too.
struct StepStager::Arrays {
  const StagedCounts counts;
  StagingCursor cursor;

  StagedArray<int32_t> tokens{cursor, counts.tokens};
  StagedArray<int32_t> positions{cursor, counts.tokens};
  StagedArray<int32_t> token_sequences{cursor, counts.tokens};
  StagedArray<int32_t> short_tokens{cursor, counts.tokens};
  StagedArray<int32_t> run_starts{cursor, counts.sequences + 1};
  StagedArray<int32_t> page_starts{cursor, (1 + counts.groups) * counts.sequences};
  StagedArray<int32_t> sample_tokens{cursor, counts.samples};
  StagedArray<SampleRequest> sample_requests{cursor, counts.samples};
  StagedArray<int32_t> token_slots{cursor, counts.token_slots};
  StagedArray<int32_t> sample_slots{cursor, counts.sample_slots};
  // Arrays whose lengths change from one decode step to the next come last, and all page tables are
  // one array. So every pointer that a replayed graph holds stays where it was.
  StagedArray<int32_t> pages{cursor, counts.pages};
  StagedArray<int32_t> allowed_tokens{cursor, counts.allowed_tokens};
  StagedArray<int32_t> allowed_starts{cursor, counts.allowed_tokens > 0 ? counts.samples + 1 : 0};
  StagedArray<uint32_t> masks{cursor, counts.mask_words};
  StagedArray<int32_t> row_masks{cursor, counts.mask_words > 0 ? counts.samples : 0};
  StagedArray<LogitBias> biases{cursor, counts.biases};
  StagedArray<int32_t> bias_starts{cursor, counts.biases > 0 ? counts.samples + 1 : 0};
  StagedArray<int32_t> sampled_indexes{cursor, counts.sampled};
  StagedArray<int32_t> sampled_positions{cursor, counts.sampled};
  StagedArray<int32_t> sampled_runs{cursor, counts.sampled > 0 ? counts.sampled + 1 : 0};
  StagedArray<int32_t> sampled_page_starts{cursor, (1 + counts.groups) * counts.sampled};
  StagedArray<int32_t> sampled_rows{cursor, counts.sampled};
};

StepInputs StepInputs::Narrowed() const {
  StepInputs narrow = *this;
  narrow.batch = sampled->batch;
  narrow.group_page_starts = sampled->group_page_starts;
  narrow.coarse_tokens = sampled->coarse_tokens;
  narrow.sample_tokens = sampled->sample_tokens;
  narrow.tokens = nullptr;
  narrow.short_tokens = nullptr;
  return narrow;
}

int64_t MaxStepInputBytes(const StepLimits& limits) {
  StepStager::Arrays largest = {LargestCounts(limits)};
  return largest.cursor.bytes;
}

StepInputs StepStager::Stage(const StepPlan& plan, std::span<const int32_t> previous_rows,
                             std::vector<int32_t>& rows, std::span<std::byte> staging,
                             std::byte* device) {
  StagedCounts counts = CountsOf(plan);
  if (options_.keeps_hidden_states) counts.token_slots = counts.tokens;
  if (options_.narrows && counts.samples <= counts.sequences && counts.samples < counts.tokens)
    counts.sampled = counts.samples;
  Arrays arrays = {counts, {staging.data(), device}};
  CHECK(arrays.cursor.bytes <= std::ssize(staging));
  StepInputs inputs = {.bytes = arrays.cursor.bytes};
  OrderRuns(plan);
  StageTokens(plan, previous_rows, arrays, inputs);
  StagePages(plan, arrays, inputs);
  StageSamples(plan, rows, arrays, inputs);
  StageSteering(arrays, inputs);
  if (counts.token_slots > 0) StageHiddenSlots(plan, arrays, inputs);
  if (counts.sampled > 0) StageSampledTokens(arrays, inputs);
  return inputs;
}

void StepStager::OrderRuns(const StepPlan& plan) {
  placed_runs_.clear();
  run_places_.resize(plan.runs.size());
  for (const Precision precision : {Precision::kCoarse, Precision::kFull}) {
    int32_t first_token = 0;
    for (size_t i = 0; i < plan.runs.size(); ++i) {
      const StepPlan::Run& run = plan.runs[i];
      if (run.precision == precision) {
        run_places_[i] = static_cast<int32_t>(placed_runs_.size());
        placed_runs_.push_back({&run, first_token});
      }
      first_token += run.length;
    }
    CHECK(first_token == std::ssize(plan.tokens));
  }
}

void StepStager::StageTokens(const StepPlan& plan, std::span<const int32_t> previous_rows,
                             Arrays& arrays, StepInputs& inputs) {
  Batch& batch = inputs.batch;
  token_places_.resize(plan.tokens.size());
  for (const auto [run, first_token] : placed_runs_) {
    arrays.run_starts.Add(arrays.tokens.size());
    for (int i = 0; i < run->length; ++i) {
      const int32_t id = plan.tokens[first_token + i];
      token_places_[first_token + i] = arrays.tokens.size();
      // PendingToken is its own inverse: it also gives the sample that a pending token stands for.
      arrays.tokens.Add(id >= 0 ? id : PendingToken(previous_rows[PendingToken(id)]));
      arrays.positions.Add(run->position + i);
      arrays.token_sequences.Add(batch.sequences);
      arrays.short_tokens.Add(run->short_rope ? 1 : 0);
    }
    ++batch.sequences;
    batch.longest_run = std::max(batch.longest_run, run->length);
    batch.longest_context = std::max(batch.longest_context, run->end());
    if (run->precision == Precision::kCoarse) inputs.coarse_tokens += run->length;
  }
  batch.tokens = arrays.tokens.size();
  arrays.run_starts.Add(batch.tokens);

  inputs.tokens = arrays.tokens.device();
  inputs.short_tokens = arrays.short_tokens.device();
  batch.positions = arrays.positions.device();
  batch.token_sequences = arrays.token_sequences.device();
  batch.run_starts = arrays.run_starts.device();
}

void StepStager::StagePages(const StepPlan& plan, Arrays& arrays, StepInputs& inputs) {
  const auto stage = [&](StateSpec spec, std::span<const int32_t> tables) {
    const std::span<int32_t> starts = arrays.page_starts.Extend(std::ssize(plan.runs));
    int32_t table = arrays.pages.size();
    for (size_t i = 0; i < plan.runs.size(); ++i) {
      // Kernels index a table from position 0, so its start is lowered by the pages that it omits.
      const StepPlan::Run& run = plan.runs[i];
      starts[run_places_[i]] = table - spec.FirstPage(run.position);
      table += spec.TablePages(run.position, run.end());
    }
    arrays.pages.Append(tables);
    CHECK(table == arrays.pages.size());
  };
  CHECK(plan.pages.size() == groups_.size());
  stage({}, plan.history_pages);
  for (size_t group = 0; group < groups_.size(); ++group) stage(groups_[group], plan.pages[group]);

  inputs.batch.pages = arrays.pages.device();
  inputs.batch.page_starts = arrays.page_starts.device();
  inputs.group_page_starts = arrays.page_starts.device() + plan.runs.size();
}

// Sets `modes_`.
Scan StepStager::ChooseModes(const StepPlan& plan) {
  Scan scan;
  modes_.clear();
  for (const StepPlan::Run& run : plan.runs) {
    CHECK(modes_.size() + run.samples <= plan.samples.size());
    for (const auto& sample : std::span(plan.samples).subspan(modes_.size(), run.samples)) {
      modes_.push_back(ModeOf(sample, run.precision, options_.coarse_head));
      if (modes_.back() != HeadMode::kScanned) continue;
      ++scan.samples;
      scan.top_k = scan.top_k || TopKOf(sample.steering->settings) > 1;
    }
  }
  CHECK(modes_.size() == plan.samples.size());
  if (policy_ != nullptr && scan.samples > 0 && !plan.never_scans) {
    // A step that reads the whole head for one sample has it for the others at no cost.
    const bool reads_whole = std::ranges::count(modes_, HeadMode::kWhole) > 0;
    if (plan.always_scans || (!reads_whole && policy_->ShouldScan(scan))) return scan;
  }
  std::ranges::replace(modes_, HeadMode::kScanned, HeadMode::kWhole);
  return {};
}

// Gives each sample its row of logits, in the order of the modes.
void StepStager::StageSamples(const StepPlan& plan, std::vector<int32_t>& rows, Arrays& arrays,
                              StepInputs& inputs) {
  inputs.scan = ChooseModes(plan);
  rows.resize(plan.samples.size());
  row_samples_.clear();
  for (int mode = 0; mode < kHeadModes; ++mode) {
    for (size_t i = 0; i < plan.samples.size(); ++i) {
      if (modes_[i] != static_cast<HeadMode>(mode)) continue;
      const StepPlan::Sample& sample = plan.samples[i];
      const Steering& steering = *sample.steering;
      rows[i] = inputs.samples++;
      row_samples_.push_back(&sample);
      arrays.sample_tokens.Add(token_places_[sample.token]);
      arrays.sample_requests.Add({steering.settings, steering.prompt_tokens, sample.forced_token,
                                  steering.wants_logprob, steering.draw_offset});
      inputs.wants_alternatives = inputs.wants_alternatives || steering.wants_alternatives;
    }
    inputs.mode_starts[mode + 1] = inputs.samples;
  }
  inputs.sample_tokens = arrays.sample_tokens.device();
  inputs.sample_requests = arrays.sample_requests.device();
}

void StepStager::StageSteering(Arrays& arrays, StepInputs& inputs) const {
  if (arrays.allowed_tokens.room() > 0) {
    const int first_row = inputs.mode_starts[static_cast<int>(HeadMode::kAllowedCoarse)];
    arrays.allowed_starts.Add(0);
    for (const StepPlan::Sample* sample : std::span(row_samples_).subspan(first_row)) {
      const std::span<const int32_t> allowed = AllowedTokensOf(*sample);
      arrays.allowed_tokens.Append(allowed);
      arrays.allowed_starts.Add(arrays.allowed_tokens.size());
      inputs.most_allowed = std::max(inputs.most_allowed, static_cast<int>(allowed.size()));
    }
    inputs.allowed = arrays.allowed_tokens.device();
    inputs.allowed_starts = arrays.allowed_starts.device();
  }
  if (arrays.masks.room() > 0) {
    int32_t masks = 0;
    for (const StepPlan::Sample* sample : row_samples_) {
      arrays.row_masks.Add(MaskOf(*sample).empty() ? kNoMask : masks++);
      arrays.masks.Append(MaskOf(*sample));
    }
    inputs.masks = arrays.masks.device();
    inputs.row_masks = arrays.row_masks.device();
  }
  if (arrays.biases.room() > 0) {
    arrays.bias_starts.Add(0);
    for (const StepPlan::Sample* sample : row_samples_) {
      arrays.biases.Append(BiasesOf(*sample));
      arrays.bias_starts.Add(arrays.biases.size());
    }
    inputs.biases = arrays.biases.device();
    inputs.bias_starts = arrays.bias_starts.device();
  }
}

void StepStager::StageHiddenSlots(const StepPlan& plan, Arrays& arrays, StepInputs& inputs) const {
  const std::span<int32_t> slots = arrays.token_slots.Extend(inputs.batch.tokens);
  inputs.token_slots = arrays.token_slots.device();
  if (options_.keeps_hidden_states) {
    for (size_t i = 0; i < slots.size(); ++i) {
      const int32_t table = arrays.page_starts.host()[arrays.token_sequences.host()[i]];
      slots[i] = HistorySlot(arrays.pages.host().subspan(table), arrays.positions.host()[i]);
    }
    return;
  }
  CHECK(plan.hidden_slots.size() == slots.size());
  for (size_t i = 0; i < slots.size(); ++i) slots[token_places_[i]] = plan.hidden_slots[i];
  for (const StepPlan::Sample* sample : row_samples_) arrays.sample_slots.Add(sample->hidden_slot);
  inputs.sample_slots = arrays.sample_slots.device();
}

// They keep the batch's order, in which coarse runs come first.
void StepStager::StageSampledTokens(Arrays& arrays, StepInputs& inputs) {
  arrays.sampled_indexes.Append(arrays.sample_tokens.host());
  const std::span<int32_t> indexes = arrays.sampled_indexes.host();
  std::ranges::sort(indexes);
  const auto place_of = [&](int32_t token) {
    return static_cast<int32_t>(std::ranges::lower_bound(indexes, token) - indexes.begin());
  };
  for (const int32_t token : arrays.sample_tokens.host()) arrays.sampled_rows.Add(place_of(token));
  for (const int32_t token : indexes) arrays.sampled_positions.Add(arrays.positions.host()[token]);
  const auto count = static_cast<int>(indexes.size());
  for (int run = 0; run <= count; ++run) arrays.sampled_runs.Add(run);
  for (int64_t table = 0; table <= arrays.counts.groups; ++table) {
    const std::span<const int32_t> starts =
        arrays.page_starts.host().subspan(table * inputs.batch.sequences);
    for (const int32_t token : indexes)
      arrays.sampled_page_starts.Add(starts[arrays.token_sequences.host()[token]]);
  }
  inputs.sampled = {.indexes = arrays.sampled_indexes.device(),
                    .batch = {.tokens = count,
                              .sequences = count,
                              .longest_run = 1,
                              .longest_context = inputs.batch.longest_context,
                              .positions = arrays.sampled_positions.device(),
                              .token_sequences = arrays.sampled_runs.device(),
                              .run_starts = arrays.sampled_runs.device(),
                              .page_starts = arrays.sampled_page_starts.device(),
                              .pages = inputs.batch.pages},
                    .group_page_starts = arrays.sampled_page_starts.device() + count,
                    .coarse_tokens = place_of(inputs.coarse_tokens),
                    .sample_tokens = arrays.sampled_rows.device()};
}

}  // namespace bitsift::model
