#include "server/checkpoint/common/model_files.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "base/json.h"
#include "base/status.h"

namespace bitsift::checkpoint {

absl::StatusOr<ShardIndex> ReadShardIndex(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(const Json document, ReadJsonObject(path));
  const Json* weight_map = FindMember(document, "weight_map");
  if (weight_map == nullptr || !weight_map->is_object() || weight_map->empty()) {
    return Invalid("%s: \"weight_map\" must map tensor names to file names", path.string());
  }
  ShardIndex index;
  for (const auto& [tensor, shard] : weight_map->items()) {
    if (!shard.is_string() || !IsPlainName(shard.get<std::string>())) {
      return Invalid("%s: the shard of %s must be a file name in the same folder, got %.100s",
                     path.string(), Quoted(tensor), shard.dump());
    }
    index[shard.get<std::string>()].push_back(tensor);
  }
  return index;
}

bool IsPlainName(std::string_view name) {
  if (name.empty() || name == "." || name == "..") return false;
  return std::ranges::none_of(name, [](char c) { return c == '/' || absl::ascii_iscntrl(c); });
}

bool IsPlainPath(std::string_view path) {
  const std::vector<std::string> steps = absl::StrSplit(std::string(path), '/');
  return std::ranges::all_of(steps, IsPlainName);
}

std::vector<std::string> ListFolder(const std::filesystem::path& folder) {
  std::vector<std::string> names;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    names.push_back(entry->path().filename());
  }
  return names;
}

std::optional<std::string> FindLoneWeights(const std::vector<std::string>& files) {
  std::optional<std::string> found;
  for (const std::string& name : files) {
    if (!name.ends_with(".safetensors") || !IsPlainName(name) || name.starts_with('.')) continue;
    const bool is_shard = absl::StrContains(name, "-of-0");
    if (found || is_shard || name.starts_with("adapter_")) return std::nullopt;
    found = name;
  }
  return found;
}

bool HasEntry(const std::filesystem::path& path) {
  std::error_code ignored;
  return std::filesystem::exists(std::filesystem::symlink_status(path, ignored));
}

absl::Status PickleError(const std::string& model, const char* file) {
  return Invalid(
      "%s has its weights only as a Python pickle (%s), which bitsift does not read: "
      "save the model as safetensors, with save_pretrained() of transformers",
      model, file);
}

std::string Quoted(std::string_view text) {
  constexpr size_t kMaxLength = 200;
  return absl::StrFormat("\"%s\"",
                         absl::Utf8SafeCHexEscape(std::string(text.substr(0, kMaxLength))));
}

}  // namespace bitsift::checkpoint
