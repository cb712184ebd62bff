#include "server/checkpoint/hub.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <optional>
#include <span>
#include <string>
#include <utility>

#include "base/status.h"
#include "server/checkpoint/gguf/file_names.h"
#include "server/checkpoint/hub_cache.h"
#include "server/checkpoint/hub_client.h"
#include "server/checkpoint/hub_gguf.h"
#include "server/checkpoint/hub_name.h"
#include "server/checkpoint/hub_settings.h"
#include "server/checkpoint/model_files.h"

namespace bitsift {
namespace {

namespace fs = std::filesystem;

constexpr const char* kTokenizerFile = "tokenizer.json";
// What older models have in its place.
constexpr const char* kVocabularyFile = "vocab.json";
constexpr const char* kMergesFile = "merges.txt";
constexpr std::array kAddedTokensFiles = {"added_tokens.json"};
constexpr std::array kOptionalTextFiles = {
    "generation_config.json", "tokenizer_config.json", "special_tokens_map.json",
    "chat_template.jinja",    "chat_template.json",    "additional_chat_templates/tool_use.jinja"};

// Fills one snapshot. Files are asked for by name, since a mirror may not list them, and by
// commit, so that they belong together even if the branch moves meanwhile.
class SnapshotFetcher {
 public:
  SnapshotFetcher(const HubName& name, const HubSettings& settings, const ResolveOptions& options)
      : name_(name),
        options_(options),
        client_(settings, name.repository),
        cache_(settings.cache, name.repository) {}

  absl::StatusOr<fs::path> Fetch() {
    RETURN_IF_ERROR(FetchConfig());
    if (options_.text) RETURN_IF_ERROR(FetchText());
    if (options_.weights) RETURN_IF_ERROR(FetchWeights());
    return cache_.Snapshot(commit_);
  }

 private:
  bool Has(const std::string& file) const { return cache_.Has(commit_, file); }

  // Also settles the commit, and fetches what a quantizer may have added to the configuration.
  absl::Status FetchConfig() {
    commit_ = cache_.FindCommit(name_.revision).value_or("");
    if (commit_.empty() || !Has(kConfigFile)) {
      ASSIGN_OR_RETURN(const auto config, client_.Find(name_.revision, kConfigFile));
      if (!config) {
        return absl::NotFoundError("no such model or revision, or it has no config.json");
      }
      RETURN_IF_ERROR(MoveTo(*config));
      return FetchOptional(kQuantizationFiles, /*can_start=*/false);
    }
    if (options_.text || options_.weights) return absl::OkStatus();
    if (!IsCommit(name_.revision)) {
      // If the hub is slow, or the cache read-only, the cached commit serves.
      const auto config = client_.Find(name_.revision, kConfigFile, kQuickAnswer);
      if (!config.ok()) return absl::OkStatus();
      if (*config && (*config)->commit != commit_) MoveTo(**config).IgnoreError();
    }
    return FetchOptional(kQuantizationFiles, /*can_start=*/true);
  }

  absl::Status MoveTo(const RemoteFile& config) {
    RETURN_IF_ERROR(Store(config));
    RETURN_IF_ERROR(cache_.RememberCommit(name_.revision, config.commit));
    commit_ = config.commit;
    return absl::OkStatus();
  }

  // Another program may have filled the cache, and need not record which files do not exist. Then
  // the hub is asked, but a model that `can_start` does so without its answer.
  absl::Status FetchOptional(std::span<const char* const> names, bool can_start) const {
    for (const char* name : names) {
      if (Has(name) || cache_.IsKnownAbsent(commit_, name)) continue;
      const auto file =
          client_.Find(commit_, name, can_start ? std::optional(kQuickAnswer) : std::nullopt);
      if (!file.ok()) return can_start ? absl::OkStatus() : file.status();
      if (!file->has_value()) {
        cache_.RememberAbsent(commit_, name);
        continue;
      }
      RETURN_IF_ERROR(Store(**file));
    }
    return absl::OkStatus();
  }

  // The tokenizer comes last, so a run that was interrupted never leaves it without the others.
  absl::Status FetchText() const {
    const bool has_tokenizer = Has(kTokenizerFile) || (Has(kVocabularyFile) && Has(kMergesFile));
    const bool can_start = has_tokenizer && (!options_.weights || HasWeights());
    RETURN_IF_ERROR(FetchOptional(kOptionalTextFiles, can_start));
    if (Has(kTokenizerFile)) return absl::OkStatus();
    // Another program may have cached the older files of a model that has the newer one too.
    const auto tokenizer = client_.Find(commit_, kTokenizerFile,
                                        can_start ? std::optional(kQuickAnswer) : std::nullopt);
    if (!tokenizer.ok()) return can_start ? absl::OkStatus() : tokenizer.status();
    if (tokenizer->has_value()) return Store(**tokenizer);
    ASSIGN_OR_RETURN(const bool has_merges, FetchIfExists(kMergesFile));
    if (!has_merges) {
      return absl::NotFoundError(absl::StrFormat("the model has no %s, nor %s and %s",
                                                 kTokenizerFile, kVocabularyFile, kMergesFile));
    }
    RETURN_IF_ERROR(FetchOptional(kAddedTokensFiles, can_start));
    return Require(kVocabularyFile);
  }

  bool HasWeights() const {
    if (Has(kWeightsFile)) return true;
    if (!Has(kShardIndexFile)) return FindLoneWeights(cache_.List(commit_)).has_value();
    const auto index = ReadShardIndex(cache_.Snapshot(commit_) / kShardIndexFile);
    return index.ok() &&
           std::ranges::all_of(*index, [this](const auto& shard) { return Has(shard.first); });
  }

  absl::Status FetchWeights() const {
    if (HasWeights()) return absl::OkStatus();
    RETURN_IF_ERROR(FetchOptional(kQuantizationFiles, /*can_start=*/false));
    if (!Has(kShardIndexFile)) {
      ASSIGN_OR_RETURN(const bool is_single, FetchIfExists(kWeightsFile));
      if (is_single) return absl::OkStatus();
      ASSIGN_OR_RETURN(const bool is_sharded, FetchIfExists(kShardIndexFile));
      if (!is_sharded) return FetchLoneWeights();
    }
    ASSIGN_OR_RETURN(const ShardIndex index,
                     ReadShardIndex(cache_.Snapshot(commit_) / kShardIndexFile));
    for (const auto& [shard, tensors] : index) RETURN_IF_ERROR(Require(shard));
    return absl::OkStatus();
  }

  absl::Status FetchLoneWeights() const {
    const auto name = FindLoneWeights(client_.List(commit_).value_or(Listing{}).files);
    return name ? Require(*name) : NoWeightsError();
  }

  absl::Status NoWeightsError() const {
    for (const char* pickle : kPickleFiles) {
      ASSIGN_OR_RETURN(const auto file, client_.Find(commit_, pickle));
      if (file) return PickleError("the model", pickle);
    }
    return absl::NotFoundError(absl::StrFormat("the model has no weights: expected %s or %s",
                                               kWeightsFile, kShardIndexFile));
  }

  absl::Status Require(const std::string& name) const {
    ASSIGN_OR_RETURN(const bool exists, FetchIfExists(name));
    return exists ? absl::OkStatus() : absl::NotFoundError("the model has no " + name);
  }

  // For files that the model cannot do without. Their absence is not remembered, so that a mirror
  // that lacks one today does no lasting harm.
  absl::StatusOr<bool> FetchIfExists(const std::string& name) const {
    if (Has(name)) return true;
    ASSIGN_OR_RETURN(const auto file, client_.Find(commit_, name));
    if (file) RETURN_IF_ERROR(Store(*file));
    return file.has_value();
  }

  absl::Status Store(const RemoteFile& file) const {
    return cache_.Store(client_, file, options_.progress);
  }

  const HubName& name_;
  const ResolveOptions& options_;
  const HubClient client_;
  const HubCache cache_;
  std::string commit_;
};

// A clone of a repository of GGUF files may have a config.json too.
absl::StatusOr<fs::path> CheckPath(const fs::path& path) {
  if (IsGgufPath(path)) return path;
  std::error_code error;
  if (!fs::is_directory(path, error)) {
    return Invalid(
        "%s is not a folder or a GGUF file: give the folder that holds config.json and the "
        "safetensors",
        path.string());
  }
  const std::vector<std::string> files = ListFolder(path);
  const auto is_safetensors = [](const std::string& name) {
    return name.ends_with(".safetensors");
  };
  if (!HasEntry(path / kConfigFile) || std::ranges::none_of(files, is_safetensors)) {
    const GgufChoices choices(files);
    if (choices.models().size() == 1) return path / choices.models()[0];
    if (choices.models().size() > 1) {
      return Invalid("%s holds %d GGUF models (%s): give the path of one", path.string(),
                     choices.models().size(), choices.Describe());
    }
  }
  if (access((path / kConfigFile).c_str(), R_OK) != 0) {
    return absl::ErrnoToStatus(errno, "cannot read " + (path / kConfigFile).string());
  }
  return path;
}

// One that ends in .gguf and has no tag is a mistyped path.
std::optional<HubName> ParseName(std::string_view model) {
  std::optional<HubName> name = HubName::Parse(model);
  return name && name->repository.ends_with(".gguf") && name->tag.empty() ? std::nullopt : name;
}

}  // namespace

absl::StatusOr<fs::path> ResolveModel(std::string_view model, const ResolveOptions& options) {
  if (HasEntry(model)) return CheckPath(model);
  const std::optional<HubName> name = ParseName(model);
  if (!name) {
    return absl::NotFoundError(
        absl::StrFormat("there is no folder or file %s, and that is not a Hugging Face name such "
                        "as owner/name, owner/name@revision or owner/name:Q4_K_M",
                        Quoted(model)));
  }
  ASSIGN_OR_RETURN(const HubSettings settings, HubSettings::FromEnvironment());
  absl::StatusOr<fs::path> path = name->tag.empty()
                                      ? SnapshotFetcher(*name, settings, options).Fetch()
                                      : FetchGguf(*name, settings, options);
  // "models/llama" may as well be a mistyped path.
  RETURN_IF_ERROR(WithContext(
      path.status(),
      absl::StrFormat("%s (no such folder, so taken as a Hugging Face name)", std::string(model))));
  return path;
}

absl::Status WithGgufChoices(const absl::Status& failure, std::string_view model) {
  const std::optional<HubName> name = ParseName(model);
  const absl::StatusOr<HubSettings> settings = HubSettings::FromEnvironment();
  const bool is_refusal = absl::IsNotFound(failure) || absl::IsInvalidArgument(failure) ||
                          absl::IsUnimplemented(failure);
  if (!is_refusal || HasEntry(model) || !name || !name->tag.empty() || !settings.ok()) {
    return failure;
  }
  const GgufChoices choices = FindGgufChoices(*name, *settings);
  if (choices.models().empty()) return failure;
  return {failure.code(),
          absl::StrFormat("%s. It has GGUF files: name one as %s:TAG, with a TAG from %s",
                          failure.message(), name->repository, choices.Describe())};
}

}  // namespace bitsift
