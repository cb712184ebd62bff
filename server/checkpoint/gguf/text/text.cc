#include "server/checkpoint/gguf/text/text.h"

#include <cmath>

#include "absl/strings/str_join.h"
#include "base/status.h"
#include "server/checkpoint/common/model_files.h"
#include "server/checkpoint/gguf/gguf.h"
#include "server/checkpoint/gguf/text/vocabulary.h"
#include "server/sampling/settings.h"

namespace bitsift::checkpoint {
namespace {

using Files = std::map<std::string, std::string>;

std::string MakeTokenizerConfig(const GgufVocabulary& vocabulary) {
  std::vector<std::string> members;
  for (const auto& [role, id] : {std::pair{"bos", vocabulary.bos},
                                 {"eos", vocabulary.eos},
                                 {"unk", vocabulary.unknown},
                                 {"pad", vocabulary.padding}}) {
    if (!id) continue;
    members.push_back(absl::StrFormat("\"%s_token\":", role));
    AppendJsonString(vocabulary.tokens[*id], members.back());
  }
  return "{" + absl::StrJoin(members, ",") + "}";
}

// The converter copies the settings of generation_config.json, but not "do_sample".
absl::StatusOr<std::string> MakeGenerationConfig(const GgufMetadata& metadata,
                                                 const GgufVocabulary& vocabulary) {
  std::string json = "{\"eos_token_id\":[" + absl::StrJoin(vocabulary.eog_ids, ",") + "]";
  ASSIGN_OR_RETURN(const std::vector suppressed,
                   metadata.GetArray<int64_t>("tokenizer.ggml.suppress_tokens"));
  if (!suppressed.empty()) json += ",\"suppress_tokens\":[" + absl::StrJoin(suppressed, ",") + "]";
  bool samples = false;
  for (const sampling::SettingInfo& setting : sampling::kSettings) {
    if (setting.gguf_name == nullptr) continue;
    const std::string key = std::string("general.sampling.") + setting.gguf_name;
    if (!metadata.Has(key)) continue;
    ASSIGN_OR_RETURN(const double value, metadata.Get<double>(key));
    if (!std::isfinite(value)) return Invalid("\"%s\" must be finite", key);
    absl::StrAppendFormat(&json, ",\"%s\":%.9g", setting.name, value);
    samples = samples || setting.effect == sampling::SettingInfo::Effect::kShapesDraw;
  }
  return json + (samples ? ",\"do_sample\":true}" : "}");
}

absl::Status AddTemplates(const GgufMetadata& metadata, Files& files) {
  constexpr std::string_view kNamed = "tokenizer.chat_template.";
  for (const auto& [key, value] : metadata.values()) {
    std::string name;
    if (key == "tokenizer.chat_template") {
      name = "chat_template.jinja";
    } else if (key.starts_with(kNamed) && IsPlainName(key.substr(kNamed.size()))) {
      name = absl::StrFormat("additional_chat_templates/%s.jinja", key.substr(kNamed.size()));
    } else {
      continue;
    }
    ASSIGN_OR_RETURN(files[name], metadata.Get<std::string_view>(key));
  }
  return absl::OkStatus();
}

absl::StatusOr<Files> MakeFiles(const GgufMetadata& metadata) {
  Files files;
  ASSIGN_OR_RETURN(const auto model,
                   metadata.Get<std::string_view>("tokenizer.ggml.model", "none"));
  if (model == "none" || model == "no_vocab") return files;
  ASSIGN_OR_RETURN(const GgufVocabulary vocabulary, GgufVocabulary::Read(metadata));
  ASSIGN_OR_RETURN(files["tokenizer.json"], MakeTokenizerJson(metadata, vocabulary));
  files["tokenizer_config.json"] = MakeTokenizerConfig(vocabulary);
  ASSIGN_OR_RETURN(files["generation_config.json"], MakeGenerationConfig(metadata, vocabulary));
  RETURN_IF_ERROR(AddTemplates(metadata, files));
  return files;
}

}  // namespace

absl::Status CheckGgufText(const GgufMetadata& metadata) { return MakeFiles(metadata).status(); }

absl::StatusOr<Files> ReadGgufTextFiles(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(const Gguf gguf, Gguf::Open(path));
  absl::StatusOr<Files> files = MakeFiles(gguf.metadata);
  RETURN_IF_ERROR(WithContext(files.status(), path.string()));
  return files;
}

}  // namespace bitsift::checkpoint
