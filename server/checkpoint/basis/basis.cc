#include "server/checkpoint/basis/basis.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "base/status.h"
#include "base/system/sha256.h"
#include "server/checkpoint/common/model_files.h"
#include "server/checkpoint/gguf/file_names.h"
#include "server/checkpoint/importers/native.h"
#include "server/checkpoint/importers/settings.h"
#include "server/checkpoint/safetensors/tensor_files.h"

namespace bitsift::checkpoint {
namespace {

// AWQ and SmoothQuant move scales into the norms and the previous matrices, and keep no copy.
bool NamesRescaling(const Json& settings) {
  const std::string algorithm =
      absl::AsciiStrToLower(GetMember<std::string>(settings, "quant_algo").value_or(""));
  return absl::StrContains(algorithm, "_awq") || absl::StrContains(algorithm, "_sq");
}

// For a model whose config.json has no BasisSettings.
absl::StatusOr<bool> ShowsChangeOfBasis(const std::filesystem::path& folder, const Json& config) {
  ASSIGN_OR_RETURN(const QuantizationSettings settings, ReadQuantizationSettings(folder, config));
  if (settings.method == kNativeMethod) return ChangesBasis(settings.json->value("recipe", Json()));
  if (settings.method == "awq") return true;
  if (settings.method == "modelopt") {
    ASSIGN_OR_RETURN(const auto layers, GetObjects(*settings.json, "quantized_layers"));
    const auto rescales = [](const auto& layer) { return NamesRescaling(*layer.second); };
    return NamesRescaling(*settings.json) || std::ranges::any_of(layers, rescales);
  }
  // An export has its recipe only in its report. Other programs may write a file of that name.
  const Json report = ReadJsonObject(folder / "report.json").value_or(Json());
  const Json* recipe = FindMember(report, "recipe");
  if (recipe == nullptr || FindMember(*recipe, "bitsift_version") == nullptr) return false;
  return ChangesBasis(*recipe);
}

absl::StatusOr<std::vector<std::string>> ReadBasisRecords(const std::filesystem::path& folder) {
  ASSIGN_OR_RETURN(const TensorFiles stored, TensorFiles::Open(folder));
  std::vector<std::string> records;
  for (const MappedFile& file : stored.files) {
    ASSIGN_OR_RETURN(std::string record, ParseSafetensorsMetadata(file.bytes(), kBasisKey));
    if (!record.empty()) records.push_back(std::move(record));
  }
  return records;
}

absl::StatusOr<ModelBasis> ReadFolderBasis(const std::filesystem::path& folder) {
  ASSIGN_OR_RETURN(const Json config, ReadJsonObject(folder / kConfigFile));
  const Json* settings = FindMember(config, kBasisKey);
  if (settings == nullptr) {
    ASSIGN_OR_RETURN(const bool changed, ShowsChangeOfBasis(folder, config));
    return ModelBasis{changed ? BasisKind::kUnrecorded : BasisKind::kOriginal};
  }
  ASSIGN_OR_RETURN(const auto expected, GetList<std::string>(*settings, "sha256"));
  ASSIGN_OR_RETURN(const std::vector<std::string> records, ReadBasisRecords(folder));
  // A program that saves the weights again keeps config.json's members, and drops the records.
  if (expected.empty() || records.empty()) return ModelBasis{BasisKind::kUnrecorded};

  std::vector<std::string> found(records.size());
  std::ranges::transform(records, found.begin(), BasisRecordChecksum);
  if (found != expected) {
    return absl::DataLossError(absl::StrFormat(
        "the shards' records differ from the checksums under \"%s\" in %s: restore the folder, or "
        "quantize the original again",
        kBasisKey, kConfigFile));
  }
  ModelBasis basis{BasisKind::kRecorded};
  for (const std::string& record : records) {
    ASSIGN_OR_RETURN(TensorBases tensors, ParseBasisRecord(record));
    basis.tensors.merge(tensors);
    if (!tensors.empty()) return Invalid("%s has two records", Quoted(tensors.begin()->first));
  }
  return basis;
}

}  // namespace

const char* BasisKindName(BasisKind kind) {
  if (kind == BasisKind::kOriginal) return "original";
  return kind == BasisKind::kRecorded ? "recorded" : "unrecorded";
}

absl::StatusOr<ModelBasis> ReadBasis(const std::filesystem::path& model) {
  if (IsGgufPath(model)) return ModelBasis();
  absl::StatusOr<ModelBasis> basis = ReadFolderBasis(model);
  RETURN_IF_ERROR(WithContext(basis.status(), "the basis of " + model.string()));
  return basis;
}

std::string BasisRecordChecksum(std::string_view record) {
  Sha256 hash;
  hash.Add(std::as_bytes(std::span(record)));
  return std::move(hash).Finish();
}

Json BasisSettings(const std::vector<std::string>& checksums) { return {{"sha256", checksums}}; }

absl::StatusOr<bool> ChangesBasis(const Json& recipe) {
  // With its recipe edited out, a folder cannot show that it kept the basis.
  if (FindMember(recipe, "stages") == nullptr) return true;
  ASSIGN_OR_RETURN(const auto stages, GetList<std::string>(recipe, "stages"));
  ASSIGN_OR_RETURN(const double pruned_share, GetMember<double>(recipe, "prune", 0.0));
  const auto keeps_basis = [](const std::string& stage) {
    return stage == "distill" || stage == "gptq";
  };
  return !std::ranges::all_of(stages, keeps_basis) || pruned_share > 0 ||
         FindMember(recipe, "keep_layers") != nullptr;
}

}  // namespace bitsift::checkpoint
