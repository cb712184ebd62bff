#include "server/checkpoint/gguf/file_names.h"

#include <algorithm>
#include <fstream>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/status.h"
#include "server/checkpoint/common/model_files.h"
#include "server/checkpoint/gguf/header.h"

namespace bitsift::checkpoint {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kExtension = ".gguf";
constexpr size_t kMaxDescribed = 100;

std::string Lower(std::string_view text) { return absl::AsciiStrToLower(std::string(text)); }

std::string NameOfShard(const GgufShardName& shard, int number) {
  return absl::StrFormat("%s-%05d-of-%05d.gguf", shard.stem, number, shard.count);
}

// A model's name without its shard's number and its extension.
std::string StemOf(const std::string& model) {
  const std::optional<GgufShardName> shard = GgufShardName::Parse(model);
  return shard ? shard->stem : model.substr(0, model.size() - kExtension.size());
}

// An underscore may come before a tag but not after it, so that Q4_K is no part of Q4_K_M.
bool HasPart(std::string_view name, std::string_view tag) {
  for (size_t at = name.find(tag); at != std::string_view::npos; at = name.find(tag, at + 1)) {
    const size_t end = at + tag.size();
    if ((at == 0 || !absl::ascii_isalnum(name[at - 1])) &&
        (end == name.size() || !(absl::ascii_isalnum(name[end]) || name[end] == '_'))) {
      return true;
    }
  }
  return false;
}

// The last word of a name that is like Q4_K_M, IQ4_XS or BF16, or "" if there is none.
std::string TypeIn(const std::string& model) {
  std::string type;
  for (const absl::string_view word : absl::StrSplit(model, absl::ByAnyChar("-./"))) {
    const std::string lower = absl::AsciiStrToLower(word);
    for (const std::string_view start : {"q", "iq", "tq", "f", "fp", "bf", "mxfp", "nvfp"}) {
      if (lower.starts_with(start) && absl::ascii_isdigit(lower[start.size()])) {
        type = std::string(word);
      }
    }
  }
  return type;
}

// Repositories also keep multimodal projectors (mmproj) and importance matrices (imatrix).
bool IsLanguageModel(const std::string& file) {
  const std::string name = Lower(fs::path(file).filename().string());
  return IsPlainPath(file) && name.ends_with(kExtension) && !name.starts_with('.') &&
         !absl::StrContains(name, "mmproj") &&
         !(absl::StrContains(name, "imatrix") && TypeIn(name).empty());
}

}  // namespace

bool IsGgufPath(const fs::path& path) {
  std::error_code ignored;
  if (Lower(path.extension().string()) == kExtension) return !fs::is_directory(path, ignored);
  if (!fs::is_regular_file(path, ignored)) return false;
  std::string start(kGgufMagic.size(), '\0');
  std::ifstream(path).read(start.data(), std::ssize(start));
  return start == kGgufMagic;
}

std::optional<GgufShardName> GgufShardName::Parse(std::string_view name) {
  constexpr size_t kEnding = std::string_view("-00001-of-00002.gguf").size();
  if (name.size() < kEnding) return std::nullopt;
  const std::string ending(name.substr(name.size() - kEnding));
  GgufShardName shard = {.stem = std::string(name.substr(0, name.size() - kEnding))};
  int number = 0;
  const bool has_numbers = absl::SimpleAtoi(ending.substr(1, 5), &number) &&
                           absl::SimpleAtoi(ending.substr(10, 5), &shard.count);
  if (!has_numbers || number < 1 || number > shard.count || name != NameOfShard(shard, number)) {
    return std::nullopt;
  }
  return shard;
}

std::vector<std::string> GgufShardName::AllNames() const {
  std::vector<std::string> names;
  for (int number = 1; number <= count; ++number) names.push_back(NameOfShard(*this, number));
  return names;
}

GgufChoices::GgufChoices(const std::vector<std::string>& files) {
  std::set<std::string> models;
  for (const std::string& file : files) {
    if (!IsLanguageModel(file)) continue;
    const std::optional<GgufShardName> shard = GgufShardName::Parse(file);
    models.insert(shard ? NameOfShard(*shard, 1) : file);
  }
  models_.assign(models.begin(), models.end());
}

std::vector<std::string> GgufChoices::Matches(std::string_view tag) const {
  const std::string wanted = Lower(tag);
  std::vector<std::string> by_name;
  std::vector<std::string> by_part;
  for (const std::string& model : models_) {
    const std::string stem = Lower(StemOf(model));
    if (Lower(model) == wanted || stem == wanted) by_name.push_back(model);
    if (HasPart(Lower(model), wanted)) by_part.push_back(model);
  }
  return by_name.empty() ? by_part : by_name;
}

absl::StatusOr<std::vector<std::string>> GgufChoices::Pick(std::string_view tag) const {
  if (models_.empty()) return absl::NotFoundError("the model has no GGUF files");
  const std::vector<std::string> matches = Matches(tag);
  if (matches.empty()) {
    return absl::NotFoundError(
        absl::StrFormat("no GGUF file matches %s: choose from %s", Quoted(tag), Describe()));
  }
  if (matches.size() > 1) {
    return Invalid("%d GGUF files match %s: choose from %s", matches.size(), Quoted(tag),
                   GgufChoices(matches).Describe());
  }
  const std::optional<GgufShardName> shard = GgufShardName::Parse(matches[0]);
  return shard ? shard->AllNames() : matches;
}

std::string GgufChoices::Describe() const {
  std::vector<std::string> tags;
  for (const std::string& model : models_) {
    if (tags.size() == kMaxDescribed) {
      tags.push_back(absl::StrFormat("and %d more", models_.size() - kMaxDescribed));
      break;
    }
    const std::string type = TypeIn(model);
    tags.push_back(!type.empty() && Matches(type) == std::vector{model} ? type : model);
  }
  return absl::StrJoin(tags, ", ");
}

}  // namespace bitsift::checkpoint
