// The checks of the operations that read packed weights, against PlainDots.

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "kernels/cuda/checks/checks.h"
#include "kernels/cuda/checks/comparison.h"
#include "kernels/cuda/checks/plain_dots.h"
#include "kernels/cuda/experts/experts.h"
#include "kernels/host_backend.h"
#include "kernels/reference/reference.h"

namespace bitsift::gpu {
namespace {

std::string NameOf(const Weights& matrix) {
  return absl::StrFormat(
      "%d x %d of %s%s", matrix.rows(), matrix.columns(),
      FormatName(matrix.format()) +
          (PackedWeights::FormatOf(&matrix).scale_type != matrix.format().scale_type ? " as f16"
                                                                                     : ""),
      matrix.input_maps().empty() ? "" : " with an input map");
}

const char* NameOfPrecision(int coarse_tokens, int tokens) {
  return coarse_tokens == 0 ? "" : coarse_tokens == tokens ? ", coarse" : ", partly coarse";
}

// Such as "hopper128 and tiled64".
template <typename T>
std::string NameOfKernels(const Device& device, const T& op) {
  std::vector<std::string> names;
  for (const GemmCase& gemm : CasesOf(device, op)) {
    const KernelChoice choice = device.plan.Choose(device.queue, gemm);
    // One choice may split a small batch and not a large one, which is other code.
    const bool is_split = gemm.GridOf(device.queue, choice).split_steps > 0;
    std::string name = NameOf(choice) + (is_split ? " with split-K" : "");
    if (std::ranges::count(names, name) == 0) names.push_back(std::move(name));
  }
  return absl::StrJoin(names, " and ");
}

const char* NameOf(Activation activation) {
  switch (activation) {
    case Activation::kSilu: return ", with SiLU";
    case Activation::kGeluTanh: return ", with approximate GELU";
    case Activation::kGelu: return ", with GELU";
    case Activation::kReluSquared: return ", with squared ReLU";
    case Activation::kClampedSwiglu: return ", with clamped SwiGLU";
    case Activation::kNone: break;
  }
  return "";
}

// At least ten standard deviations of the rounding of both operands, and more than the worst case
// of a sum that one term dominates. A weight is rounded on the scale of its group, not its own.
Expected WithTolerance(const Dot& dot, Codec codec, GemmType activations) {
  const double size = double{dot.weights_peak} * dot.inputs_norm;
  double tolerance = (MultipliesInBf16(codec) ? 0x1p-6 : 0x1p-7) * (size + std::abs(dot.sum));
  if (!HasByteKernels(codec)) return {dot.sum, tolerance};
  if (activations == GemmType::kInt8)
    tolerance += 0x1p-5 * (size + double{dot.inputs_peak} * dot.weights_norm);
  if (activations == GemmType::kFp8) tolerance += 0.4 * dot.terms_norm;
  return {dot.sum, tolerance};
}

Expected Activated(Activation activation, const Expected& x) {
  constexpr double kSteepestSlope = 1.13;  // GELU's
  if (activation == Activation::kNone) return x;
  const double value = reference::Activate(activation, x.value);
  if (activation == Activation::kReluSquared) return {value, (x * x).tolerance};
  return {value, kSteepestSlope * x.tolerance + 0x1p-16 * std::abs(x.value)};
}

Expected Gated(Activation activation, const Expected& gate, Expected up) {
  if (activation == Activation::kClampedSwiglu) {
    up.value = std::clamp<double>(up.value, -kSwigluLimit, kSwigluLimit);
    up = up + Expected{1};
  }
  return Activated(activation, gate) * up;
}

absl::StatusOr<std::vector<Dot>> Solve(const DeviceUnderTest& subject, const Weights& stack,
                                       Precision precision, const Inputs& inputs,
                                       const std::vector<Dot>& dots) {
  if (dots.empty()) return dots;
  ASSIGN_OR_RETURN(const Buffer buffer, CopyToDevice(subject.backend, dots));
  LaunchPlainDots(subject.queue, stack, precision, inputs, As<Dot>(buffer),
                  static_cast<int>(dots.size()));
  RETURN_IF_ERROR(CudaStatus(cudaGetLastError(), "starting a plain GEMM"));
  return CopyToHost(subject.backend, As<Dot>(buffer), std::ssize(dots));
}

// One output of a linear operation.
struct Cell {
  int token = 0;
  int64_t column = 0;
};

// The first and the last output, and between them about eight in each tile of 128 rows and 128
// tokens. So every block of a launch is seen, for the cost of a few GEMMs of one token.
std::vector<Cell> SpreadCells(int tokens, int64_t width) {
  constexpr int64_t kLeastCells = 128;
  constexpr int64_t kTokenStride = 7919;  // a prime, so that all tokens take turns
  const int64_t count = std::max(kLeastCells, CeilDiv(width, kStripRows) * CeilDiv(tokens, 128));
  std::vector<Cell> cells = {{0, 0}, {tokens - 1, width - 1}};
  for (int64_t i = 0; i < count; ++i) {
    const auto jitter = static_cast<int64_t>(RandomBits(tokens, i) % width);
    cells.push_back({static_cast<int>(i * kTokenStride % tokens), (i * width + jitter) / count});
  }
  return cells;
}

// For each cell, the dot product with the row that is `shift` past its column, among the rows of
// all the matrices.
absl::StatusOr<std::vector<Expected>> PlainSums(const DeviceUnderTest& subject, const LinearOp& op,
                                                std::span<const Cell> cells, int64_t shift) {
  const Inputs inputs{op.input, op.input_rows, static_cast<int>(op.columns()), op.norm};
  std::vector<Expected> sums(cells.size());
  for (const Weights* matrix : op.weights) {
    for (const Precision precision : {Precision::kCoarse, Precision::kFull}) {
      std::vector<Dot> dots;
      std::vector<size_t> places;
      for (size_t i = 0; i < cells.size(); ++i) {
        const int64_t row = cells[i].column + shift;
        if (row < 0 || row >= matrix->rows()) continue;
        if (PrecisionOf(cells[i].token, op.coarse_tokens) != precision) continue;
        dots.push_back({cells[i].token, static_cast<int>(row)});
        places.push_back(i);
      }
      ASSIGN_OR_RETURN(dots, Solve(subject, *matrix, precision, inputs, dots));
      for (size_t i = 0; i < dots.size(); ++i) {
        sums[places[i]] =
            WithTolerance(dots[i], matrix->format().codec, subject.queue.options.activations);
      }
    }
    shift -= matrix->rows();
  }
  return sums;
}

// `before` is what the output held, if the operation adds to it.
absl::Status CheckCells(const DeviceUnderTest& subject, const LinearOp& op,
                        std::span<const Cell> cells, const std::vector<float>& before,
                        const std::vector<float>& output) {
  const int64_t width = op.output_width();
  ASSIGN_OR_RETURN(std::vector<float> bias,
                   CopyToHost(subject.backend, op.bias, op.gated ? 2 * width : width));
  bias.resize(2 * width);
  ASSIGN_OR_RETURN(const std::vector<Expected> sums, PlainSums(subject, op, cells, 0));
  ASSIGN_OR_RETURN(const std::vector<Expected> partners, PlainSums(subject, op, cells, width));
  for (size_t i = 0; i < cells.size(); ++i) {
    const auto [token, column] = cells[i];
    const Expected sum = sums[i] + Expected{bias[column]};
    Expected result = op.gated
                          ? Gated(op.activation, sum, partners[i] + Expected{bias[width + column]})
                          : Activated(op.activation, sum);
    result = result * Expected{op.scale};
    if (op.accumulate) result = result + Expected{before[token * width + column]};
    RETURN_IF_ERROR(result.Check(output[token * width + column], token, column));
  }
  return absl::OkStatus();
}

// For an operation that leaves most outputs at minus infinity. Each token's best is what matters.
absl::Status CheckBestOutputs(const DeviceUnderTest& subject, const LinearOp& linear) {
  const int64_t width = linear.output_width();
  ASSIGN_OR_RETURN(const auto output,
                   CopyToHost(subject.backend, linear.output, linear.tokens * width));
  std::vector<Cell> cells;
  for (int token = 0; token < linear.tokens; ++token) {
    const std::span<const float> row(&output[token * width], width);
    const auto best = std::ranges::max_element(row);
    if (*best != -INFINITY) cells.push_back({token, best - row.begin()});
  }
  return CheckCells(subject, linear, cells, {}, output);
}

// The first token's best outputs, the best first. A NaN counts as infinity.
std::vector<Cell> LeadingCells(std::span<const float> outputs) {
  std::vector<Cell> cells(outputs.size());
  for (int64_t column = 0; column < std::ssize(outputs); ++column) cells[column].column = column;
  const auto count = std::min<ptrdiff_t>(kMaxRescoredTopK, std::ssize(cells));
  std::ranges::partial_sort(cells, cells.begin() + count, std::greater(), [&](const Cell& cell) {
    return std::isnan(outputs[cell.column]) ? INFINITY : outputs[cell.column];
  });
  cells.resize(count);
  return cells;
}

// Rank by rank, since rounding may swap rows that are nearly equal.
absl::Status CheckLeadingOutputs(const DeviceUnderTest& subject, const LinearOp& linear,
                                 std::span<const float> whole, std::span<const float> kept) {
  const std::vector<Cell> wanted = LeadingCells(whole);
  const std::vector<Cell> found = LeadingCells(kept);
  ASSIGN_OR_RETURN(const std::vector<Expected> sums, PlainSums(subject, linear, wanted, 0));
  const double tolerance =
      std::ranges::max(sums, {}, &Expected::tolerance).tolerance * std::abs(linear.scale);
  for (size_t rank = 0; rank < wanted.size(); ++rank) {
    const int64_t column = wanted[rank].column;
    const Expected expected = Expected{whole[column]} + Expected{0, tolerance};
    RETURN_IF_ERROR(expected.Check(kept[found[rank].column], 0, column));
  }
  return absl::OkStatus();
}

// Every `stride`-th row of a slice, for one token.
std::vector<Dot> RowsOf(const Weights& stack, int slice, int token, int stride = 1) {
  std::vector<Dot> dots;
  for (int row = 0; row < stack.rows(); row += stride) dots.push_back({token, row, slice});
  return dots;
}

// Prime, so that the outputs that are checked fall on all the rows of a strip.
constexpr int kExpertOutputStride = 7;

// Zeros, if the operation has no such biases.
absl::StatusOr<std::vector<float>> BiasOfExpert(Backend& backend, const float* biases, int expert,
                                                int64_t rows) {
  if (biases == nullptr) return std::vector<float>(rows);
  return CopyToHost(backend, biases + expert * rows, rows);
}

// What one expert makes of one token, before its weight: every kExpertOutputStride-th output.
absl::StatusOr<std::vector<Expected>> PlainExpert(const DeviceUnderTest& subject,
                                                  const ExpertsOp& op, int token, int expert) {
  const auto [gate, up, down] = op.weights;
  const Precision precision = PrecisionOf(token, op.coarse_tokens);
  const auto expected = [](const Dot& dot, const Weights* stack, std::span<const float> bias) {
    return WithTolerance(dot, stack->format().codec, GemmType::k16Bit) + Expected{bias[dot.row]};
  };
  ASSIGN_OR_RETURN(
      const std::vector<float> input_bias,
      BiasOfExpert(subject.backend, op.input_bias, expert, gate->rows() * (up != nullptr ? 2 : 1)));
  ASSIGN_OR_RETURN(const std::vector<float> output_bias,
                   BiasOfExpert(subject.backend, op.output_bias, expert, down->rows()));
  const Inputs inputs{op.input, nullptr, static_cast<int>(gate->columns()), op.norm};
  const std::vector<Dot> rows = RowsOf(*gate, expert, token);
  ASSIGN_OR_RETURN(const std::vector<Dot> gates, Solve(subject, *gate, precision, inputs, rows));
  std::vector<Dot> ups;
  if (up != nullptr) {
    ASSIGN_OR_RETURN(ups, Solve(subject, *up, precision, inputs, rows));
  }
  const std::span up_bias = std::span(input_bias).last(rows.size());
  std::vector<float> hidden;
  double squared_tolerances = 0;
  for (size_t i = 0; i < rows.size(); ++i) {
    const Expected sum = expected(gates[i], gate, input_bias);
    const Expected value = up != nullptr ? Gated(op.activation, sum, expected(ups[i], up, up_bias))
                                         : Activated(op.activation, sum);
    hidden.push_back(static_cast<float>(value.value));
    squared_tolerances += value.tolerance * value.tolerance;
  }

  ASSIGN_OR_RETURN(const Buffer buffer, CopyToDevice(subject.backend, hidden));
  ASSIGN_OR_RETURN(const std::vector<Dot> dots,
                   Solve(subject, *down, precision,
                         {.values = As<float>(buffer), .columns = static_cast<int>(hidden.size())},
                         RowsOf(*down, expert, 0, kExpertOutputStride)));
  // The errors of the hidden values are independent, so they add up in squares.
  const double typical_tolerance = std::sqrt(squared_tolerances / hidden.size());
  std::vector<Expected> outputs;
  outputs.reserve(dots.size());
  for (const Dot& dot : dots) {
    outputs.push_back(expected(dot, down, output_bias) +
                      Expected{0, dot.weights_norm * typical_tolerance});
  }
  return outputs;
}

// Every kExpertOutputStride-th output of the whole operation, for one token. Call it before the
// operation runs.
absl::StatusOr<std::vector<Expected>> PlainExperts(const DeviceUnderTest& subject,
                                                   const ExpertsOp& op, int token) {
  Backend& backend = subject.backend;
  const int64_t width = op.weights.down->rows();
  const int64_t choices = op.routes.choices;
  ASSIGN_OR_RETURN(const auto before, CopyToHost(backend, op.output + token * width, width));
  ASSIGN_OR_RETURN(const auto experts,
                   CopyToHost(backend, op.routes.experts + token * choices, choices));
  ASSIGN_OR_RETURN(const auto weights,
                   CopyToHost(backend, op.routes.weights + token * choices, choices));
  std::vector<Expected> results;
  for (int64_t i = 0; i < width; i += kExpertOutputStride)
    results.push_back({op.accumulate ? before[i] : 0});
  for (int choice = 0; choice < choices; ++choice) {
    ASSIGN_OR_RETURN(const auto outputs, PlainExpert(subject, op, token, experts[choice]));
    for (size_t i = 0; i < results.size(); ++i)
      results[i] = results[i] + outputs[i] * Expected{op.scale * weights[choice]};
  }
  return results;
}

}  // namespace

std::string KindOf(const DeviceUnderTest& subject, const LinearOp& op) {
  std::string kind = op.gated ? "the gated GEMM of " : "the GEMM of ";
  for (const Weights* matrix : op.weights) absl::StrAppend(&kind, NameOf(*matrix), ", ");
  // The small-batch kernel prepares a single token in another way.
  return absl::StrCat(kind, "by ", NameOfKernels(*subject.device, op),
                      op.tokens == 1 ? ", with one token" : ", with a batch",
                      op.norm.kind != NormKind::kNone ? ", normed" : "", NameOf(op.activation),
                      op.accumulate ? ", accumulating" : "",
                      NameOfPrecision(op.coarse_tokens, op.tokens));
}

absl::Status RunChecked(const DeviceUnderTest& subject, const LinearOp& op) {
  Backend& backend = subject.backend;
  const int64_t outputs = op.tokens * op.output_width();
  ASSIGN_OR_RETURN(const auto before, CopyToHost(backend, op.output, op.accumulate ? outputs : 0));
  // A kernel that writes nothing must not pass on what an earlier one left. All ones are a NaN.
  if (!op.accumulate)
    cudaMemsetAsync(op.output, 0xFF, outputs * sizeof(float), subject.queue.stream);
  backend.Run(op);
  ASSIGN_OR_RETURN(const auto output, CopyToHost(backend, op.output, outputs));
  return CheckCells(subject, op, SpreadCells(op.tokens, op.output_width()), before, output);
}

std::string KindOf(const DeviceUnderTest& /*subject*/, const ChosenRowsOp& op) {
  return absl::StrCat("the GEMM of chosen rows of ", NameOf(*op.linear.weights[0]),
                      NameOfPrecision(op.linear.coarse_tokens, op.linear.tokens));
}

absl::Status RunChecked(const DeviceUnderTest& subject, const ChosenRowsOp& op) {
  subject.backend.Run(op);
  return CheckBestOutputs(subject, op.linear);
}

std::string KindOf(const DeviceUnderTest& /*subject*/, const RescoreOp& op) {
  return absl::StrCat("the rescoring of ", NameOf(*op.linear.weights[0]));
}

// The operation is tried with the largest `top_k` first, where it is likeliest to drop a row.
absl::Status RunChecked(const DeviceUnderTest& subject, const RescoreOp& op) {
  Backend& backend = subject.backend;
  const LinearOp& linear = op.linear;
  const auto rescore = [&](const SampleRequest* requests) {
    // The step's own scan may have been dropped as a repeat.
    backend.Run(op.Scan());
    backend.Run(RescoreOp{linear, requests, op.scratch, op.rows_read, op.copy});
  };
  const int64_t width = linear.output_width();
  backend.Run(linear);
  ASSIGN_OR_RETURN(const auto whole, CopyToHost(backend, linear.output, width));
  const SampleRequest top_k{.settings = {.temperature = 1, .top_k = kMaxRescoredTopK}};
  ASSIGN_OR_RETURN(const Buffer requests, CopyToDevice(backend, std::vector(linear.tokens, top_k)));
  rescore(As<SampleRequest>(requests));
  ASSIGN_OR_RETURN(const auto kept, CopyToHost(backend, linear.output, width));
  RETURN_IF_ERROR(CheckLeadingOutputs(subject, linear, whole, kept));
  rescore(op.requests);
  return CheckBestOutputs(subject, linear);
}

std::string KindOf(const DeviceUnderTest& subject, const ExpertsOp& op) {
  const auto [gate, up, down] = op.weights;
  return absl::StrFormat(
      "the experts of %s%s and %s, by %s%s%s%s%s%s%s", NameOf(*gate),
      up != nullptr ? ", " + NameOf(*up) : "", NameOf(*down), NameOfKernels(*subject.device, op),
      // A small batch is combined in the last GEMM, and one token is prepared in another way.
      op.tokens == 1                       ? ", with one token"
      : op.tokens <= kMostSmallBatchTokens ? ", with a small batch"
                                           : "",
      NameOf(op.activation), op.input_bias != nullptr ? ", with input biases" : "",
      op.output_bias != nullptr ? ", with output biases" : "",
      op.accumulate ? ", accumulating" : "", NameOfPrecision(op.coarse_tokens, op.tokens));
}

// A token costs all the rows of its experts, so only the first and the last are checked.
absl::Status RunChecked(const DeviceUnderTest& subject, const ExpertsOp& op) {
  const int64_t width = op.weights.down->rows();
  const std::array tokens = {0, op.tokens - 1};
  std::array<std::vector<Expected>, tokens.size()> expected;
  for (size_t i = 0; i < tokens.size(); ++i) {
    ASSIGN_OR_RETURN(expected[i], PlainExperts(subject, op, tokens[i]));
  }
  if (!op.accumulate && op.output != op.input)
    cudaMemsetAsync(op.output, 0xFF, op.tokens * width * sizeof(float), subject.queue.stream);
  subject.backend.Run(op);
  for (size_t i = 0; i < tokens.size(); ++i) {
    ASSIGN_OR_RETURN(const auto output,
                     CopyToHost(subject.backend, op.output + tokens[i] * width, width));
    for (int64_t column = 0; column < width; column += kExpertOutputStride) {
      RETURN_IF_ERROR(
          expected[i][column / kExpertOutputStride].Check(output[column], tokens[i], column));
    }
  }
  return absl::OkStatus();
}

absl::Status CheckPacking(const DeviceUnderTest& subject, const Weights& packed,
                          const QuantMatrix& last) {
  constexpr int kRows = 64;
  const std::vector<float> input = SeededValues(last.columns(), 1);
  ASSIGN_OR_RETURN(const Buffer buffer, CopyToDevice(subject.backend, input));
  ASSIGN_OR_RETURN(
      const std::vector<Dot> dots,
      Solve(subject, packed, Precision::kFull,
            {.values = As<float>(buffer), .columns = static_cast<int>(last.columns())},
            RowsOf(packed, packed.slices() - 1, 0, static_cast<int>(last.rows() / kRows) | 1)));
  std::vector<float> weights(last.columns());
  for (const Dot& dot : dots) {
    last.DecodeRow(dot.row, weights);
    double peak = 0;
    for (const float weight : weights) peak = std::max<double>(peak, std::abs(weight));
    // Only f32 weights are rounded, to f16.
    const Expected expected{reference::Dot(weights, input.data()),
                            0x1p-8 * peak * std::sqrt(weights.size())};
    RETURN_IF_ERROR(WithContext(expected.Check(dot.sum, 0, dot.row),
                                "the GPU decodes " + NameOf(packed) + " wrongly"));
  }
  return absl::OkStatus();
}

}  // namespace bitsift::gpu
