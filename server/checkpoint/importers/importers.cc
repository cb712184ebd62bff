#include "server/checkpoint/importers/importers.h"

#include <algorithm>
#include <array>
#include <map>
#include <optional>

#include "absl/strings/str_join.h"
#include "base/status.h"
#include "server/checkpoint/common/model_files.h"
#include "server/checkpoint/importers/methods.h"
#include "server/checkpoint/importers/native.h"
#include "server/checkpoint/importers/settings.h"

namespace bitsift::checkpoint {
namespace {

struct Method {
  const char* name;
  absl::StatusOr<Importer> (*make)(const Json& settings);
};

constexpr std::array kMethods = {
    Method{"awq", AwqImporter},
    Method{"bitsandbytes", BitsandbytesImporter},
    Method{"compressed-tensors", CompressedTensorsImporter},
    Method{"fbgemm_fp8", Fp8Importer},
    Method{"fp8", Fp8Importer},
    Method{"gptq", GptqImporter},
    Method{"modelopt", ModelOptImporter},
    Method{"mxfp4", Mxfp4Importer},
};

// The tensors that serve only to quantize activations or the KV cache.
constexpr std::array kActivationTensors = {
    ".activation_scale", ".input_global_scale", ".input_scale",
    ".input_scale_ub",   ".input_zero_point",   ".k_bias",
    ".k_scale",          ".k_zero_point",       ".kv_scale",
    ".output_scale",     ".output_zero_point",  ".prob_scale",
    ".q_scale",          ".q_zero_point",       ".v_bias",
    ".v_scale",          ".v_zero_point",       "_proj_activation_scale"};

absl::StatusOr<std::optional<Importer>> FindImporter(const QuantizationSettings& settings) {
  if (settings.method.empty()) return std::nullopt;
  const auto* method = std::ranges::find(kMethods, settings.method, &Method::name);
  if (method == kMethods.end()) {
    const auto name = [](std::string* text, const Method& known) { *text += known.name; };
    return absl::UnimplementedError(
        absl::StrFormat("the quantization method %s is not supported: expected %s",
                        Quoted(settings.method), absl::StrJoin(kMethods, ", ", name)));
  }
  absl::StatusOr<Importer> importer = method->make(*settings.json);
  RETURN_IF_ERROR(WithContext(importer.status(), settings.method + " settings"));
  return *std::move(importer);
}

// Each one's name, and the character that follows it in the names of its parts.
std::map<std::string, char> QuantizedModules(const Importer& importer,
                                             const StoredTensors& tensors) {
  std::map<std::string, char> modules;
  const auto add = [&](std::string_view last_name, char separator, std::string_view marker) {
    const std::string ending = std::string(last_name) + separator + std::string(marker);
    for (const auto& [name, tensor] : tensors) {
      if (name.ends_with(ending))
        modules.emplace(name.substr(0, name.size() - marker.size() - 1), separator);
    }
  };
  for (const std::string_view marker : importer.marker_tensors) add("", '.', marker);
  for (const std::string_view marker : importer.stack_markers) add("_proj", '_', marker);
  return modules;
}

absl::Status ImportModule(const decltype(Importer::take)& take, ModuleTensors module,
                          Checkpoint& checkpoint) {
  ASSIGN_OR_RETURN(PackedLayout layout, take(module));
  ASSIGN_OR_RETURN(checkpoint.weights[module.name() + ".weight"],
                   WeightOf(std::move(layout), module));
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckQuantization(const std::filesystem::path& folder, const Json& config) {
  ASSIGN_OR_RETURN(const QuantizationSettings settings, ReadQuantizationSettings(folder, config));
  if (settings.method == kNativeMethod) return CheckNativeVersion(*settings.json);
  return FindImporter(settings).status();
}

absl::Status ImportQuantized(const std::filesystem::path& folder, const Json& config,
                             StoredTensors& tensors, Checkpoint& checkpoint) {
  ASSIGN_OR_RETURN(const QuantizationSettings settings, ReadQuantizationSettings(folder, config));
  if (settings.method == kNativeMethod) return ImportNative(*settings.json, tensors, checkpoint);
  ASSIGN_OR_RETURN(const std::optional<Importer> importer, FindImporter(settings));
  if (!importer) return absl::OkStatus();
  const std::map<std::string, char> modules = QuantizedModules(*importer, tensors);
  if (modules.empty()) {
    checkpoint.notes.emplace_back(
        "the checkpoint has quantization settings, but no weight is stored that way: they run "
        "unrounded, unless --quantize is given");
  }
  for (const auto& [name, separator] : modules) {
    const auto& take = separator == '.' ? importer->take : importer->take_stack;
    RETURN_IF_ERROR(WithContext(ImportModule(take, {name, tensors, separator}, checkpoint),
                                "the module " + Quoted(name)));
  }
  if (importer->finish) {
    ASSIGN_OR_RETURN(const std::vector<std::string> notes, importer->finish());
    checkpoint.notes.insert(checkpoint.notes.end(), notes.begin(), notes.end());
  }
  const size_t unused = std::erase_if(tensors, [](const auto& tensor) {
    return std::ranges::any_of(kActivationTensors,
                               [&](const char* ending) { return tensor.first.ends_with(ending); });
  });
  if (unused > 0 || importer->quantizes_activations) {
    checkpoint.NoteUnusedActivationScales(static_cast<int64_t>(unused));
  }
  return absl::OkStatus();
}

}  // namespace bitsift::checkpoint
