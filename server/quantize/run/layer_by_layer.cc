#include "server/quantize/run/layer_by_layer.h"

#include <algorithm>

#include "base/status.h"
#include "kernels/quant/quantize.h"
#include "server/quantize/export/basis_record.h"
#include "server/quantize/methods/layer_fitting.h"
#include "server/quantize/methods/rescaling.h"

namespace bitsift::quantizer {
namespace {

class Walker {
 public:
  Walker(const Run& run, RunState& state)
      : run_(run),
        state_(state),
        spec_(run.model.spec()),
        layers_(state.plan.layers),
        context_{run.bench, run.recipe, state.plan.choices, findings_} {}

  absl::Status Walk() {
    if (state_.finished_layers == 0 && !run_.windows.empty()) RETURN_IF_ERROR(StartStreams());
    while (state_.finished_layers < std::ssize(layers_)) {
      RETURN_IF_ERROR(QuantizeNextLayer());
      ++state_.finished_layers;
      RETURN_IF_ERROR(run_.work.Save(state_));
    }
    RETURN_IF_ERROR(QuantizeEnds());
    ShowProgress(1);
    return absl::OkStatus();
  }

 private:
  void ShowProgress(int steps) const {
    run_.progress("Quantizing", state_.finished_layers * LayerTask::kSteps + steps,
                  std::ssize(layers_) * LayerTask::kSteps + 1);
  }

  // Nothing is known of their use before the layers have run, so they are only rounded.
  absl::Status RoundTables(HostModules& ends) {
    const std::vector<model::ModuleSpec> layout = model::DescribeEnds(spec_);
    for (const int table : {model::kTokenTable, model::kPositionTable, model::kPerLayerProjection})
      RETURN_IF_ERROR(RoundModule(context_, layout[table], ends[table]));
    return absl::OkStatus();
  }

  // Straight from the checkpoint: in floats, it might not fit in memory.
  absl::Status RoundPerLayerTable(const model::ModuleSpec& layout, HostModule& module) {
    ASSIGN_OR_RETURN(const std::optional<PerLayerEmbedding> original,
                     run_.model.ViewPerLayerEmbedding());
    if (!original) return absl::OkStatus();
    const std::string& name = NameOf(layout.stacks[0]);
    ASSIGN_OR_RETURN(
        QuantMatrix rounded,
        Quantize(original->table, context_.choices.at(name).format, run_.bench.pool()));
    const Indexes rows = Spread(rounded.rows(), kSampledRows);
    const Matrix wanted = Decode(original->table, rows);
    findings_.errors[name] = {(Decode(rounded, rows) - wanted).squaredNorm(), wanted.squaredNorm()};
    module.stacks.emplace_back().push_back(std::move(rounded));
    return absl::OkStatus();
  }

  absl::Status StartStreams() {
    ASSIGN_OR_RETURN(HostModules ends, run_.model.ReadEnds());
    const auto embed = [&](std::vector<Window>& stream) {
      for (const auto& window : run_.windows) stream.push_back(Embed(spec_, ends, window));
    };
    if (run_.recipe.stages.distill) embed(state_.streams.teacher);
    RETURN_IF_ERROR(RoundTables(ends));
    embed(state_.streams.student);
    findings_ = {};
    return PassTeacher(0, layers_.front());
  }

  absl::Status PassTeacher(int begin, int end) {
    for (int index = begin; index < end && !state_.streams.teacher.empty(); ++index) {
      ASSIGN_OR_RETURN(const HostModules layer, run_.model.ReadLayer(index));
      ASSIGN_OR_RETURN(const DeviceModules weights, run_.bench.Upload(layer));
      for (Window& window : state_.streams.teacher) run_.bench.RunLayer(index, weights, window);
    }
    return absl::OkStatus();
  }

  absl::Status QuantizeNextLayer() {
    ShowProgress(0);
    const int place = state_.finished_layers;
    const int index = layers_[place];
    const int next = place + 1 < std::ssize(layers_) ? layers_[place + 1] : spec_.layer_count();
    ASSIGN_OR_RETURN(HostModules layer, run_.model.ReadLayer(index));
    RETURN_IF_ERROR(FitLayer(context_,
                             {.index = index,
                              .pass_dropped = [&] { return PassTeacher(index + 1, next); },
                              .progress = [&](int steps) { ShowProgress(steps); }},
                             layer, state_.streams));
    const std::vector<model::ModuleSpec> layout = model::DescribeLayer(spec_, index).modules;
    AddToReport(layout, layer, index);
    return Write(layout, model::DescribeLayer(run_.result, place).modules, layer);
  }

  absl::Status QuantizeEnds() {
    const std::vector<model::ModuleSpec> layout = model::DescribeEnds(spec_);
    ASSIGN_OR_RETURN(HostModules ends, run_.model.ReadEnds());
    RETURN_IF_ERROR(RoundTables(ends));
    RETURN_IF_ERROR(RoundPerLayerTable(layout[model::kPerLayerTable], ends[model::kPerLayerTable]));
    for (const int reader : {model::kHeadMixer, model::kLmHead}) {
      if (ends[reader].stacks.empty()) continue;
      RETURN_IF_ERROR(WithContext(FitReader(context_, layout[reader], ends[reader], state_.streams),
                                  "the head"));
    }
    AddToReport(layout, ends, MatrixReport::kNoLayer);
    return Write(layout, layout, ends);
  }

  void AddToReport(const std::vector<model::ModuleSpec>& layout, const HostModules& modules,
                   int layer) {
    for (size_t module = 0; module < layout.size(); ++module) {
      for (size_t i = 0; i < layout[module].stacks.size(); ++i) {
        const model::StackLayout& parts = layout[module].stacks[i];
        const std::string& name = NameOf(parts);
        const QuantMatrix& first = modules[module].stacks[i][0];
        const OutputError error = findings_.errors[name];
        auto entry = std::ranges::find(state_.matrices, name, &MatrixReport::name);
        if (entry == state_.matrices.end()) {
          entry = state_.matrices.insert(
              entry, {.name = name,
                      .layer = layer,
                      .is_router = IsGate(parts),
                      .format = FormatName(first.format()),
                      .error = error.signal > 0 ? std::sqrt(error.noise / error.signal) : 0});
        }
        entry->parameters += std::ssize(parts) * first.rows() * first.columns();
        entry->bytes += std::ssize(parts) * StoredBytes(run_.recipe.container, first.format(),
                                                        first.rows(), first.columns());
      }
    }
    std::ranges::move(findings_.warnings, std::back_inserter(state_.warnings));
    findings_ = {};
  }

  // The layouts are those of the modules in the source and in the new model.
  absl::Status Write(const std::vector<model::ModuleSpec>& before,
                     const std::vector<model::ModuleSpec>& after, const HostModules& modules) {
    const std::string name = absl::StrFormat("model-%05d-of-%05d.safetensors",
                                             state_.finished_layers + 1, layers_.size() + 1);
    ShardTarget target{run_.work.model() / name, run_.recipe.container};
    if (run_.source_bases != nullptr) {
      ASSIGN_OR_RETURN(const checkpoint::TensorBases bases,
                       DescribeBases(before, after, modules, *run_.source_bases));
      target.basis_record = checkpoint::FormatBasisRecord(bases);
    }
    return WriteShard(target, after, modules, state_.catalog);
  }

  const Run& run_;
  RunState& state_;
  const model::ModelSpec& spec_;
  const std::vector<int>& layers_;
  Findings findings_;
  const FitContext context_;
};

}  // namespace

absl::Status QuantizeLayerByLayer(const Run& run, RunState& state) {
  return Walker(run, state).Walk();
}

}  // namespace bitsift::quantizer
