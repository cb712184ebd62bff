#include "server/quantize/methods/expert_fitting.h"

#include "absl/strings/str_join.h"
#include "base/status.h"
#include "server/quantize/methods/rescaling.h"

namespace bitsift::quantizer {
namespace {

// The tokens of one window that go to one expert.
struct Visit {
  size_t window = 0;
  Indexes tokens;
  std::vector<float> weights;
};

class ExpertFitter {
 public:
  ExpertFitter(const FitContext& context, int index, HostModules& layer, const Streams& streams)
      : context_(context),
        bench_(context.bench),
        config_(bench_.config()),
        layout_(DescribeLayer(config_, index)),
        router_(layer[slot::kRouter]),
        input_(layer[slot::kMlpInput]),
        output_(layer[slot::kMlpOutput]),
        streams_(streams) {}

  // The experts and the router share one norm, and so one set of divisors.
  absl::Status RescaleInputs() {
    constexpr int64_t kSampledExperts = 4;
    const QuantFormat format =
        context_.choices.at(NameOf(layout_[slot::kMlpInput].stacks[0])).format;
    const bool frozen = context_.choices.at(NameOf(layout_[slot::kRouter].stacks[0])).frozen;
    if (!context_.recipe.stages.rescales() || !IsQuantized(format.codec) || frozen)
      return absl::OkStatus();
    ASSIGN_OR_RETURN(const Moments moments, NormedMoments(bench_, router_, streams_));
    if (moments.tokens == 0) return absl::OkStatus();
    std::vector<RowSample> samples;
    for (const std::vector<QuantMatrix>& stack : input_.stacks) {
      for (const int64_t i : Spread(std::ssize(stack), kSampledExperts))
        samples.push_back({Decode(stack[i], Spread(stack[i].rows(), kSampledRows)), format});
    }
    ASSIGN_OR_RETURN(const Row divisors,
                     ChooseDivisors(context_.recipe.stages, samples, moments.peak, moments.hessian,
                                    Ascending(config_.hidden_size), bench_.pool()));
    DivideNorm(router_, divisors);
    const auto step = StepOfValues(BasisStep::Kind::kScale, divisors);
    for (HostModule* reader : {&router_, &input_}) {
      reader->NoteInputStep(step);
      for (std::vector<QuantMatrix>& stack : reader->stacks) {
        for (QuantMatrix& matrix : stack) matrix = CopyOf(ScaleColumns(Decode(matrix), divisors));
      }
    }
    return absl::OkStatus();
  }

  // Returns each expert's visits.
  absl::StatusOr<std::vector<std::vector<Visit>>> FitRouter() {
    RETURN_IF_ERROR(
        FitReader(context_, layout_[slot::kRouter], router_, streams_, /*may_rescale=*/false));
    ASSIGN_OR_RETURN(const DeviceModules device, bench_.Upload({&router_, 1}));
    std::vector<std::vector<Visit>> visits(config_.experts.count);
    for (size_t window = 0; window < streams_.student.size(); ++window) {
      const HostRoutes routes = bench_.Route(device.modules[0], streams_.student[window]);
      for (size_t i = 0; i < routes.experts.size(); ++i) {
        std::vector<Visit>& own = visits[routes.experts[i]];
        if (own.empty() || own.back().window != window) own.push_back({.window = window});
        own.back().tokens.push_back(i / config_.experts.choices);
        own.back().weights.push_back(routes.weights[i]);
      }
    }
    return visits;
  }

  absl::Status FitExpert(int expert, const std::vector<Visit>& visits, int64_t kept_channels) {
    const bool distills = !streams_.teacher.empty();
    ASSIGN_OR_RETURN(const DeviceModules original, UploadInput(expert));
    MomentSum inputs(bench_, config_.hidden_size, distills ? config_.hidden_size : 0);
    for (const Visit& visit : visits) {
      const Matrix own = Gather(streams_.student, visit);
      inputs.Add(own, distills ? Matrix(Gather(streams_.teacher, visit) - own) : Matrix(),
                 AsRow(visit.weights));
    }
    FitProblem first{.targets = context_.TargetsOf(layout_[slot::kMlpInput], input_, expert)};
    ASSIGN_OR_RETURN(first.moments, std::move(inputs).Finish());
    RETURN_IF_ERROR(Fit(std::move(first), context_.recipe, bench_.pool()).status());

    ASSIGN_OR_RETURN(const DeviceModules fitted, UploadInput(expert));
    const int64_t size = config_.experts.size;
    MomentSum hidden(bench_, size, distills ? size : 0);
    for (const Visit& visit : visits) {
      const Matrix own = bench_.Expand(fitted.modules[0], Gather(streams_.student, visit));
      Matrix misses;
      if (distills)
        misses = bench_.Expand(original.modules[0], Gather(streams_.teacher, visit)) - own;
      hidden.Add(own, misses, AsRow(visit.weights));
    }
    FitProblem second{.targets = context_.TargetsOf(layout_[slot::kMlpOutput], output_, expert),
                      .kept_inputs = kept_channels,
                      .channels = Ascending(CanRescaleOutputs(input_, expert) ? size : 0)};
    ASSIGN_OR_RETURN(second.moments, std::move(hidden).Finish());
    ASSIGN_OR_RETURN(const InputChange change,
                     Fit(std::move(second), context_.recipe, bench_.pool()));
    ChangeOutputs(input_, expert, change);
    return absl::OkStatus();
  }

 private:
  Matrix Gather(const std::vector<Matrix>& stream, const Visit& visit) const {
    return Normalize(config_, router_, RowsOf(stream[visit.window], visit.tokens));
  }

  // Its gate and up matrices, as an MLP's.
  absl::StatusOr<DeviceModules> UploadInput(int expert) {
    HostModule own;
    for (const std::vector<QuantMatrix>& stack : input_.stacks)
      own.stacks.emplace_back().push_back(stack[expert].Rows(0, stack[expert].rows()));
    return bench_.Upload({&own, 1});
  }

  const FitContext& context_;
  Workbench& bench_;
  const ModelConfig& config_;
  const std::vector<ModuleLayout> layout_;
  HostModule& router_;
  HostModule& input_;
  HostModule& output_;
  const Streams& streams_;
};

}  // namespace

absl::Status FitExperts(const FitContext& context, int index, int64_t kept_channels,
                        HostModules& layer, const Streams& streams) {
  ExpertFitter fitter(context, index, layer, streams);
  RETURN_IF_ERROR(fitter.RescaleInputs());
  ASSIGN_OR_RETURN(const auto visits, fitter.FitRouter());
  std::vector<int> unvisited;
  for (int expert = 0; expert < std::ssize(visits); ++expert) {
    if (visits[expert].empty()) unvisited.push_back(expert);
    RETURN_IF_ERROR(fitter.FitExpert(expert, visits[expert], kept_channels));
  }
  if (!unvisited.empty() && !streams.student.empty()) {
    context.findings.warnings.push_back(absl::StrFormat(
        "layer %d: calibration routed no token to %d of %d experts, which were only rounded: %s",
        index, unvisited.size(), visits.size(), absl::StrJoin(unvisited, ", ")));
  }
  return absl::OkStatus();
}

}  // namespace bitsift::quantizer
