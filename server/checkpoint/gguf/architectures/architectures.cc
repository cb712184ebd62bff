#include "server/checkpoint/gguf/architectures/architectures.h"

#include <string>

#include "base/status.h"
#include "server/checkpoint/common/missing_families.h"
#include "server/checkpoint/common/model_files.h"

namespace bitsift::checkpoint {
namespace {

std::map<std::string_view, GgufArchitecture> AllArchitectures() {
  std::map<std::string_view, GgufArchitecture> all;
  for (const auto lineage :
       {DeepSeekArchitectures, GemmaArchitectures, GptArchitectures, GraniteArchitectures,
        LfmArchitectures, LlamaArchitectures, MuseArchitectures, NemotronArchitectures,
        OlmoArchitectures, QwenArchitectures}) {
    for (const GgufArchitecture& architecture : lineage())
      all.emplace(architecture.name, architecture);
  }
  return all;
}

}  // namespace

absl::StatusOr<const GgufArchitecture*> FindGgufArchitecture(const GgufMetadata& metadata) {
  static const auto architectures = AllArchitectures();
  ASSIGN_OR_RETURN(const auto kind, metadata.Get<std::string_view>("general.type", "model"));
  if (kind != "model") {
    return Invalid("the file is no model: its \"general.type\" is %s", Quoted(kind));
  }
  ASSIGN_OR_RETURN(const auto name, metadata.Get<std::string_view>("general.architecture"));
  if (const auto found = architectures.find(name); found != architectures.end())
    return &found->second;
  RETURN_IF_ERROR(RefuseMissingFamily(name));
  std::string known;
  for (const auto& [other, architecture] : architectures)
    known.append(known.empty() ? "" : ", ").append(other);
  return absl::UnimplementedError(
      absl::StrFormat("unknown architecture %s: expected one of %s", Quoted(name), known));
}

}  // namespace bitsift::checkpoint
