#include "server/quantize/plan/survey.h"

#include <algorithm>

#include "base/status.h"
#include "server/quantize/methods/layer_fitting.h"
#include "server/quantize/methods/rounding.h"

namespace bitsift::quantizer {
namespace {

constexpr QuantFormat kTriedFormat{Codec::kInt4, 64};
constexpr int64_t kMostFittingTokens = 8192;
constexpr int64_t kMostProbeTokens = 1024;
constexpr int64_t kScoredPerWindow = 256;

using Probe = std::vector<Window>;

// The squared error of some of the unit's rows in each of its formats, over that in the tried one.
absl::StatusOr<std::vector<double>> RelativeErrors(const Unit& unit, const HostModules& layer,
                                                   ThreadPool& pool) {
  const QuantMatrix& matrix = layer[unit.module].stacks[unit.stacks[0]][0];
  const Matrix rows = Decode(matrix, Spread(matrix.rows(), 64));
  const auto error_in = [&](QuantFormat format) -> absl::StatusOr<double> {
    ASSIGN_OR_RETURN(const QuantMatrix rounded,
                     RoundWeighted(rows, Row::Ones(rows.cols()), format, pool));
    return (Decode(rounded) - rows).squaredNorm();
  };
  ASSIGN_OR_RETURN(const double tried, error_in(kTriedFormat));
  std::vector<double> errors;
  for (const QuantFormat format : unit.formats) {
    ASSIGN_OR_RETURN(const double error, error_in(format));
    errors.push_back(tried > 0 ? error / tried : 0);
  }
  return errors;
}

class Surveyor {
 public:
  Surveyor(const SurveyTask& task, Workbench& bench)
      : task_(task), bench_(bench), spec_(bench.spec()) {}

  absl::StatusOr<Survey> Run() && {
    RETURN_IF_ERROR(StartStreams());
    // A layer's work grows with the probes that have begun.
    const int64_t steps = int64_t{spec_.layer_count()} * (spec_.layer_count() + 1);
    for (int layer = 0; layer < spec_.layer_count(); ++layer) {
      task_.progress("Measuring sensitivity", int64_t{layer} * (layer + 1), steps);
      RETURN_IF_ERROR(PassLayer(layer));
    }
    RETURN_IF_ERROR(Score());
    task_.progress("Measuring sensitivity", steps, steps);
    return std::move(survey_);
  }

 private:
  // Probes come from the other end of the text than the tokens that the rounding is fitted to.
  absl::Status StartStreams() {
    ASSIGN_OR_RETURN(const HostModules ends, task_.model.ReadEnds());
    int64_t left = task_.units.empty() ? 0 : kMostFittingTokens;
    for (size_t i = 0; i < task_.windows.size() && left > 0; ++i) {
      fitting_.student.push_back(Embed(spec_, ends, task_.windows[i]));
      left -= std::ssize(task_.windows[i]);
    }
    left = kMostProbeTokens;
    for (size_t i = task_.windows.size(); i > 0 && left > 0; --i) {
      const std::span window(task_.windows[i - 1]);
      const size_t length = std::min<size_t>(window.size(), left);
      clean_.push_back(Embed(spec_, ends, window.first(length)));
      left -= static_cast<int64_t>(length);
    }
    return absl::OkStatus();
  }

  absl::StatusOr<HostModules> Rounded(int index) {
    ASSIGN_OR_RETURN(HostModules layer, task_.model.ReadLayer(index));
    Choices choices;
    for (const model::ModuleSpec& module : model::DescribeLayer(spec_, index).modules) {
      for (const model::StackLayout& stack : module.stacks) {
        choices[NameOf(stack)] = {IsGate(stack) ? QuantFormat{} : kTriedFormat};
      }
    }
    // The other stages would change a matrix's neighbours too.
    const Recipe recipe{.stages = {.gptq = task_.recipe.stages.gptq},
                        .damping = task_.recipe.damping};
    Findings ignored;
    RETURN_IF_ERROR(
        FitLayer({bench_, recipe, choices, ignored}, {.index = index}, layer, fitting_));
    return layer;
  }

  void Advance(int index, const DeviceModules& weights, Probe& probe) {
    for (Window& window : probe) bench_.RunLayer(index, weights, window);
  }

  absl::Status StartUnitProbes(int index, HostModules& layer) {
    ASSIGN_OR_RETURN(HostModules rounded, Rounded(index));
    for (const Unit& unit : task_.units) {
      if (unit.layer != index) continue;
      ASSIGN_OR_RETURN(survey_.rounding.emplace_back(), RelativeErrors(unit, layer, bench_.pool()));
      const auto exchange = [&] {
        for (const size_t i : unit.stacks)
          std::swap(layer[unit.module].stacks[i], rounded[unit.module].stacks[i]);
      };
      exchange();
      ASSIGN_OR_RETURN(const DeviceModules changed, bench_.Upload(layer));
      exchange();
      Advance(index, changed, unit_probes_.emplace_back(clean_));
    }
    return absl::OkStatus();
  }

  absl::Status PassLayer(int index) {
    ASSIGN_OR_RETURN(HostModules layer, task_.model.ReadLayer(index));
    ASSIGN_OR_RETURN(const DeviceModules original, bench_.Upload(layer));
    for (Probe& probe : unit_probes_) Advance(index, original, probe);
    for (Probe& probe : layer_probes_) Advance(index, original, probe);
    if (!task_.units.empty()) RETURN_IF_ERROR(StartUnitProbes(index, layer));
    if (task_.drops_layers) layer_probes_.push_back(clean_);
    Advance(index, original, clean_);
    return bench_.status();
  }

  Matrix LogProbabilities(const DeviceModules& ends, const Window& window) {
    const Indexes scored = Spread(window.residual.rows(), kScoredPerWindow);
    Matrix logits = bench_.Logits(ends, RowsOf(window.residual, scored));
    ForEachRun(logits.rows(), 1, bench_.pool(), [&](int64_t i, int64_t /*count*/) {
      auto row = logits.row(i).array();
      row -= row.maxCoeff();
      row -= std::log(row.exp().sum());
    });
    return logits;
  }

  absl::Status Score() {
    ASSIGN_OR_RETURN(const HostModules host_ends, task_.model.ReadEnds());
    ASSIGN_OR_RETURN(const DeviceModules ends, bench_.Upload(host_ends));
    std::vector<double> unit_losses(unit_probes_.size());
    survey_.dropping.resize(layer_probes_.size());
    for (size_t window = 0; window < clean_.size(); ++window) {
      const Matrix wanted = LogProbabilities(ends, clean_[window]);
      const Matrix chances = wanted.array().exp();
      const auto add_losses = [&](const std::vector<Probe>& probes, std::vector<double>& losses) {
        for (size_t i = 0; i < probes.size(); ++i) {
          const Matrix found = LogProbabilities(ends, probes[i][window]);
          const double total = chances.cwiseProduct(wanted - found).cast<double>().sum();
          losses[i] +=
              std::isfinite(total) ? std::max(total, 0.0) / found.rows() / clean_.size() : 1e9;
        }
      };
      add_losses(unit_probes_, unit_losses);
      add_losses(layer_probes_, survey_.dropping);
    }
    for (size_t i = 0; i < unit_losses.size(); ++i) {
      // Above zero, so that spare bits are spent even where a loss is too small to measure.
      for (double& loss : survey_.rounding[i]) loss *= unit_losses[i] + 1e-7;
    }
    return bench_.status();
  }

  const SurveyTask& task_;
  Workbench& bench_;
  const model::ModelSpec& spec_;
  Streams fitting_;
  Probe clean_;
  std::vector<Probe> unit_probes_;
  std::vector<Probe> layer_probes_;
  Survey survey_;
};

}  // namespace

absl::StatusOr<Survey> TakeSurvey(const SurveyTask& task, Workbench& bench) {
  return Surveyor(task, bench).Run();
}

}  // namespace bitsift::quantizer
