#include "server/model/families/families.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>
#include <string>

#include "absl/strings/str_join.h"
#include "server/checkpoint/checkpoint.h"
#include "server/checkpoint/common/missing_families.h"
#include "server/model/families/config/config_reader.h"
#include "server/model/families/wrappers.h"

namespace bitsift::model {
namespace {

absl::StatusOr<Family> FindFamily(const Json& config) {
  ASSIGN_OR_RETURN(const std::string type, GetMember<std::string>(config, "model_type"));
  std::set<std::string> known;
  for (const auto lineage : kLineages) {
    for (const Family& family : lineage()) {
      if (family.model_type == type) return family;
      known.emplace(family.model_type);
    }
  }
  RETURN_IF_ERROR(checkpoint::RefuseMissingFamily(type));
  for (const Wrapper& wrapper : Wrappers()) known.emplace(wrapper.model_type);
  return Unsupported("unknown architecture \"%s\": expected one of %s", type,
                     absl::StrJoin(known, ", "));
}

absl::StatusOr<ModelSpec> ParseTextModel(const Json& config) {
  ASSIGN_OR_RETURN(const Family family, FindFamily(config));
  ASSIGN_OR_RETURN(ModelSpec model, family.read(config));
  model.architecture = family.model_type;
  return model;
}

absl::StatusOr<ModelSpec> ParseAnyModel(const Json& config) {
  ASSIGN_OR_RETURN(const std::string type, GetMember<std::string>(config, "model_type"));
  const auto wrapper = std::ranges::find(Wrappers(), type, &Wrapper::model_type);
  if (wrapper == Wrappers().end()) return ParseTextModel(config);
  ASSIGN_OR_RETURN(const Json text, TextConfigOf(config, *wrapper));
  ASSIGN_OR_RETURN(ModelSpec model, ParseTextModel(text));
  RETURN_IF_ERROR(Wrap(config, *wrapper, model));
  model.architecture = wrapper->model_type;
  return model;
}

}  // namespace

absl::StatusOr<ModelSpec> ParseModelSpec(const Json& config) {
  ASSIGN_OR_RETURN(ModelSpec model, ParseAnyModel(config));
  if (const Json* quantization = FindMember(config, "quantization_config")) {
    ASSIGN_OR_RETURN(model.head.mixer, GetMember<bool>(*quantization, "head_mixer", false));
  }
  return model;
}

absl::StatusOr<ModelSpec> ReadModelSpec(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(const Json config, checkpoint::ReadCheckpointConfig(path));
  absl::StatusOr<ModelSpec> model = ParseModelSpec(config);
  RETURN_IF_ERROR(WithContext(model.status(), is_directory(path) ? path / "config.json" : path));
  // Second, since another format is no help to someone whose architecture is refused.
  RETURN_IF_ERROR(checkpoint::CheckCheckpointFormat(path, config));
  return model;
}

}  // namespace bitsift::model
