#include "server/quantize/methods/expert_fitting.h"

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

class ExpertFitter {
 public:
  ExpertFitter(const FitContext& context, BlockIndex index, HostModules& layer,
               const Streams& streams)
      : context_(context),
        bench_(context.bench),
        spec_(bench_.spec()),
        mixture_(std::get<model::MixtureSpec>(spec_.layers[index.layer].blocks[index.block])),
        layout_(model::DescribeLayer(spec_, index.layer)),
        place_(layout_.blocks[index.block]),
        router_(layer[*place_.router]),
        input_(layer[place_.reader]),
        output_(layer[place_.writer]),
        streams_(streams) {}

  // The experts and the router share one norm, and so one set of divisors.
  absl::Status RescaleInputs() {
    constexpr int64_t kSampledExperts = 4;
    const QuantFormat format =
        context_.choices.at(NameOf(layout_.modules[place_.reader].stacks[0])).format;
    const bool frozen =
        context_.choices.at(NameOf(layout_.modules[*place_.router].stacks[0])).frozen;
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
                                    Ascending(spec_.hidden_size), bench_.pool()));
    DivideNorm(router_, divisors);
    const auto step = StepOfValues(checkpoint::BasisStep::Kind::kScale, divisors);
    for (HostModule* reader : {&router_, &input_}) {
      reader->NoteInputStep(step);
      for (std::vector<QuantMatrix>& stack : reader->stacks) {
        for (QuantMatrix& matrix : stack) matrix = CopyOf(ScaleColumns(Decode(matrix), divisors));
      }
    }
    return absl::OkStatus();
  }

  // Returns, for each expert, the tokens that are routed to it.
  absl::StatusOr<std::vector<std::vector<RoutedTokens>>> FitRouter() {
    RETURN_IF_ERROR(FitReader(context_, layout_.modules[*place_.router], router_, streams_,
                              /*may_rescale=*/false));
    ASSIGN_OR_RETURN(const DeviceModules device, bench_.Upload({&router_, 1}));
    std::vector<std::vector<RoutedTokens>> routed(mixture_.experts);
    for (size_t window = 0; window < streams_.student.size(); ++window) {
      const HostRoutes routes = bench_.Route(mixture_, device.modules[0], streams_.student[window]);
      for (size_t i = 0; i < routes.experts.size(); ++i) {
        std::vector<RoutedTokens>& own = routed[routes.experts[i]];
        if (own.empty() || own.back().window != window) own.push_back({.window = window});
        own.back().tokens.push_back(i / mixture_.choices);
        own.back().weights.push_back(routes.weights[i]);
      }
    }
    return routed;
  }

  absl::Status FitExpert(int expert, const std::vector<RoutedTokens>& routed,
                         int64_t kept_channels) {
    const bool distills = !streams_.teacher.empty();
    ASSIGN_OR_RETURN(const DeviceModules original, UploadInput(expert));
    MomentSum inputs(bench_, spec_.hidden_size, distills ? spec_.hidden_size : 0);
    for (const RoutedTokens& part : routed) {
      const Matrix own = Gather(streams_.student, part);
      inputs.Add(own, distills ? Matrix(Gather(streams_.teacher, part) - own) : Matrix(),
                 AsRow(part.weights));
    }
    FitProblem first{.targets = context_.TargetsOf(layout_.modules[place_.reader], input_, expert)};
    ASSIGN_OR_RETURN(first.moments, std::move(inputs).Finish());
    RETURN_IF_ERROR(Fit(std::move(first), context_.recipe, bench_.pool()).status());

    ASSIGN_OR_RETURN(const DeviceModules fitted, UploadInput(expert));
    const int64_t size = mixture_.size;
    MomentSum hidden(bench_, size, distills ? size : 0);
    for (const RoutedTokens& part : routed) {
      const Matrix own =
          bench_.ExpertHidden(mixture_, fitted.modules[0], Gather(streams_.student, part));
      Matrix misses;
      if (distills)
        misses =
            bench_.ExpertHidden(mixture_, original.modules[0], Gather(streams_.teacher, part)) -
            own;
      hidden.Add(own, misses, AsRow(part.weights));
    }
    FitProblem second{
        .targets = context_.TargetsOf(layout_.modules[place_.writer], output_, expert),
        .kept_inputs = kept_channels,
        .channels = Ascending(CanRescaleOutputs(input_, expert) ? size : 0)};
    ASSIGN_OR_RETURN(second.moments, std::move(hidden).Finish());
    ASSIGN_OR_RETURN(const InputChange change,
                     Fit(std::move(second), context_.recipe, bench_.pool()));
    ChangeOutputs(input_, expert, change);
    return absl::OkStatus();
  }

 private:
  Matrix Gather(const std::vector<Matrix>& stream, const RoutedTokens& part) const {
    return Normalize(spec_, router_, RowsOf(stream[part.window], part.tokens));
  }

  // Uploads one expert's gate and up matrices, as the input module of an MLP.
  absl::StatusOr<DeviceModules> UploadInput(int expert) {
    HostModule own;
    for (const std::vector<QuantMatrix>& stack : input_.stacks)
      own.stacks.emplace_back().push_back(stack[expert].Rows(0, stack[expert].rows()));
    return bench_.Upload({&own, 1});
  }

  const FitContext& context_;
  Workbench& bench_;
  const model::ModelSpec& spec_;
  const model::MixtureSpec& mixture_;
  const model::LayerLayout layout_;
  const model::BlockModules place_;
  HostModule& router_;
  HostModule& input_;
  HostModule& output_;
  const Streams& streams_;
};

}  // namespace

absl::Status FitExperts(const FitContext& context, BlockIndex index, int64_t kept_channels,
                        HostModules& layer, const Streams& streams) {
  ExpertFitter fitter(context, index, layer, streams);
  RETURN_IF_ERROR(fitter.RescaleInputs());
  ASSIGN_OR_RETURN(const auto routed, fitter.FitRouter());
  std::vector<int> unused;
  for (int expert = 0; expert < std::ssize(routed); ++expert) {
    if (routed[expert].empty()) unused.push_back(expert);
    RETURN_IF_ERROR(fitter.FitExpert(expert, routed[expert], kept_channels));
  }
  if (!unused.empty() && !streams.student.empty()) {
    context.findings.warnings.push_back(absl::StrFormat(
        "layer %d: calibration routed no token to %d of %d experts, which were only rounded: %s",
        index.layer, unused.size(), routed.size(), absl::StrJoin(unused, ", ")));
  }
  return absl::OkStatus();
}

}  // namespace bitsift::quantizer
