#include "server/quantize/methods/module_fitting.h"

#include "base/status.h"

namespace bitsift::quantizer {

std::vector<FitTarget> FitContext::TargetsOf(const model::ModuleSpec& layout, HostModule& module,
                                             int slice) const {
  std::vector<FitTarget> targets;
  for (size_t i = 0; i < module.stacks.size(); ++i) {
    const std::string& name = NameOf(layout.stacks[i]);
    targets.push_back({&module.stacks[i][slice], choices.at(name), &findings.errors[name],
                       &module.changes[{i, slice}]});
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
  const bool distills = !streams.teacher.empty();
  MomentSum sum(bench, spec.hidden_size, distills ? spec.hidden_size : 0);
  for (size_t i = 0; i < streams.student.size(); ++i) {
    const Matrix inputs = Normalize(spec, module, streams.student[i]);
    Matrix misses;
    if (distills) {
      misses = Normalize(spec, module, streams.teacher[i]);
      misses -= inputs;
    }
    sum.Add(inputs, misses, PositionWeights(inputs.rows()));
  }
  return std::move(sum).Finish();
}

absl::Status FitReader(const FitContext& context, const model::ModuleSpec& layout,
                       HostModule& module, const Streams& streams, bool may_rescale) {
  FitProblem problem{.targets = context.TargetsOf(layout, module, 0), .bias = module.bias};
  ASSIGN_OR_RETURN(problem.moments, NormedMoments(context.bench, module, streams));
  if (may_rescale) problem.channels = Ascending(std::ssize(module.norm_weight));
  ASSIGN_OR_RETURN(const InputChange change,
                   Fit(std::move(problem), context.recipe, context.bench.pool()));
  if (change.divisors.size() > 0) DivideNorm(module, change.divisors);
  return absl::OkStatus();
}

void DivideNorm(HostModule& module, const Row& divisors) {
  AsRow(module.norm_weight).array() /= divisors.array();
  if (!module.norm_bias.empty()) AsRow(module.norm_bias).array() /= divisors.array();
}

bool CanRescaleOutputs(const HostModule& producer, int slice) {
  return IsQuantized(producer.stacks.back()[slice].format().codec);
}

void ChangeOutputs(HostModule& producer, int slice, const InputChange& change) {
  if (!change.kept.empty()) {
    std::vector<float> bias;
    int64_t first_row = 0;
    for (std::vector<QuantMatrix>& stack : producer.stacks) {
      for (const int64_t row : change.kept) {
        if (!producer.bias.empty()) bias.push_back(producer.bias[first_row + row]);
      }
      first_row += stack[slice].rows();
      stack[slice] = stack[slice].Rows(change.kept);
    }
    producer.bias = std::move(bias);
    for (size_t i = 0; i < producer.stacks.size(); ++i)
      producer.changes[{i, slice}].kept_outputs = change.kept;
  }
  producer.changes[{producer.stacks.size() - 1, slice}].output_divisors = change.divisors;
  QuantMatrix& last = producer.stacks.back()[slice];
  const int64_t count = change.divisors.size();
  for (int64_t i = 0; i < count; ++i) {
    const int64_t row = last.rows() - count + i;
    last.set_row_factor(row, last.row_factor(row) / change.divisors[i]);
    if (!producer.bias.empty()) producer.bias.end()[i - count] /= change.divisors[i];
  }
}

}  // namespace bitsift::quantizer
