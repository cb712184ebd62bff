#include "server/model/families/families.h"

#include <nlohmann/json.hpp>
#include <string>

#include "server/checkpoint/checkpoint.h"
#include "server/model/families/config_reader.h"

namespace bitsift::model {
namespace {

absl::StatusOr<Family> FindFamily(const Json& config) {
  ASSIGN_OR_RETURN(const std::string type, GetMember<std::string>(config, "model_type"));
  std::string known;
  for (const auto lineage : kLineages) {
    for (const Family& family : lineage()) {
      if (family.model_type == type) return family;
      known.append(known.empty() ? "" : ", ").append(family.model_type);
    }
  }
  return Unsupported("unknown architecture \"%s\": expected one of %s", type, known);
}

absl::StatusOr<ModelSpec> ParseModelSpec(const Json& config) {
  ASSIGN_OR_RETURN(const Family family, FindFamily(config));
  ASSIGN_OR_RETURN(ModelSpec model, family.read(config));
  model.architecture = family.model_type;
  if (const Json* quantization = FindMember(config, "quantization_config")) {
    ASSIGN_OR_RETURN(model.head.mixer, GetMember<bool>(*quantization, "head_mixer", false));
  }
  return model;
}

}  // namespace

absl::StatusOr<ModelSpec> ReadModelSpec(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(const Json config, checkpoint::ReadCheckpointConfig(path));
  absl::StatusOr<ModelSpec> model = ParseModelSpec(config);
  RETURN_IF_ERROR(WithContext(model.status(), is_directory(path) ? path / "config.json" : path));
  return model;
}

}  // namespace bitsift::model
