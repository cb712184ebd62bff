#include <algorithm>
#include <nlohmann/json.hpp>
#include <string>

#include "absl/strings/str_join.h"
#include "base/status.h"
#include "server/checkpoint/basis/basis.h"
#include "server/cli/commands.h"
#include "server/cli/progress_display.h"
#include "server/cli/report.h"
#include "server/serving/models/loading.h"

namespace bitsift::cli {
namespace {

struct Totals {
  explicit Totals(const model::ModelSummary& summary) {
    for (const model::TensorSummary& tensor : summary.tensors) {
      parameters += tensor.parameters;
      bytes += tensor.bytes;
    }
  }

  int64_t parameters = 0;
  int64_t bytes = 0;
};

// Scales and row factors count too.
double BitsPerWeight(int64_t bytes, int64_t parameters) { return 8.0 * bytes / parameters; }

int64_t HeadCopyBytes(const InspectFlags& flags, const model::ModelSummary& summary) {
  return flags.model.full_head ? 0 : summary.head_copy_bytes;
}

void PrintAsJson(const InspectFlags& flags, const model::ModelSummary& summary,
                 checkpoint::BasisKind basis) {
  nlohmann::ordered_json tensors = nlohmann::ordered_json::array();
  for (const model::TensorSummary& tensor : summary.tensors) {
    tensors.push_back({{"name", tensor.name},
                       {"shape", tensor.shape},
                       {"stored", tensor.stored},
                       {"format", tensor.format},
                       {"bytes", tensor.bytes},
                       {"bits_per_weight", BitsPerWeight(tensor.bytes, tensor.parameters)}});
  }
  const Totals totals(summary);
  PrintJson({{"model", flags.model.model},
             {"architecture", summary.architecture},
             {"layers", summary.layers},
             {"context_length", summary.trained_context},
             {"vocabulary_size", summary.vocabulary},
             {"parameters", totals.parameters},
             {"bytes", totals.bytes},
             {"bits_per_weight", BitsPerWeight(totals.bytes, totals.parameters)},
             {"head_copy_bytes", HeadCopyBytes(flags, summary)},
             {"basis", checkpoint::BasisKindName(basis)},
             {"tensors", tensors}});
}

void PrintAsText(const InspectFlags& flags, const model::ModelSummary& summary,
                 checkpoint::BasisKind basis) {
  const auto widest = [&](std::string model::TensorSummary::* column) {
    size_t width = std::string_view("Stored").size();
    for (const model::TensorSummary& tensor : summary.tensors) {
      width = std::max(width, (tensor.*column).size());
    }
    return static_cast<int>(width);
  };
  const int names = widest(&model::TensorSummary::name);
  const int stored = widest(&model::TensorSummary::stored);
  const int loaded = widest(&model::TensorSummary::format);
  absl::PrintF("%-*s  %-16s %-*s %-*s %10s %6s\n", names, "Tensor", "Shape", stored, "Stored",
               loaded, "Loaded", "Size", "Bits");
  for (const model::TensorSummary& tensor : summary.tensors) {
    absl::PrintF("%-*s  %-16s %-*s %-*s %10s %6.2f\n", names, tensor.name,
                 absl::StrJoin(tensor.shape, " x "), stored, tensor.stored, loaded, tensor.format,
                 DescribeBytes(tensor.bytes), BitsPerWeight(tensor.bytes, tensor.parameters));
  }
  const Totals totals(summary);
  absl::PrintF("\n");
  PrintRow(stdout, "Model",
           absl::StrFormat("%s (%s, %d layers, context %d, vocabulary %d)", flags.model.model,
                           summary.architecture, summary.layers, summary.trained_context,
                           summary.vocabulary));
  PrintRow(
      stdout, "Weights",
      absl::StrFormat("%d in %s, %.2f bits each", totals.parameters, DescribeBytes(totals.bytes),
                      BitsPerWeight(totals.bytes, totals.parameters)));
  if (const int64_t bytes = HeadCopyBytes(flags, summary); bytes > 0) {
    PrintRow(stdout, "Head",
             absl::StrFormat("%s more for a 4-bit copy, which --full-head leaves out",
                             DescribeBytes(bytes)));
  }
  const char* changed = basis == checkpoint::BasisKind::kOriginal ? "" : "changed, ";
  PrintRow(stdout, "Basis", absl::StrFormat("%s%s", changed, checkpoint::BasisKindName(basis)));
}

}  // namespace

absl::Status RunInspect(const InspectFlags& flags) {
  RETURN_IF_ERROR(serving::OpenDevice(flags.model).status());
  ProgressDisplay display;
  ASSIGN_OR_RETURN(const std::filesystem::path folder,
                   serving::FetchModel(flags.model, serving::WantedFiles::kWeights,
                                       display.AsProgress(), PrintedHubLog()));
  ASSIGN_OR_RETURN(const model::ModelSummary summary,
                   model::InspectModel(folder, flags.model.weights));
  checkpoint::ModelBasis basis;
  if (!flags.model.weights.random) {
    ASSIGN_OR_RETURN(basis, checkpoint::ReadBasis(folder));
  }
  if (flags.json) {
    PrintAsJson(flags, summary, basis.kind);
  } else {
    PrintAsText(flags, summary, basis.kind);
  }
  return absl::OkStatus();
}

}  // namespace bitsift::cli
