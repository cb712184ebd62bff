#include "tests/kernels/problems.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "kernels/quant/float_formats.h"
#include "kernels/random.h"

namespace bitsift {
namespace {

constexpr int kFillChunk = 512;

void Reserve(Backend& backend, const Op& op) { Require(backend.Reserve({&op, 1})); }

std::vector<float> ExactInputs(int64_t rows, const LinearCase& spec) {
  std::vector<float> inputs = RandomFloats(rows * spec.columns, 1, -100, 127);
  for (size_t i = 0; i < inputs.size(); ++i) {
    const bool largest = i % spec.columns % 32 == 0;
    const float integer = largest ? std::copysign(127.0F, inputs[i]) : std::round(inputs[i]);
    inputs[i] = std::ldexp(integer, spec.input_exponent - 6);
  }
  return inputs;
}

Norm PutNorm(DeviceData& data, NormKind kind, int64_t width, uint64_t seed) {
  if (kind == NormKind::kNone) return {};
  // An epsilon this large shows if it is left out.
  return {
      kind, 0.25F, data.Put(RandomFloats(width, seed, 0.5F, 1.5F)),
      kind == NormKind::kLayer ? data.Put(RandomFloats(width, seed + 1, -0.3F, 0.3F)) : nullptr};
}

}  // namespace

LinearProblem::LinearProblem(Backend& backend, const LinearCase& spec) : data_(backend) {
  int64_t rows = 0;
  for (const MatrixCase& matrix : spec.matrices) {
    QuantMatrix weights = QuantMatrix::Random(matrix.format, matrix.rows, spec.columns,
                                              1 / std::sqrt(spec.columns), 10 * rows);
    weights.set_input_map(RandomInputMap(spec.columns, matrix.input_map));
    owned_.push_back(Require(backend.Pack(weights)));
    weights_.push_back(owned_.back().get());
    rows += matrix.rows;
  }

  const int input_rows = spec.chosen_rows ? 2 * spec.tokens + 1 : spec.tokens;
  op_ = {.tokens = spec.tokens,
         .input = data_.Put(ExactInputs(input_rows, spec)),
         .norm = PutNorm(data_, spec.norm, spec.columns, 5),
         .weights = weights_,
         .bias = spec.bias ? data_.Put(RandomFloats(rows, 7)) : nullptr,
         .activation = spec.activation,
         .gated = spec.gated,
         .accumulate = spec.accumulate,
         .scale = spec.scale,
         .coarse_tokens = spec.coarse_tokens,
         .input_bits = spec.input_bits};
  if (spec.chosen_rows) {
    std::vector<int32_t> chosen(spec.tokens);
    for (int i = 0; i < spec.tokens; ++i) chosen[i] = input_rows - 1 - 2 * i;
    op_.input_rows = data_.Put(chosen);
  }
  const int64_t outputs = spec.tokens * op_.output_width();
  op_.output = data_.Put(spec.accumulate ? RandomFloats(outputs, 8) : std::vector(outputs, kNan));
  Reserve(backend, op_);
}

InputMap RandomInputMap(int64_t columns, uint64_t seed) {
  InputMap map;
  if ((seed & 1) != 0) {
    map.order.resize(columns);
    std::iota(map.order.begin(), map.order.end(), 0);
    std::ranges::sort(map.order, {}, [&](int32_t input) { return RandomBits(seed, input); });
  }
  if ((seed & 2) != 0) map.scales = RandomFloats(columns, seed, 0.5F, 1.25F);
  return map;
}

std::vector<QuantMatrix> RandomSlices(QuantFormat format, int count, int64_t rows, int64_t columns,
                                      uint64_t seed) {
  const QuantMatrix all =
      QuantMatrix::Random(format, count * rows, columns, 1 / std::sqrt(columns), seed);
  std::vector<QuantMatrix> slices;
  slices.reserve(count);
  for (int i = 0; i < count; ++i) slices.push_back(all.Rows(i * rows, rows));
  return slices;
}

std::unique_ptr<Weights> PackStack(Backend& backend, const std::vector<QuantMatrix>& slices,
                                   Residence residence) {
  std::vector<const QuantMatrix*> pointers;
  pointers.reserve(slices.size());
  for (const QuantMatrix& slice : slices) pointers.push_back(&slice);
  return Require(backend.Pack(pointers, residence));
}

ExpertsProblem::ExpertsProblem(Backend& backend, const ExpertsCase& spec, Residence residence)
    : data_(backend) {
  const auto stack = [&](QuantFormat format, int64_t rows, int64_t columns) {
    auto slices = RandomSlices(format, spec.experts, rows, columns, 10 * stacks_.size());
    for (int i = 0; spec.input_maps && i < spec.experts; ++i)
      slices[i].set_input_map(RandomInputMap(columns, i));
    return stacks_.emplace_back(PackStack(backend, slices, residence)).get();
  };
  std::vector<int32_t> chosen;
  std::vector<int32_t> experts(spec.experts);
  for (int token = 0; token < spec.tokens; ++token) {
    std::iota(experts.begin(), experts.end(), 0);
    std::ranges::sort(experts, {},
                      [&](int32_t id) { return RandomBits(spec.crowded ? 0 : token, id); });
    chosen.insert(chosen.end(), experts.begin(), experts.begin() + spec.choices);
  }
  float* const residual = data_.Put(RandomFloats(spec.tokens * spec.width, 1));
  op_ = {.tokens = spec.tokens,
         .input = residual,
         .norm = PutNorm(data_, NormKind::kRms, spec.width, 5),
         .routes = {spec.choices, data_.Put(chosen),
                    data_.Put(RandomFloats(std::ssize(chosen), 2, 0.2F, 0.6F))},
         .weights = {stack(spec.format, spec.size, spec.width),
                     spec.gated ? stack(spec.up_format.value_or(spec.format), spec.size, spec.width)
                                : nullptr,
                     stack(spec.format, spec.width, spec.size)},
         .activation = spec.activation,
         .accumulate = spec.accumulate,
         .output = residual,
         .scale = 1.5F,
         .coarse_tokens = spec.coarse_tokens};
  if (spec.biases) {
    // Some of the sums then pass kSwigluLimit.
    const int64_t rows = (spec.stacks() - 1) * spec.size;
    op_.input_bias = data_.Put(RandomFloats(spec.experts * rows, 3, -9, 9));
    op_.output_bias = data_.Put(RandomFloats(spec.experts * spec.width, 4, -9, 9));
  }
  if (!spec.in_place) {
    const int64_t outputs = spec.tokens * spec.width;
    op_.output = data_.Put(spec.accumulate ? RandomFloats(outputs, 8) : std::vector(outputs, kNan));
  }
  Reserve(backend, op_);
}

std::vector<float> RandomRope(int positions, int size, uint64_t seed) {
  const int half = size / 2;
  std::vector<float> table = RandomFloats(int64_t{positions} * size, seed, -3, 3);
  for (float* row = table.data(); row != table.data() + table.size(); row += size) {
    for (int i = 0; i < half; ++i) {
      row[half + i] = std::sin(row[i]);
      row[i] = std::cos(row[i]);
    }
  }
  return table;
}

AttentionProblem::AttentionProblem(Backend& backend, const AttentionCase& spec) : data_(backend) {
  Batch most{.sequences = static_cast<int>(spec.runs.size())};
  for (const RunCase& run : spec.runs) {
    most.tokens += run.length;
    most.longest_context = std::max(most.longest_context, run.position + run.length);
  }
  most.tokens = std::max(most.tokens, std::min(kFillChunk, most.longest_context));
  Reserve(backend, AttentionOp{.batch = most, .shape = spec.shape});

  const int size = spec.shape.head_size;
  const NormKind norm = spec.head_norms ? NormKind::kRms : NormKind::kNone;
  const int64_t cache_bytes =
      PagesOf(spec.runs) * (backend.KvPageBytes(spec.shape) + spec.page_gap);
  const bool shares = spec.source == KvSource::kCache;
  op_ = {.shape = spec.shape,
         .source = shares ? KvSource::kKeysAndValues : spec.source,
         .extra_width = spec.extra_width,
         .query_norm =
             PutNorm(data_, norm, spec.norms_span_heads ? spec.shape.heads * size : size, 11),
         .key_norm =
             PutNorm(data_, norm, spec.norms_span_heads ? spec.shape.kv_heads * size : size, 13),
         .norms_span_heads = spec.norms_span_heads,
         .value_norm = PutNorm(data_, spec.value_norm ? NormKind::kRms : NormKind::kNone, size, 17),
         .rope = spec.rope ? data_.Put(RandomRope(most.longest_context, size - spec.unrotated))
                           : nullptr,
         .unrotated = spec.unrotated,
         // Scores then have a deviation of about 2: far from an even average.
         .scale = (spec.head_norms ? 3 : 6) / std::sqrt(static_cast<float>(size)),
         .score_cap = spec.score_cap,
         .query_scaling = spec.query_scaling,
         .sinks = spec.sinks ? data_.Put(RandomFloats(spec.shape.heads, 19, 0, 8)) : nullptr,
         .window = spec.window,
         .cache =
             data_.Put(std::vector(cache_bytes, spec.empty_cache ? std::byte{0} : std::byte{0xFF})),
         .page_gap = spec.page_gap};
  if (spec.smoothed) {
    const int64_t channels = int64_t{spec.shape.kv_heads} * size;
    op_.smoothing = {data_.Put(RandomFloats(channels, 21, -0.3F, 0.3F)),
                     data_.Put(RandomFloats(channels, 22, 0.5F, 1))};
  }
  if (spec.short_rope) {
    std::vector<int32_t> short_tokens(most.tokens);
    for (int i = 1; i < most.tokens; i += 2) short_tokens[i] = 1;
    op_.short_rope = data_.Put(RandomRope(most.longest_context, size - spec.unrotated, 23));
    op_.short_tokens = data_.Put(short_tokens);
  }

  const std::vector<std::vector<int32_t>> tables = ShuffledTables(spec.runs);
  for (size_t i = 0; i < spec.runs.size(); ++i) {
    const int filled = spec.runs[i].position + (shares ? spec.runs[i].length : 0);
    for (int done = 0; done < filled && !spec.empty_cache; done += kFillChunk) {
      SetStep({{done, std::min(kFillChunk, filled - done)}}, {tables[i]}, 100 + i + done);
      Run();
    }
  }
  op_.source = spec.source;
  SetStep(spec.runs, tables, 15);
}

void AttentionProblem::SetStep(const std::vector<RunCase>& runs,
                               const std::vector<std::vector<int32_t>>& tables, uint64_t seed) {
  op_.batch = data_.PutBatch(runs, tables, op_.window);
  const int64_t tokens = op_.batch.tokens;
  op_.qkv = data_.Put(RandomFloats(tokens * op_.row_width(), seed));
  op_.output = data_.Put(std::vector(tokens * op_.shape.heads * op_.shape.head_size, kNan));
}

AddNormedProblem::AddNormedProblem(Backend& backend, const ElementwiseCase& spec)
    : data_(backend),
      op_{.tokens = spec.tokens,
          .width = spec.width,
          .input = data_.Put(RandomFloats(spec.tokens * spec.width, 1, -2, 2)),
          .norm = PutNorm(data_, NormKind::kRms, spec.width, 5),
          .output = data_.Put(RandomFloats(spec.tokens * spec.width, 2))} {}

// With peaked logits, a draw seldom falls within rounding error of the edge between two tokens.
std::vector<float> LogitsOf(const SampleCase& spec) {
  std::vector<float> logits = RandomFloats(int64_t{spec.rows} * spec.vocabulary, 3, -4, 4);
  for (size_t i = 0; i < logits.size(); ++i) {
    float& logit = logits[i];
    if (spec.shape == LogitShape::kBell)
      logit = 0.75F * logit + 6 * (RandomUnit(6, i) + RandomUnit(7, i) - 1);
    if (spec.shape == LogitShape::kFlat) logit = i % spec.vocabulary == 1 ? -20 : 1 + logit / 8192;
    if (spec.shape == LogitShape::kEqual) logit = -1.5F;
    if (spec.ties) logit = std::round(logit);
    if (spec.shape == LogitShape::kPeaked && RandomBits(4, i) % spec.vocabulary >= 300) logit -= 40;
    if (spec.masked && RandomBits(5, i) % 20 != 0) logit = -kInfinity;
  }
  return logits;
}

SampleProblem::SampleProblem(Backend& backend, const SampleCase& spec) : data_(backend) {
  std::vector<RunCase> runs;
  std::vector<int32_t> row_tokens;
  std::vector<SampleRequest> requests;
  std::vector<int32_t> tokens;
  for (int row = 0; row < spec.rows; ++row) {
    const int length = spec.history + 7 * (row % 5);
    runs.push_back({0, length});
    for (int i = 0; i < length; ++i) tokens.push_back(RandomBits(row, i) % spec.vocabulary);
    row_tokens.push_back(static_cast<int32_t>(tokens.size()) - 1);
    requests.push_back({spec.settings, 3 + row % 11, spec.forced ? tokens.back() : kNoToken,
                        spec.forced || row % 4 != 3});
    requests.back().settings.seed = RandomBits(17, row);
  }
  const Batch batch = data_.PutBatch(runs, ShuffledTables(runs));
  int32_t* history = data_.Put(std::vector<int32_t>(PagesOf(runs) * kPageTokens, -1));
  backend.Run(RecordTokensOp{.batch = batch, .tokens = data_.Put(tokens), .history = history});
  op_ = {.batch = batch,
         .rows = spec.rows,
         .vocabulary = spec.vocabulary,
         .logits = data_.Put(LogitsOf(spec)),
         .row_tokens = data_.Put(row_tokens),
         .requests = data_.Put(requests),
         .history = history,
         .results = data_.Put(std::vector(spec.rows, SampleResult{-7, kNan}))};
  Reserve(backend, op_);
}

}  // namespace bitsift
