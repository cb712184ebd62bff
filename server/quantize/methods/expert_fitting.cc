#include "server/quantize/methods/expert_fitting.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "base/status.h"
#include "server/quantize/methods/rescaling.h"

namespace bitsift::quantizer {
namespace {

// The tokens of one window that go to one expert.
struct RoutedTokens {
  size_t window = 0;
  Indexes tokens;
  std::vector<float> weights;
};
using Routed = std::vector<RoutedTokens>;

// Moves each expert's matrices and bias into a module of its own, which has no norm.
HostModules SplitExperts(HostModule& all) {
  HostModules experts(all.stacks[0].size());
  const size_t width = all.bias.size() / experts.size();
  for (size_t expert = 0; expert < experts.size(); ++expert) {
    HostModule& own = experts[expert];
    for (size_t i = 0; i < all.stacks.size(); ++i) {
      own.stacks.emplace_back().push_back(std::move(all.stacks[i][expert]));
      own.changes[{i, 0}] = std::move(all.changes[{i, expert}]);
    }
    const auto bias = std::span(all.bias).subspan(expert * width, width);
    own.bias.assign(bias.begin(), bias.end());
  }
  return experts;
}

void JoinExperts(HostModules experts, HostModule& all) {
  all.bias.clear();
  for (size_t expert = 0; expert < experts.size(); ++expert) {
    HostModule& own = experts[expert];
    for (size_t i = 0; i < all.stacks.size(); ++i) {
      all.stacks[i][expert] = std::move(own.stacks[i][0]);
      all.changes[{i, expert}] = std::move(own.changes[{i, 0}]);
    }
    all.bias.insert(all.bias.end(), own.bias.begin(), own.bias.end());
  }
}

// The routed experts, or the shared one.
struct ExpertGroup {
  int input = 0;  // indexes into the layer's modules
  int output = 0;
  Activation activation = Activation::kNone;
  int pruned_size = 0;
  const Streams& streams;
  const HostModule& normed;  // whose norm, if any, comes between `streams` and the experts
};

class MixtureFitter {
 public:
  MixtureFitter(const FitContext& context, const MixtureTask& task, HostModules& layer,
                Streams& streams)
      : context_(context),
        task_(task),
        bench_(context.bench),
        spec_(bench_.spec()),
        mixture_(task.pruned),
        layout_(model::DescribeLayer(spec_, task.index.layer)),
        first_(layout_.blocks[task.index.block].first),
        layer_(layer),
        streams_(streams) {}

  absl::Status Run() {
    for (int normed = first_; normed < first_ + model::kMixtureModules; ++normed)
      RETURN_IF_ERROR(RescaleInputs(normed));
    ASSIGN_OR_RETURN(const std::vector<Routed> routed, FitRouter());
    WarnOfUnused(routed);
    if (mixture_.latent_size > 0) {
      RETURN_IF_ERROR(FitLatentExperts(routed));
      RETURN_IF_ERROR(FitLatentOutput());
    } else {
      RETURN_IF_ERROR(
          FitRoutedExperts(routed, streams_, layer_[NormOf(first_ + model::kExpertInputs)]));
    }
    return mixture_.shared ? FitSharedExpert(*mixture_.shared) : absl::OkStatus();
  }

 private:
  int router() const { return first_ + model::kRouter; }

  // The module through whose norm a reader reads the residual stream.
  int NormOf(int reader) const { return layer_[reader].norm_weight.empty() ? router() : reader; }

  std::vector<int> ReadersOf(int normed) const {
    std::vector<int> readers;
    for (int i = first_; i < first_ + model::kMixtureModules; ++i) {
      const bool reads =
          i == router() || layout_.modules[i].role == model::ModuleRole::kReadsResidual;
      if (reads && NormOf(i) == normed) readers.push_back(i);
    }
    return readers;
  }

  // None if a matrix forbids rescaling. A router takes any scales that suit the others.
  std::vector<RowSample> SampleRows(const std::vector<int>& readers) const {
    constexpr int64_t kSampledExperts = 4;
    std::vector<RowSample> samples;
    for (const int reader : readers) {
      for (size_t i = 0; i < layer_[reader].stacks.size(); ++i) {
        const Choice& choice = context_.choices.at(NameOf(layout_.modules[reader].stacks[i]));
        if (reader == router() && !choice.frozen) continue;
        if (!IsQuantized(choice.format.codec)) return {};
        const std::vector<QuantMatrix>& stack = layer_[reader].stacks[i];
        for (const int64_t expert : Spread(std::ssize(stack), kSampledExperts)) {
          const QuantMatrix& matrix = stack[expert];
          samples.push_back({Decode(matrix, Spread(matrix.rows(), kSampledRows)), choice.format});
        }
      }
    }
    return samples;
  }

  // All that read through one norm share one set of divisors.
  absl::Status RescaleInputs(int normed) {
    if (!context_.recipe.stages.rescales()) return absl::OkStatus();
    const std::vector<int> readers = ReadersOf(normed);
    const std::vector<RowSample> samples = SampleRows(readers);
    if (samples.empty()) return absl::OkStatus();
    ASSIGN_OR_RETURN(const Moments moments, NormedMoments(bench_, layer_[normed], streams_));
    if (moments.tokens == 0) return absl::OkStatus();
    ASSIGN_OR_RETURN(const Row divisors,
                     ChooseDivisors(context_.recipe.stages, samples, moments.peak, moments.hessian,
                                    Ascending(spec_.hidden_size), bench_.pool()));
    DivideNorm(layer_[normed], divisors);
    const auto step = StepOfValues(checkpoint::BasisStep::Kind::kScale, divisors);
    for (const int reader : readers) {
      layer_[reader].NoteInputStep(step);
      for (std::vector<QuantMatrix>& stack : layer_[reader].stacks) {
        for (QuantMatrix& matrix : stack) matrix = CopyOf(ScaleColumns(Decode(matrix), divisors));
      }
    }
    return absl::OkStatus();
  }

  absl::Status FitThroughNorm(int reader) {
    return FitReader(context_, layout_.modules[reader], layer_[reader], streams_,
                     &layer_[NormOf(reader)]);
  }

  // Returns, for each expert, the tokens that are routed to it.
  absl::StatusOr<std::vector<Routed>> FitRouter() {
    RETURN_IF_ERROR(FitThroughNorm(router()));
    ASSIGN_OR_RETURN(const DeviceModules device, bench_.Upload({&layer_[router()], 1}));
    std::vector<Routed> routed(mixture_.experts);
    for (size_t window = 0; window < streams_.student.size(); ++window) {
      const HostRoutes routes =
          bench_.Route(task_.index, device.modules[0], streams_.student[window].residual);
      for (size_t i = 0; i < routes.experts.size(); ++i) {
        Routed& own = routed[routes.experts[i]];
        if (own.empty() || own.back().window != window) own.push_back({.window = window});
        own.back().tokens.push_back(i / mixture_.choices);
        own.back().weights.push_back(routes.weights[i]);
      }
    }
    return routed;
  }

  void WarnOfUnused(const std::vector<Routed>& routed) {
    std::vector<size_t> unused;
    for (size_t expert = 0; expert < routed.size(); ++expert) {
      if (routed[expert].empty()) unused.push_back(expert);
    }
    if (unused.empty() || streams_.student.empty()) return;
    context_.findings.warnings.push_back(absl::StrFormat(
        "layer %d: calibration routed no token to %d of %d experts, which were only rounded: %s",
        task_.index.layer, unused.size(), routed.size(), absl::StrJoin(unused, ", ")));
  }

  absl::Status FitRoutedExperts(const std::vector<Routed>& routed, const Streams& inputs,
                                const HostModule& normed) {
    return FitGroup({first_ + model::kExpertInputs, first_ + model::kExpertOutputs,
                     mixture_.activation, mixture_.size, inputs, normed},
                    routed);
  }

  absl::Status FitLatentExperts(const std::vector<Routed>& routed) {
    const int down = first_ + model::kLatentDown;
    RETURN_IF_ERROR(FitThroughNorm(down));
    Streams latents;
    {
      ASSIGN_OR_RETURN(const DeviceModules student, bench_.Upload(layer_));
      latents = OutputsOf(bench_, {NormOf(down), down}, student, task_.teacher, streams_);
    }
    return FitRoutedExperts(routed, latents, HostModule());
  }

  absl::Status FitLatentOutput() {
    // With no shared expert, this is the block's last matrix.
    model::BlockSpec routed_only = mixture_;
    std::get<model::MixtureSpec>(routed_only).shared.reset();
    const BlockIndex index{task_.index.layer, task_.index.block, &routed_only};
    ASSIGN_OR_RETURN(const DeviceModules student, bench_.Upload(layer_));
    Streams sums;
    for (Window& window : streams_.student)
      sums.student.push_back({bench_.WriterInputs(index, student, window)});
    for (Window& window : streams_.teacher)
      sums.teacher.push_back({bench_.WriterInputs(index, task_.teacher, window)});
    const int up = first_ + model::kLatentUp;
    return FitReader(context_, layout_.modules[up], layer_[up], sums);
  }

  absl::Status FitSharedExpert(const model::MlpSpec& shared) {
    std::vector<Routed> all(1);
    for (size_t window = 0; window < streams_.student.size(); ++window) {
      const Row weights = PositionWeights(streams_.student[window].residual.rows());
      all[0].push_back({window, Ascending(weights.size()), {weights.begin(), weights.end()}});
    }
    const int input = first_ + model::kSharedInput;
    return FitGroup({input, first_ + model::kSharedOutput, shared.activation, shared.size, streams_,
                     layer_[NormOf(input)]},
                    all);
  }

  absl::Status FitGroup(const ExpertGroup& group, const std::vector<Routed>& routed) {
    HostModules inputs = SplitExperts(layer_[group.input]);
    HostModules outputs = SplitExperts(layer_[group.output]);
    for (size_t expert = 0; expert < routed.size(); ++expert)
      RETURN_IF_ERROR(FitExpert(group, routed[expert], inputs[expert], outputs[expert]));
    JoinExperts(std::move(inputs), layer_[group.input]);
    JoinExperts(std::move(outputs), layer_[group.output]);
    return absl::OkStatus();
  }

  absl::Status FitExpert(const ExpertGroup& group, const Routed& routed, HostModule& input,
                         HostModule& output) {
    const Streams& streams = group.streams;
    const bool distills = !streams.teacher.empty();
    const auto gather = [&](const std::vector<Window>& stream, const RoutedTokens& part) {
      return Normalize(spec_, group.normed, RowsOf(stream[part.window].residual, part.tokens));
    };
    const int64_t width = input.stacks[0][0].columns();
    const int64_t size = input.stacks[0][0].rows();

    ASSIGN_OR_RETURN(const DeviceModules original, bench_.Upload({&input, 1}));
    MomentSum inputs(bench_, width, distills ? width : 0);
    for (const RoutedTokens& part : routed) {
      const Matrix own = gather(streams.student, part);
      inputs.Add(own, distills ? Matrix(gather(streams.teacher, part) - own) : Matrix(),
                 AsRow(part.weights));
    }
    FitProblem first{.targets = context_.TargetsOf(layout_.modules[group.input], input),
                     .bias = input.bias};
    ASSIGN_OR_RETURN(first.moments, std::move(inputs).Finish());
    RETURN_IF_ERROR(Fit(std::move(first), context_.recipe, bench_.pool()).status());

    ASSIGN_OR_RETURN(const DeviceModules fitted, bench_.Upload({&input, 1}));
    MomentSum hidden(bench_, size, distills ? size : 0);
    for (const RoutedTokens& part : routed) {
      const Matrix own =
          bench_.ExpertHidden(fitted.modules[0], group.activation, gather(streams.student, part));
      Matrix misses;
      if (distills) {
        misses = bench_.ExpertHidden(original.modules[0], group.activation,
                                     gather(streams.teacher, part)) -
                 own;
      }
      hidden.Add(own, misses, AsRow(part.weights));
    }
    FitProblem second{.targets = context_.TargetsOf(layout_.modules[group.output], output),
                      .bias = output.bias,
                      .kept_inputs = context_.KeptInputs(group.pruned_size),
                      .channels = Ascending(CanRescaleHidden(input, group.activation) ? size : 0)};
    ASSIGN_OR_RETURN(second.moments, std::move(hidden).Finish());
    ASSIGN_OR_RETURN(const InputChange change,
                     Fit(std::move(second), context_.recipe, bench_.pool()));
    ChangeOutputs(input, input.stacks.size() - 1, change);
    return absl::OkStatus();
  }

  const FitContext& context_;
  const MixtureTask& task_;
  Workbench& bench_;
  const model::ModelSpec& spec_;
  const model::MixtureSpec& mixture_;  // with its sizes after pruning
  const model::LayerLayout layout_;
  const int first_;  // of its modules, among the layer's
  HostModules& layer_;
  Streams& streams_;
};

}  // namespace

absl::Status FitMixture(const FitContext& context, const MixtureTask& task, HostModules& layer,
                        Streams& streams) {
  return MixtureFitter(context, task, layer, streams).Run();
}

}  // namespace bitsift::quantizer
