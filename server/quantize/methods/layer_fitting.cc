#include "server/quantize/methods/layer_fitting.h"

#include <algorithm>
#include <cmath>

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
Indexes ValueChannels(const model::AttentionSpec& attention) {
  const int64_t group_width = attention.query_width() / attention.kv_heads;
  Indexes channels = Ascending(attention.query_width());
  for (int64_t& i : channels) i = i / group_width * attention.head_size + i % attention.head_size;
  return channels;
}

class LayerFitter {
 public:
  LayerFitter(const FitContext& context, const LayerTask& task, HostModules& layer,
              Streams& streams)
      : context_(context),
        task_(task),
        bench_(context.bench),
        spec_(bench_.spec()),
        layout_(model::DescribeLayer(spec_, task.index)),
        block_{task.index},
        layer_(layer),
        streams_(streams),
        distills_(!streams.teacher.empty()) {}

  absl::Status Run() {
    if (distills_) {
      ASSIGN_OR_RETURN(teacher_, bench_.Upload(layer_));
    }
    if (is_parallel()) layer_inputs_ = streams_;
    for (const model::BlockSpec& block : spec_.layers[task_.index].blocks) {
      RETURN_IF_ERROR(std::visit([&](const auto& kind) { return FitBlock(kind); }, block));
      if (++block_.block < std::ssize(layout_.blocks)) task_.progress(2 * block_.block);
    }
    return bench_.status();
  }

 private:
  bool is_parallel() const { return spec_.layers[task_.index].wiring == model::Wiring::kParallel; }
  const model::BlockModules& place() const { return layout_.blocks[block_.block]; }
  const Streams& BlockInputs() const { return is_parallel() ? layer_inputs_ : streams_; }

  // Only a layer's last block stands in for the dropped layers after it.
  absl::Status PassDropped() {
    return block_.block + 1 == std::ssize(layout_.blocks) ? task_.pass_dropped() : absl::OkStatus();
  }

  absl::Status FitBlockReader() {
    const int reader = place().reader;
    RETURN_IF_ERROR(FitReader(context_, layout_.modules[reader], layer_[reader], BlockInputs()));
    task_.progress(2 * block_.block + 1);
    return absl::OkStatus();
  }

  absl::Status FitBlock(const model::AttentionSpec& attention) {
    RETURN_IF_ERROR(FitBlockReader());
    HostModule& qkv = layer_[place().reader];
    const Indexes channels = ValueChannels(attention);
    std::vector<Matrix> attended;  // kept, as it takes long to make
    FitProblem problem{.channels = CanRescaleOutputs(qkv, 0) ? channels : Indexes()};
    ASSIGN_OR_RETURN(const InputChange change, FitWriter(std::move(problem), &attended));
    if (change.divisors.size() > 0) {
      Row divisors(attention.kv_width());
      for (size_t i = 0; i < channels.size(); ++i) divisors[channels[i]] = change.divisors[i];
      ChangeOutputs(qkv, 0, {.divisors = divisors});
      for (Matrix& window : attended)
        window = ScaleColumns(std::move(window), change.divisors.cwiseInverse());
    }
    ASSIGN_OR_RETURN(const DeviceModules student, bench_.Upload({&layer_[place().writer], 1}));
    for (size_t i = 0; i < attended.size(); ++i)
      bench_.AddToResidual(student.modules[0], attended[i], streams_.student[i]);
    return absl::OkStatus();
  }

  absl::Status FitBlock(const model::MlpSpec& mlp) {
    RETURN_IF_ERROR(FitBlockReader());
    HostModule& input = layer_[place().reader];
    // A factor passes through a gate's product, but not through an activation.
    const bool may_rescale = mlp.gated && CanRescaleOutputs(input, 0);
    FitProblem problem{.kept_inputs = task_.KeptChannels(mlp.size),
                       .channels = Ascending(may_rescale ? mlp.size : 0)};
    ASSIGN_OR_RETURN(const InputChange change, FitWriter(std::move(problem), nullptr));
    ChangeOutputs(input, 0, change);
    ASSIGN_OR_RETURN(const DeviceModules student, bench_.Upload(layer_));
    for (size_t i = 0; i < streams_.student.size(); ++i) {
      bench_.AddToResidual(student.modules[place().writer],
                           WriterInputs(student, BlockInputs().student[i]), streams_.student[i]);
    }
    return absl::OkStatus();
  }

  absl::Status FitBlock(const model::MixtureSpec& mixture) {
    RETURN_IF_ERROR(
        FitExperts(context_, block_, task_.KeptChannels(mixture.size), layer_, streams_));
    task_.progress(2 * block_.block + 1);
    ASSIGN_OR_RETURN(const DeviceModules student, bench_.Upload(layer_));
    for (Matrix& window : streams_.student) bench_.RunBlock(block_, student, window);
    for (Matrix& window : streams_.teacher) bench_.RunBlock(block_, teacher_, window);
    return PassDropped();
  }

  absl::Status FitBlock(const auto& /*block*/) {
    return absl::UnimplementedError("this kind of block cannot be calibrated");
  }

  Matrix WriterInputs(const DeviceModules& weights, const Matrix& block_input) {
    return bench_.WriterInputs(block_, weights, block_input);
  }

  // Fits the module that adds to the residual stream, and takes the teacher past it. The aim is the
  // teacher's whole stream, so the module also mends what earlier blocks left. If a norm follows
  // the module, the aim is only the teacher's output before that norm.
  absl::StatusOr<InputChange> FitWriter(FitProblem problem, std::vector<Matrix>* kept_inputs) {
    const int writer = place().writer;
    HostModule& module = layer_[writer];
    const auto advance_teacher = [&] {
      for (size_t i = 0; i < streams_.teacher.size(); ++i) {
        bench_.AddToResidual(teacher_.modules[writer],
                             WriterInputs(teacher_, BlockInputs().teacher[i]), streams_.teacher[i]);
      }
      return PassDropped();
    };
    problem.misses_outputs = module.output_norm.empty();
    if (problem.misses_outputs) RETURN_IF_ERROR(advance_teacher());

    ASSIGN_OR_RETURN(const DeviceModules student, bench_.Upload(layer_));
    const int64_t width = module.stacks[0][0].columns();
    const int64_t missed = problem.misses_outputs ? spec_.hidden_size : width;
    MomentSum sum(bench_, width, distills_ ? missed : 0);
    for (size_t i = 0; i < streams_.student.size(); ++i) {
      Matrix inputs = WriterInputs(student, BlockInputs().student[i]);
      Matrix misses;
      Row weights = Row::Ones(inputs.rows());
      if (problem.misses_outputs) {
        Matrix reached = streams_.student[i];
        bench_.AddToResidual(student.modules[writer], inputs, reached);
        weights = RelativeWeights(reached);
        if (distills_) {
          weights = weights.cwiseMin(RelativeWeights(streams_.teacher[i]));
          misses = (streams_.teacher[i] - reached) / spec_.residual_scale;
        }
      } else if (distills_) {
        misses = WriterInputs(teacher_, BlockInputs().teacher[i]) - inputs;
      }
      sum.Add(inputs, misses, weights.cwiseProduct(PositionWeights(inputs.rows())));
      if (kept_inputs != nullptr) kept_inputs->push_back(std::move(inputs));
    }
    if (!problem.misses_outputs) RETURN_IF_ERROR(advance_teacher());

    problem.targets = context_.TargetsOf(layout_.modules[writer], module, 0);
    problem.bias = module.bias;
    ASSIGN_OR_RETURN(problem.moments, std::move(sum).Finish());
    return Fit(std::move(problem), context_.recipe, bench_.pool());
  }

  const FitContext& context_;
  const LayerTask& task_;
  Workbench& bench_;
  const model::ModelSpec& spec_;
  const model::LayerLayout layout_;
  BlockIndex block_;  // the one being fitted
  HostModules& layer_;
  Streams& streams_;
  const bool distills_;
  Streams layer_inputs_;  // only in a parallel layer
  DeviceModules teacher_;
};

}  // namespace

int PrunedSize(int size, double share) {
  if (share == 0) return size;
  const int step = size >= 1024 ? 64 : size >= 256 ? 16 : 1;
  const int kept = static_cast<int>(std::lround(size * (1 - share) / step)) * step;
  return std::clamp(kept, step, size);
}

absl::Status FitLayer(const FitContext& context, const LayerTask& task, HostModules& layer,
                      Streams& streams) {
  return WithContext(LayerFitter(context, task, layer, streams).Run(),
                     absl::StrFormat("layer %d", task.index));
}

}  // namespace bitsift::quantizer
