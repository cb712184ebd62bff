#include "server/quantize/methods/module_fitting.h"

#include "base/check.h"
#include "base/status.h"

namespace bitsift::quantizer {

std::vector<FitTarget> FitContext::TargetsOf(const model::ModuleSpec& layout,
                                             HostModule& module) const {
  std::vector<FitTarget> targets;
  for (size_t i = 0; i < module.stacks.size(); ++i) {
    const std::string& name = NameOf(layout.stacks[i]);
    for (size_t slice = 0; slice < module.stacks[i].size(); ++slice) {
      targets.push_back({&module.stacks[i][slice], choices.at(name), &findings.errors[name],
                         &module.changes[{i, slice}], IsGate(layout.stacks[i])});
    }
  }
  return targets;
}

Row PositionWeights(int64_t tokens) {
  constexpr float kFirstShare = 1.0F / 32;
  Row weights = Row::Ones(tokens);
  weights[0] = std::sqrt(1 + kFirstShare * tokens);
  return weights;
}

absl::StatusOr<Moments> NormedMoments(Workbench& bench, const HostModule& module,
                                      const Streams& streams) {
  const model::ModelSpec& spec = bench.spec();
  if (streams.student.empty()) return Moments{};
  const bool distills = !streams.teacher.empty();
  const int64_t width = streams.student[0].residual.cols();
  MomentSum sum(bench, width, distills ? width : 0);
  for (size_t i = 0; i < streams.student.size(); ++i) {
    const Matrix inputs = Normalize(spec, module, streams.student[i].residual);
    Matrix misses;
    if (distills) {
      misses = Normalize(spec, module, streams.teacher[i].residual);
      misses -= inputs;
    }
    sum.Add(inputs, misses, PositionWeights(inputs.rows()));
  }
  return std::move(sum).Finish();
}

absl::Status FitReader(const FitContext& context, const model::ModuleSpec& layout,
                       HostModule& module, const Streams& streams, const HostModule* normed) {
  FitProblem problem{.targets = context.TargetsOf(layout, module), .bias = module.bias};
  ASSIGN_OR_RETURN(problem.moments,
                   NormedMoments(context.bench, normed != nullptr ? *normed : module, streams));
  if (normed == nullptr) problem.channels = Ascending(std::ssize(module.norm_weight));
  ASSIGN_OR_RETURN(const InputChange change,
                   Fit(std::move(problem), context.recipe, context.bench.pool()));
  if (change.divisors.size() > 0) DivideNorm(module, change.divisors);
  return absl::OkStatus();
}

absl::Status RoundModule(const FitContext& context, const model::ModuleSpec& layout,
                         HostModule& module) {
  return Fit({.targets = context.TargetsOf(layout, module)}, context.recipe, context.bench.pool())
      .status();
}

Streams OutputsOf(Workbench& bench, ReaderMatrix matrix, const DeviceModules& student,
                  const DeviceModules& teacher, const Streams& streams) {
  const auto read = [&](const DeviceModules& weights, const std::vector<Window>& stream) {
    std::vector<Window> outputs;
    outputs.reserve(stream.size());
    for (const Window& window : stream) {
      outputs.push_back(
          {bench.Read({.norm = weights.modules[matrix.normed].norm,
                       .matrices = {weights.modules[matrix.module].matrices[matrix.stack]}},
                      window.residual)});
    }
    return outputs;
  };
  return {read(student, streams.student), read(teacher, streams.teacher)};
}

void DivideNorm(HostModule& module, const Row& divisors) {
  AsRow(module.norm_weight).array() /= divisors.array();
  if (!module.norm_bias.empty()) AsRow(module.norm_bias).array() /= divisors.array();
}

bool CanRescaleHidden(const HostModule& mlp_input, Activation activation) {
  return mlp_input.stacks.size() == 2 && activation != Activation::kClampedSwiglu &&
         CanRescaleOutputs(mlp_input, 1);
}

bool CanRescaleOutputs(const HostModule& producer, size_t stack) {
  return IsQuantized(producer.stacks[stack][0].format().codec);
}

void ChangeOutputs(HostModule& producer, size_t stack, const InputChange& change) {
  if (!change.kept.empty()) {
    std::vector<float> bias;
    int64_t first_row = 0;
    for (size_t i = 0; i < producer.stacks.size(); ++i) {
      for (const int64_t row : change.kept) {
        if (!producer.bias.empty()) bias.push_back(producer.bias[first_row + row]);
      }
      QuantMatrix& matrix = producer.stacks[i][0];
      first_row += matrix.rows();
      matrix = matrix.Rows(change.kept);
      producer.changes[{i, 0}].kept_outputs = change.kept;
    }
    producer.bias = std::move(bias);
  }
  DCHECK(producer.bias.empty() || stack + 1 == producer.stacks.size());
  producer.changes[{stack, 0}].output_divisors = change.divisors;
  QuantMatrix& matrix = producer.stacks[stack][0];
  const int64_t count = change.divisors.size();
  for (int64_t i = 0; i < count; ++i) {
    const int64_t row = matrix.rows() - count + i;
    matrix.set_row_factor(row, matrix.row_factor(row) / change.divisors[i]);
    if (!producer.bias.empty()) producer.bias.end()[i - count] /= change.divisors[i];
  }
}

}  // namespace bitsift::quantizer
