#include "server/quantize/methods/layer_fitting.h"

#include "base/status.h"
#include "server/quantize/methods/expert_fitting.h"

namespace bitsift::quantizer {
namespace {

// The next norm divides each token by its size, so an error counts relative to that. Otherwise the
// few tokens with huge activations would decide the whole fit.
Row RelativeWeights(const Matrix& residual) {
  const Row sizes = residual.rowwise().norm().transpose() / std::sqrt(1.0F * residual.cols());
  return sizes.cwiseMax(1e-6F).cwiseInverse();
}

// The value channel behind each input of attention's output matrix.
Indexes ValueChannels(const ModelConfig& config) {
  const int64_t group_width = config.query_width() / config.kv_heads;
  Indexes channels = Ascending(config.query_width());
  for (int64_t& i : channels) i = i / group_width * config.head_size + i % config.head_size;
  return channels;
}

class LayerFitter {
 public:
  LayerFitter(const FitContext& context, const LayerTask& task, HostModules& layer,
              Streams& streams)
      : context_(context),
        task_(task),
        bench_(context.bench),
        config_(bench_.config()),
        layout_(DescribeLayer(config_, task.index)),
        layer_(layer),
        streams_(streams),
        distills_(!streams.teacher.empty()) {}

  absl::Status Run() {
    if (distills_) {
      ASSIGN_OR_RETURN(teacher_, bench_.Upload(layer_));
    }
    if (config_.parallel_residual) layer_inputs_ = streams_;
    RETURN_IF_ERROR(FitReader(context_, layout_[slot::kQkv], layer_[slot::kQkv], streams_));
    task_.progress(1);
    RETURN_IF_ERROR(FitAttentionOutput());
    task_.progress(2);
    RETURN_IF_ERROR(config_.HasExperts(task_.index) ? FitMixture() : FitMlp());
    return bench_.status();
  }

 private:
  // A module's inputs for one window, given the residual stream that its block reads.
  using Activations = std::function<Matrix(const DeviceModules&, const Matrix&)>;

  const Streams& BlockInputs() const {
    return config_.parallel_residual ? layer_inputs_ : streams_;
  }

  absl::Status FitAttentionOutput() {
    const Activations attend = [&](const DeviceModules& weights, const Matrix& residual) {
      return bench_.Attend(task_.index, weights, residual);
    };
    HostModule& qkv = layer_[slot::kQkv];
    const Indexes channels = ValueChannels(config_);
    std::vector<Matrix> attended;  // kept, as it takes long to make
    FitProblem problem{.channels = CanRescaleOutputs(qkv, 0) ? channels : Indexes()};
    ASSIGN_OR_RETURN(const InputChange change,
                     FitWriter(slot::kAttentionOutput, attend, std::move(problem), &attended));
    if (change.divisors.size() > 0) {
      Row divisors(config_.kv_width());
      for (size_t i = 0; i < channels.size(); ++i) divisors[channels[i]] = change.divisors[i];
      ChangeOutputs(qkv, 0, {.divisors = divisors});
      for (Matrix& window : attended)
        window = ScaleColumns(std::move(window), change.divisors.cwiseInverse());
    }
    ASSIGN_OR_RETURN(const DeviceModules student,
                     bench_.Upload({&layer_[slot::kAttentionOutput], 1}));
    for (size_t i = 0; i < attended.size(); ++i)
      bench_.AddToResidual(student.modules[0], attended[i], streams_.student[i]);
    return absl::OkStatus();
  }

  absl::Status FitMlp() {
    HostModule& input = layer_[slot::kMlpInput];
    RETURN_IF_ERROR(FitReader(context_, layout_[slot::kMlpInput], input, BlockInputs()));
    task_.progress(3);
    const Activations expand = [&](const DeviceModules& weights, const Matrix& residual) {
      return bench_.Expand(weights.modules[slot::kMlpInput], residual);
    };
    // A factor passes through a gate's product, but not through an activation.
    const bool may_rescale = input.stacks.size() == 2 && CanRescaleOutputs(input, 0);
    FitProblem problem{.kept_inputs = task_.kept_channels,
                       .channels = Ascending(may_rescale ? config_.mlp_size : 0)};
    ASSIGN_OR_RETURN(const InputChange change,
                     FitWriter(slot::kMlpOutput, expand, std::move(problem), nullptr));
    ChangeOutputs(input, 0, change);
    ASSIGN_OR_RETURN(const DeviceModules student, bench_.Upload(layer_));
    for (size_t i = 0; i < streams_.student.size(); ++i) {
      bench_.AddToResidual(student.modules[slot::kMlpOutput],
                           expand(student, BlockInputs().student[i]), streams_.student[i]);
    }
    return absl::OkStatus();
  }

  absl::Status FitMixture() {
    RETURN_IF_ERROR(FitExperts(context_, task_.index, task_.kept_channels, layer_, streams_));
    task_.progress(3);
    ASSIGN_OR_RETURN(const DeviceModules student, bench_.Upload(layer_));
    for (Matrix& window : streams_.student) bench_.RunExperts(student, window);
    for (Matrix& window : streams_.teacher) bench_.RunExperts(teacher_, window);
    return task_.pass_dropped();
  }

  // Fits a module that adds to the residual stream, and takes the teacher past it. Its aim is the
  // teacher's whole stream, so it also mends what earlier blocks left. If a norm follows it, its
  // aim is only the teacher's output before that.
  absl::StatusOr<InputChange> FitWriter(int slot, const Activations& inputs_of, FitProblem problem,
                                        std::vector<Matrix>* kept_inputs) {
    HostModule& module = layer_[slot];
    const auto advance_teacher = [&] {
      for (size_t i = 0; i < streams_.teacher.size(); ++i) {
        bench_.AddToResidual(teacher_.modules[slot], inputs_of(teacher_, BlockInputs().teacher[i]),
                             streams_.teacher[i]);
      }
      return slot == slot::kMlpOutput ? task_.pass_dropped() : absl::OkStatus();
    };
    problem.misses_outputs = module.output_norm.empty();
    if (problem.misses_outputs) RETURN_IF_ERROR(advance_teacher());

    ASSIGN_OR_RETURN(const DeviceModules student, bench_.Upload(layer_));
    const int64_t width = module.stacks[0][0].columns();
    const int64_t missed = problem.misses_outputs ? config_.hidden_size : width;
    MomentSum sum(bench_, width, distills_ ? missed : 0);
    for (size_t i = 0; i < streams_.student.size(); ++i) {
      Matrix inputs = inputs_of(student, BlockInputs().student[i]);
      Matrix misses;
      Row weights = Row::Ones(inputs.rows());
      if (problem.misses_outputs) {
        Matrix reached = streams_.student[i];
        bench_.AddToResidual(student.modules[slot], inputs, reached);
        weights = RelativeWeights(reached);
        if (distills_) {
          weights = weights.cwiseMin(RelativeWeights(streams_.teacher[i]));
          misses = (streams_.teacher[i] - reached) / config_.residual_multiplier;
        }
      } else if (distills_) {
        misses = inputs_of(teacher_, BlockInputs().teacher[i]) - inputs;
      }
      sum.Add(inputs, misses, weights.cwiseProduct(PositionWeights(inputs.rows())));
      if (kept_inputs != nullptr) kept_inputs->push_back(std::move(inputs));
    }
    if (!problem.misses_outputs) RETURN_IF_ERROR(advance_teacher());

    problem.targets = context_.TargetsOf(layout_[slot], module, 0);
    problem.bias = module.bias;
    ASSIGN_OR_RETURN(problem.moments, std::move(sum).Finish());
    return Fit(std::move(problem), context_.recipe, bench_.pool());
  }

  const FitContext& context_;
  const LayerTask& task_;
  Workbench& bench_;
  const ModelConfig& config_;
  const std::vector<ModuleLayout> layout_;
  HostModules& layer_;
  Streams& streams_;
  const bool distills_;
  Streams layer_inputs_;  // only if the MLP reads them
  DeviceModules teacher_;
};

}  // namespace

absl::Status FitLayer(const FitContext& context, const LayerTask& task, HostModules& layer,
                      Streams& streams) {
  return WithContext(LayerFitter(context, task, layer, streams).Run(),
                     absl::StrFormat("layer %d", task.index));
}

}  // namespace bitsift::quantizer
