#include "server/quantize/methods/layer_fitting.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "base/status.h"
#include "server/quantize/methods/expert_fitting.h"
#include "server/quantize/pruning.h"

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

// Not if a norm comes between the values' matrix and their use, or if anything else reads them. A
// gate is only one more factor.
bool CanRescaleValues(const model::ModelSpec& spec, int layer,
                      const model::AttentionSpec& attention) {
  const auto reads_them = [&](const auto* other) { return other->kv_layer == layer; };
  return !attention.value_norm && !attention.values_from_keys && !attention.kv_layer &&
         std::ranges::none_of(model::BlocksOf<model::AttentionSpec>(spec), reads_them);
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
        pruned_(PrunedSpec(spec_, context.recipe.pruned_share).layers[task.index]),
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
      if (++block_.block < std::ssize(layout_.blocks)) ShowProgress(0);
    }
    return bench_.status();
  }

 private:
  bool is_parallel() const { return spec_.layers[task_.index].wiring == model::Wiring::kParallel; }
  const model::BlockModules& place() const { return layout_.blocks[block_.block]; }
  Streams& BlockInputs() { return is_parallel() ? layer_inputs_ : streams_; }

  void ShowProgress(int halves_of_block) const {
    const int blocks = static_cast<int>(layout_.blocks.size());
    task_.progress((2 * block_.block + halves_of_block) * LayerTask::kSteps / (2 * blocks));
  }

  // Only a layer's last block stands in for the dropped layers after it.
  absl::Status PassDropped() {
    return block_.block + 1 == std::ssize(layout_.blocks) ? task_.pass_dropped() : absl::OkStatus();
  }

  absl::Status FitBlockReader() {
    const int reader = place().reader;
    RETURN_IF_ERROR(FitReader(context_, layout_.modules[reader], layer_[reader], BlockInputs()));
    ShowProgress(1);
    return absl::OkStatus();
  }

  absl::Status FitBlock(const model::AttentionSpec& attention) {
    RETURN_IF_ERROR(FitBlockReader());
    HostModule& qkv = layer_[place().reader];
    const bool may_rescale =
        CanRescaleValues(spec_, task_.index, attention) && CanRescaleOutputs(qkv, ValueStack(qkv));
    const Indexes channels = may_rescale ? ValueChannels(attention) : Indexes();
    ASSIGN_OR_RETURN(const Row input_divisors, FitWriterAndAdvance(channels));
    if (input_divisors.size() == 0) return absl::OkStatus();
    Row divisors(attention.kv_width());
    for (size_t i = 0; i < channels.size(); ++i) divisors[channels[i]] = input_divisors[i];
    ChangeOutputs(qkv, ValueStack(qkv), {.divisors = divisors});
    return absl::OkStatus();
  }

  absl::Status FitBlock(const model::LatentAttentionSpec& attention) {
    RETURN_IF_ERROR(FitBlockReader());
    RETURN_IF_ERROR(FitExpansions(attention));
    return FitWriterAndAdvance({}).status();
  }

  // The values' expansion multiplies weighted means of the latents, for which the latents stand in.
  // That of the keys multiplies the queries of one head each, and is only rounded.
  absl::Status FitExpansions(const model::LatentAttentionSpec& attention) {
    ASSIGN_OR_RETURN(const DeviceModules student, bench_.Upload(layer_));
    const int reader = place().reader;
    const int queries = place().first + model::kQueryExpansion;
    const int keys = place().first + model::kKeyExpansion;
    const int values = place().first + model::kValueExpansion;
    if (attention.query_rank > 0) {
      RETURN_IF_ERROR(
          FitReader(context_, layout_.modules[queries], layer_[queries],
                    OutputsOf(bench_, {reader, reader, 0}, student, teacher_, BlockInputs())));
    }
    Streams latents = OutputsOf(bench_, {reader, reader, 1}, student, teacher_, BlockInputs());
    for (std::vector<Window>* stream : {&latents.student, &latents.teacher}) {
      for (Window& window : *stream)
        window.residual = Matrix(window.residual.leftCols(attention.shape.latent_size));
    }
    RETURN_IF_ERROR(
        FitReader(context_, layout_.modules[values], layer_[values], latents, &layer_[keys]));
    return RoundModule(context_, layout_.modules[keys], layer_[keys]);
  }

  absl::Status FitBlock(const model::DeltaNetSpec& /*net*/) { return FitReaderAndWriter(); }
  absl::Status FitBlock(const model::Mamba2Spec& /*mamba*/) { return FitReaderAndWriter(); }
  absl::Status FitBlock(const model::ShortConvSpec& /*conv*/) { return FitReaderAndWriter(); }
  absl::Status FitBlock(const model::PerLayerInputSpec& /*input*/) { return FitReaderAndWriter(); }
  absl::Status FitBlock(const model::ScaleSpec& /*scale*/) { return AdvanceBoth(); }

  // For a block with no other matrices, between which no scale can pass.
  absl::Status FitReaderAndWriter() {
    RETURN_IF_ERROR(FitBlockReader());
    return FitWriterAndAdvance({}).status();
  }

  absl::Status FitBlock(const model::MlpSpec& mlp) {
    RETURN_IF_ERROR(FitBlockReader());
    HostModule& input = layer_[place().reader];
    const int kept = std::get<model::MlpSpec>(pruned_.blocks[block_.block]).size;
    FitProblem problem{
        .kept_inputs = context_.KeptInputs(kept),
        .channels = Ascending(CanRescaleHidden(input, mlp.activation) ? mlp.size : 0)};
    ASSIGN_OR_RETURN(const InputChange change, FitWriter(std::move(problem), nullptr));
    ChangeOutputs(input, input.stacks.size() - 1, change);
    ASSIGN_OR_RETURN(const DeviceModules student, bench_.Upload(layer_));
    for (size_t i = 0; i < streams_.student.size(); ++i) {
      bench_.AddToResidual(student.modules[place().writer],
                           WriterInputs(student, BlockInputs().student[i]),
                           streams_.student[i].residual);
    }
    return absl::OkStatus();
  }

  absl::Status FitBlock(const model::MixtureSpec& /*mixture*/) {
    const auto& pruned = std::get<model::MixtureSpec>(pruned_.blocks[block_.block]);
    RETURN_IF_ERROR(FitMixture(context_, {block_, pruned, teacher_}, layer_, streams_));
    ShowProgress(1);
    return AdvanceBoth();
  }

  absl::Status AdvanceBoth() {
    ASSIGN_OR_RETURN(const DeviceModules student, bench_.Upload(layer_));
    const BlockIndex pruned{block_.layer, block_.block, &pruned_.blocks[block_.block]};
    for (Window& window : streams_.student) bench_.RunBlock(pruned, student, window);
    for (Window& window : streams_.teacher) bench_.RunBlock(block_, teacher_, window);
    return PassDropped();
  }

  Matrix WriterInputs(const DeviceModules& weights, Window& block_input) {
    return bench_.WriterInputs(block_, weights, block_input);
  }

  // As FitWriter, and takes the student past the block too. `channels` are as in FitProblem.
  // Returns any divisors, which the caller must pass on to the producer of the inputs.
  absl::StatusOr<Row> FitWriterAndAdvance(const Indexes& channels) {
    std::vector<Matrix> inputs;  // kept, as they take long to make
    ASSIGN_OR_RETURN(const InputChange change, FitWriter({.channels = channels}, &inputs));
    ASSIGN_OR_RETURN(const DeviceModules student, bench_.Upload({&layer_[place().writer], 1}));
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (change.divisors.size() > 0)
        inputs[i] = ScaleColumns(std::move(inputs[i]), change.divisors.cwiseInverse());
      bench_.AddToResidual(student.modules[0], inputs[i], streams_.student[i].residual);
    }
    return change.divisors;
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
                             WriterInputs(teacher_, BlockInputs().teacher[i]),
                             streams_.teacher[i].residual);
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
        Matrix reached = streams_.student[i].residual;
        bench_.AddToResidual(student.modules[writer], inputs, reached);
        weights = RelativeWeights(reached);
        if (distills_) {
          weights = weights.cwiseMin(RelativeWeights(streams_.teacher[i].residual));
          misses = (streams_.teacher[i].residual - reached) / spec_.residual_scale;
        }
      } else if (distills_) {
        misses = WriterInputs(teacher_, BlockInputs().teacher[i]) - inputs;
      }
      sum.Add(inputs, misses, weights.cwiseProduct(PositionWeights(inputs.rows())));
      if (kept_inputs != nullptr) kept_inputs->push_back(std::move(inputs));
    }
    if (!problem.misses_outputs) RETURN_IF_ERROR(advance_teacher());

    problem.targets = context_.TargetsOf(layout_.modules[writer], module);
    problem.bias = module.bias;
    ASSIGN_OR_RETURN(problem.moments, std::move(sum).Finish());
    return Fit(std::move(problem), context_.recipe, bench_.pool());
  }

  const FitContext& context_;
  const LayerTask& task_;
  Workbench& bench_;
  const model::ModelSpec& spec_;
  const model::LayerLayout layout_;
  const model::LayerSpec pruned_;
  BlockIndex block_;  // the one being fitted
  HostModules& layer_;
  Streams& streams_;
  const bool distills_;
  Streams layer_inputs_;  // only in a parallel layer
  DeviceModules teacher_;
};

}  // namespace

int64_t CalibrationFloats(const model::ModelSpec& spec, bool distills) {
  const int streams = distills ? 2 : 1;
  int64_t widest = 0;  // of what the fit of one layer keeps
  std::set<int> shared_caches;
  for (int index = 0; index < spec.layer_count(); ++index) {
    const model::LayerSpec& layer = spec.layers[index];
    const model::LayerLayout layout = model::DescribeLayer(spec, index);
    const int64_t inputs =
        layer.wiring == model::Wiring::kParallel ? streams * spec.hidden_size : 0;
    for (size_t i = 0; i < layer.blocks.size(); ++i) {
      const model::BlockSpec& block = layer.blocks[i];
      int64_t kept = 0;
      if (const auto* mixture = std::get_if<model::MixtureSpec>(&block)) {
        kept = int64_t{streams} * mixture->latent_size;
      } else if (!std::holds_alternative<model::MlpSpec>(block) &&
                 !std::holds_alternative<model::ScaleSpec>(block)) {
        kept = layout.modules[layout.blocks[i].writer].stacks[0][0].tensor.columns;
      }
      widest = std::max(widest, inputs + kept);
    }
    if (const int owner = model::StateLayerOf(spec, index); owner != index)
      shared_caches.insert(owner);
  }
  int64_t carried = spec.hidden_size;
  // A key and a value of 16 bits take one float.
  for (const int owner : shared_caches)
    carried += model::FindBlock<model::AttentionSpec>(spec.layers[owner])->kv_width();
  return streams * carried + widest;
}

absl::Status FitLayer(const FitContext& context, const LayerTask& task, HostModules& layer,
                      Streams& streams) {
  return WithContext(LayerFitter(context, task, layer, streams).Run(),
                     absl::StrFormat("layer %d", task.index));
}

}  // namespace bitsift::quantizer
