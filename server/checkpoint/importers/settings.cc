#include "server/checkpoint/importers/settings.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "base/status.h"
#include "kernels/quant/codec.h"
#include "server/checkpoint/common/model_files.h"

namespace bitsift::checkpoint {
namespace {

// Files from before "quant_method" show their method by their other keys.
absl::StatusOr<std::string> MethodOf(const Json& settings, const char* fallback) {
  const auto has = [&](const char* key) { return FindMember(settings, key) != nullptr; };
  if (has("quant_algo")) fallback = "modelopt";
  if (has("load_in_4bit") || has("load_in_8bit")) fallback = "bitsandbytes";
  if (has("w_bit") || has("zero_point")) fallback = "awq";
  ASSIGN_OR_RETURN(const std::string alias, GetMember<std::string>(settings, "method", fallback));
  ASSIGN_OR_RETURN(const std::string method,
                   GetMember<std::string>(settings, "quant_method", alias));
  if (method.empty()) return Invalid("\"quant_method\" is missing");
  return absl::AsciiStrToLower(method);
}

// A side file's settings win, as they do for the tools that write one. But where a side file and
// config.json name different layouts, either choice could give nonsense.
absl::Status MergeSettings(const Json& side, Json& settings) {
  for (const char* key : {"checkpoint_format", "format", "version", "quant_algo"}) {
    const absl::StatusOr<std::string> ours = GetMember<std::string>(side, key);
    const absl::StatusOr<std::string> theirs = GetMember<std::string>(settings, key);
    if (ours.ok() && theirs.ok() && !absl::EqualsIgnoreCase(*ours, *theirs)) {
      return Invalid("\"%s\" is %s, but %s in %s", key, Quoted(*ours), Quoted(*theirs),
                     kConfigFile);
    }
  }
  for (const auto& [key, value] : side.items()) {
    if (!value.is_null()) settings[key] = value;
  }
  return absl::OkStatus();
}

absl::Status CheckGroupSize(std::string_view key, int64_t size) {
  if (size > 0 && size <= kWholeRow && size % kGroupQuantum == 0) return absl::OkStatus();
  return absl::UnimplementedError(
      absl::StrFormat("\"%s\": groups of %d are not supported: expected a multiple of %d, up to %d",
                      std::string(key), size, kGroupQuantum, kWholeRow));
}

absl::StatusOr<QuantizationSettings> SettingsIn(const Json& config) {
  for (const char* key : {"quantization_config", "compression_config"}) {
    if (!IsSet(config, key)) continue;
    if (!config[key].is_object()) return Invalid("\"%s\" must be an object", key);
    const auto method = MethodOf(config[key], IsSet(config, "quantization") ? "mlx" : "");
    RETURN_IF_ERROR(WithContext(method.status(), key));
    return QuantizationSettings{*method, std::make_shared<const Json>(config[key])};
  }
  return QuantizationSettings{"", std::make_shared<const Json>(Json::object())};
}

}  // namespace

absl::StatusOr<QuantizationSettings> ReadQuantizationSettings(const std::filesystem::path& folder,
                                                              const Json& config) {
  ASSIGN_OR_RETURN(QuantizationSettings own, SettingsIn(config));
  for (const char* file : kQuantizationFiles) {
    if (!HasEntry(folder / file)) continue;
    ASSIGN_OR_RETURN(const Json document, ReadJsonObject(folder / file));
    const bool is_modelopt = IsSet(document, "quantization");
    const Json& side = is_modelopt ? document["quantization"] : document;
    if (!side.is_object()) return Invalid("%s: \"quantization\" must be an object", file);
    const auto named = MethodOf(side, is_modelopt ? "modelopt" : "gptq");
    RETURN_IF_ERROR(WithContext(named.status(), file));
    // A model that was converted again keeps the files of its earlier method.
    if (!own.method.empty() && own.method != *named) continue;
    const auto merged = std::make_shared<Json>(*own.json);
    RETURN_IF_ERROR(WithContext(MergeSettings(side, *merged), file));
    return QuantizationSettings{*named, merged};
  }
  // Kimi K2.5 has them there. They come last, as a tool that converts it again may leave them.
  const Json* text = FindMember(config, "text_config");
  if (own.method.empty() && text != nullptr) return SettingsIn(*text);
  return own;
}

absl::StatusOr<std::shared_ptr<const Json>> ParseSettings(std::string_view text) {
  ASSIGN_OR_RETURN(Json json, ParseJsonObject(text));
  return std::make_shared<const Json>(std::move(json));
}

bool IsSet(const Json& object, std::string_view key) {
  const Json* member = FindMember(object, key);
  if (member == nullptr || member->empty() || *member == false) return false;
  return !member->is_string() || !member->get_ref<const std::string&>().empty();
}

template <typename T>
absl::StatusOr<std::vector<T>> GetList(const Json& object, std::string_view key) {
  const Json* list = FindMember(object, key);
  if (list == nullptr) return std::vector<T>();
  constexpr bool kStrings = std::is_same_v<T, std::string>;
  const auto fits = [](const Json& item) {
    return kStrings ? item.is_string() : item.is_number_integer();
  };
  if (!list->is_array() || !std::all_of(list->begin(), list->end(), fits)) {
    return Invalid("\"%s\" must be a list of %s, got %.60s", std::string(key),
                   kStrings ? "strings" : "integers", list->dump());
  }
  return list->get<std::vector<T>>();
}

template absl::StatusOr<std::vector<int64_t>> GetList(const Json&, std::string_view);
template absl::StatusOr<std::vector<std::string>> GetList(const Json&, std::string_view);

absl::StatusOr<std::vector<std::pair<std::string, const Json*>>> GetObjects(const Json& object,
                                                                            std::string_view key) {
  std::vector<std::pair<std::string, const Json*>> objects;
  const Json* parent = FindMember(object, key);
  if (parent == nullptr) return objects;
  const auto is_object = [](const Json& item) { return item.is_object(); };
  if (!parent->is_object() || !std::all_of(parent->begin(), parent->end(), is_object)) {
    return Invalid("\"%s\" must map names to objects, got %.60s", std::string(key), parent->dump());
  }
  for (const auto& [name, child] : parent->items()) objects.emplace_back(name, &child);
  return objects;
}

absl::StatusOr<std::vector<const Json*>> GetObjectList(const Json& object, std::string_view key) {
  std::vector<const Json*> objects;
  const Json* list = FindMember(object, key);
  if (list == nullptr) return objects;
  const auto is_object = [](const Json& item) { return item.is_object(); };
  if (!list->is_array() || !std::all_of(list->begin(), list->end(), is_object))
    return Invalid("\"%s\" must be a list of objects, got %.60s", std::string(key), list->dump());
  for (const Json& item : *list) objects.push_back(&item);
  return objects;
}

absl::StatusOr<std::string> GetChoice(const Json& object, std::string_view key,
                                      std::initializer_list<std::string_view> known) {
  ASSIGN_OR_RETURN(const std::string written, GetMember<std::string>(object, key, ""));
  std::string choice = absl::AsciiStrToLower(written);
  if (choice.empty() || std::ranges::count(known, choice) > 0) return choice;
  return absl::UnimplementedError(
      absl::StrFormat("\"%s\": %s is not supported: expected %s", std::string(key), Quoted(written),
                      absl::StrJoin(known, ", ", absl::StreamFormatter())));
}

absl::StatusOr<int64_t> GetGroupSize(const Json& object, std::string_view key) {
  ASSIGN_OR_RETURN(const int64_t size, GetMember<int64_t>(object, key, -1));
  if (size == -1) return kWholeRow;
  RETURN_IF_ERROR(CheckGroupSize(key, size));
  return size;
}

absl::StatusOr<std::vector<int64_t>> GetBlockSize(const Json& object, std::string_view key) {
  ASSIGN_OR_RETURN(std::vector<int64_t> sizes, GetList<int64_t>(object, key));
  if (sizes.empty()) return sizes;
  if (sizes.size() != 2 || sizes[0] < 1) {
    return Invalid("\"%s\" must be a number of rows and one of columns, got [%.60s]",
                   std::string(key), absl::StrJoin(sizes, ", "));
  }
  RETURN_IF_ERROR(CheckGroupSize(key, sizes[1]));
  return sizes;
}

absl::Status RefuseIfSet(const Json& object, std::string_view key, std::string_view meaning) {
  if (!IsSet(object, key)) return absl::OkStatus();
  return absl::UnimplementedError(absl::StrFormat("\"%s\" asks for %s, which is not supported",
                                                  std::string(key), std::string(meaning)));
}

}  // namespace bitsift::checkpoint
