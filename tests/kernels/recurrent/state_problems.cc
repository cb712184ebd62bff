#include "tests/kernels/recurrent/state_problems.h"

#include <algorithm>
#include <numeric>

#include "kernels/random.h"

namespace bitsift {
namespace {

// A row of `width` for each token of the runs, within [-bound, bound).
std::vector<float> RowsOfTexts(const std::vector<StateRun>& runs, int64_t width, uint64_t seed,
                               float bound = 1) {
  std::vector<float> rows;
  for (const StateRun& run : runs) {
    for (int position = run.position; position < run.position + run.length; ++position) {
      const std::vector<float> row =
          RandomFloats(width, RandomBits(seed + 8L * run.text, position), -bound, bound);
      rows.insert(rows.end(), row.begin(), row.end());
    }
  }
  return rows;
}

// Each case as a decode step of one sequence and of many, and as a chunk of a prompt.
template <typename Case>
std::vector<Case> InModelSizedSteps(const std::vector<Case>& models) {
  std::vector<Case> cases;
  for (const Case& model : models) {
    for (const auto& [sequences, length] : {std::pair{1, 1}, {16, 1}, {1, 64}, {1, 2048}}) {
      Case& spec = cases.emplace_back(model);
      spec.name += length == 1 ? "_decode_" + std::to_string(sequences)
                               : "_prefill_" + std::to_string(length);
      spec.pool = {.slots = sequences, .gap_bytes = 0, .junk = 0.5F};
      for (int i = 0; i < sequences; ++i) spec.runs.push_back({i, 1, length, i, i});
    }
  }
  return cases;
}

}  // namespace

std::vector<ConvCase> ConvCases() {
  return {{"smallest", {8, 2}},
          {"qwen", {328, 4}},
          {"mamba_unaligned", {200, 4}, false, true, Activation::kSilu, 3},
          {"lfm2", {72, 3}, true, false, Activation::kNone},
          {"widest_across_pages", {648, kMaxConvTaps}, true, true, Activation::kNone, 1}};
}

std::vector<RecurrenceCase> RecurrenceCases() {
  constexpr auto kDelta = RecurrenceRule::kDelta;
  constexpr auto kMamba2 = RecurrenceRule::kMamba2;
  return {{"delta_smallest", {1, 1, 8, 8}, kDelta},
          {"delta_awkward", {6, 2, 24, 40}, kDelta},
          {"delta_tiled", {4, 2, 64, 24}, kDelta, true},
          {"delta_128", {2, 1, 128, 48}, kDelta},
          {"delta_longest_keys", {1, 1, kMaxRecurrentKeySize, 24}, kDelta},
          {"mamba_awkward", {6, 3, 16, 8}, kMamba2},
          {"mamba_128", {2, 1, 128, 80}, kMamba2},
          {"mamba_200", {2, 2, 200, 16}, kMamba2}};
}

std::vector<ConvCase> ModelSizedConvCases() {
  return InModelSizedSteps<ConvCase>(
      {{"qwen3_5", {8192, 4}}, {"lfm2", {2048, 3}, true, false, Activation::kNone}});
}

std::vector<RecurrenceCase> ModelSizedRecurrenceCases() {
  return InModelSizedSteps<RecurrenceCase>(
      {{"qwen3_5", {32, 16, 128, 128}}, {"nemotron3", {64, 8, 128, 64}, RecurrenceRule::kMamba2}});
}

StatePool::StatePool(DeviceData& data, const StatePoolCase& spec, int64_t range_floats)
    : data_(data), range_floats_(range_floats) {
  if (spec.slots == 0) return;
  state_.page_floats = 2 * kStateFrame;
  state_.page_bytes = state_.page_floats * int64_t{sizeof(float)} + spec.gap_bytes;
  state_.first = 3 * kStateFrame;
  state_.pages = CeilDiv(state_.first + range_floats, state_.page_floats);
  pages_.resize(int64_t{spec.slots} * state_.pages);
  std::iota(pages_.begin(), pages_.end(), 0);
  std::ranges::sort(pages_, {}, [](int32_t page) { return RandomBits(1, page); });
  state_.pool = reinterpret_cast<std::byte*>(
      data.Put(std::vector(pages_.size() * state_.page_bytes / sizeof(float), spec.junk)));
}

Batch StatePool::PutBatch(const std::vector<StateRun>& runs) {
  std::vector<RunCase> plain_runs;
  std::vector<int32_t> starts;
  std::vector<int32_t> tables;
  for (const StateRun& run : runs) {
    plain_runs.push_back({run.position, run.length});
    starts.push_back(std::ssize(tables));
    for (const int slot : {run.before, run.after}) {
      for (int i = 0; i < state_.pages; ++i)
        tables.push_back(slot == kNoSlot ? kNoStatePage : pages_.at(slot * state_.pages + i));
    }
  }
  Batch batch = data_.PutBatch(plain_runs, ShuffledTables(plain_runs));
  batch.page_starts = tables.empty() ? nullptr : data_.Put(starts);
  batch.pages = tables.empty() ? nullptr : data_.Put(tables);
  return batch;
}

std::vector<float> StatePool::Floats() const {
  return data_.Get(reinterpret_cast<const float*>(state_.pool),
                   pages_.size() * state_.page_bytes / sizeof(float));
}

int64_t StatePool::IndexOf(int slot, int64_t index) const {
  index += state_.first;
  const int32_t page = pages_[int64_t{slot} * state_.pages + index / state_.page_floats];
  return page * state_.page_bytes / int64_t{sizeof(float)} + index % state_.page_floats;
}

std::vector<float> StatePool::Range(int slot) const {
  const std::vector<float> pool = Floats();
  std::vector<float> range(range_floats_);
  for (int64_t i = 0; i < range_floats_; ++i) range[i] = pool[IndexOf(slot, i)];
  return range;
}

std::vector<float> StatePool::Rest() const {
  const std::vector<float> pool = Floats();
  std::vector<char> in_range(pool.size());
  for (int slot = 0; slot < std::ssize(pages_) / state_.pages; ++slot) {
    for (int64_t i = 0; i < range_floats_; ++i) in_range[IndexOf(slot, i)] = 1;
  }
  std::vector<float> rest;
  for (size_t i = 0; i < pool.size(); ++i) {
    if (in_range[i] == 0) rest.push_back(pool[i]);
  }
  return rest;
}

ConvProblem::ConvProblem(Backend& backend, const ConvCase& spec)
    : data_(backend), pool_(data_, spec.pool, spec.shape.state_floats()), gated_(spec.gated) {
  const int64_t channels = spec.shape.channels;
  op_ = {.shape = spec.shape,
         .stride = (gated_ ? 3 : 1) * channels + spec.spare_columns,
         .weights = data_.Put(RandomFloats(spec.shape.taps * channels, 1)),
         .bias = spec.biased ? data_.Put(RandomFloats(channels, 2)) : nullptr,
         .activation = spec.activation,
         .state = pool_.state()};
  if (!spec.runs.empty()) SetStep(spec.runs);
}

void ConvProblem::SetStep(const std::vector<StateRun>& runs) {
  const int64_t channels = op_.shape.channels;
  op_.batch = pool_.PutBatch(runs);
  const float* rows = data_.Put(RowsOfTexts(runs, op_.stride, 0));
  op_.input = rows + op_.stride - channels;
  op_.input_gates = gated_ ? rows : nullptr;
  op_.output_gates = gated_ ? rows + channels : nullptr;
  op_.output = data_.Put(std::vector(op_.batch.tokens * channels, NAN));
  const Op largest = op_;
  Require(data_.backend().Reserve({&largest, 1}));
}

RecurrenceProblem::RecurrenceProblem(Backend& backend, const RecurrenceCase& spec)
    : data_(backend), pool_(data_, spec.pool, spec.shape.state_floats()) {
  const RecurrenceShape& shape = spec.shape;
  std::vector<float> log_rates = RandomFloats(shape.heads, 1, -3, 3);
  log_rates[0] = -4;
  const bool is_delta = spec.rule == RecurrenceRule::kDelta;
  op_ = {.shape = shape,
         .rule = spec.rule,
         .tiled_heads = spec.tiled_heads,
         .stride = 2 * shape.key_width() + shape.value_width(),
         .step_stride = 2L * shape.heads + 1,
         .log_rates = data_.Put(log_rates),
         .step_biases = data_.Put(RandomFloats(shape.heads, 2)),
         .skips = is_delta ? nullptr : data_.Put(RandomFloats(shape.heads, 3)),
         .state = pool_.state()};
  if (!spec.runs.empty()) SetStep(spec.runs);
}

void RecurrenceProblem::SetStep(const std::vector<StateRun>& runs) {
  op_.batch = pool_.PutBatch(runs);
  op_.queries = data_.Put(RowsOfTexts(runs, op_.stride, 0));
  op_.keys = op_.queries + op_.shape.key_width();
  op_.values = op_.keys + op_.shape.key_width();
  op_.steps = data_.Put(RowsOfTexts(runs, op_.step_stride, 1, 3)) + 1;
  op_.strengths = op_.rule == RecurrenceRule::kDelta ? op_.steps + op_.shape.heads : nullptr;
  op_.output = data_.Put(std::vector(op_.batch.tokens * op_.shape.value_width(), NAN));
  const Op largest = op_;
  Require(data_.backend().Reserve({&largest, 1}));
}

}  // namespace bitsift
