#include "server/checkpoint/hub.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>
#include <optional>
#include <string>
#include <utility>

#include "base/status.h"
#include "server/checkpoint/download.h"
#include "server/checkpoint/hub_cache.h"
#include "server/checkpoint/hub_client.h"
#include "server/checkpoint/hub_name.h"
#include "server/checkpoint/hub_settings.h"
#include "server/checkpoint/model_files.h"

namespace bitsift {
namespace {

namespace fs = std::filesystem;

constexpr const char* kTokenizerFile = "tokenizer.json";
constexpr std::array kOptionalTextFiles = {"generation_config.json", "tokenizer_config.json",
                                           "special_tokens_map.json", "chat_template.jinja"};

// How long the hub may keep waiting a model that could start from the cache.
constexpr std::chrono::milliseconds kQuickAnswer(1000);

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

  // Also settles the commit.
  absl::Status FetchConfig() {
    commit_ = cache_.FindCommit(name_.revision).value_or("");
    if (commit_.empty() || !Has(kConfigFile)) {
      ASSIGN_OR_RETURN(const auto config, client_.Find(name_.revision, kConfigFile));
      if (!config) {
        return absl::NotFoundError("no such model or revision, or it has no config.json");
      }
      return MoveTo(*config);
    }
    if (options_.text || options_.weights || IsCommit(name_.revision)) return absl::OkStatus();
    // If the hub is slow, or the cache read-only, the cached commit serves.
    const auto config =
        client_.Find(name_.revision, kConfigFile, kQuickAnswer).value_or(std::nullopt);
    if (config && config->commit != commit_) MoveTo(*config).IgnoreError();
    return absl::OkStatus();
  }

  absl::Status MoveTo(const RemoteFile& config) {
    RETURN_IF_ERROR(Store(config));
    RETURN_IF_ERROR(cache_.RememberCommit(name_.revision, config.commit));
    commit_ = config.commit;
    return absl::OkStatus();
  }

  // The tokenizer comes last, so a run that was interrupted never leaves it without the others.
  // Another program may, and need not record which files do not exist: then the hub is asked, but
  // the model starts without its answer.
  absl::Status FetchText() const {
    const bool can_start = Has(kTokenizerFile) && (!options_.weights || HasWeights());
    for (const char* name : kOptionalTextFiles) {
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
    return Require(kTokenizerFile);
  }

  bool HasWeights() const {
    if (Has(kWeightsFile)) return true;
    const auto index = ReadShardIndex(cache_.Snapshot(commit_) / kShardIndexFile);
    return index.ok() &&
           std::ranges::all_of(*index, [this](const auto& shard) { return Has(shard.first); });
  }

  absl::Status FetchWeights() const {
    if (HasWeights()) return absl::OkStatus();
    if (!Has(kShardIndexFile)) {
      ASSIGN_OR_RETURN(const bool is_single, FetchIfExists(kWeightsFile));
      if (is_single) return absl::OkStatus();
      ASSIGN_OR_RETURN(const bool is_sharded, FetchIfExists(kShardIndexFile));
      if (!is_sharded) return NoWeightsError();
    }
    ASSIGN_OR_RETURN(const ShardIndex index,
                     ReadShardIndex(cache_.Snapshot(commit_) / kShardIndexFile));
    for (const auto& [shard, tensors] : index) RETURN_IF_ERROR(Require(shard));
    return absl::OkStatus();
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
    if (cache_.Has(file.commit, file.name)) return absl::OkStatus();
    ASSIGN_OR_RETURN(const BlobPaths paths, cache_.PrepareBlob(file));
    RETURN_IF_ERROR(Download(client_, file, paths, options_.progress));
    return cache_.Link(file);
  }

  const HubName& name_;
  const ResolveOptions& options_;
  const HubClient client_;
  const HubCache cache_;
  std::string commit_;
};

absl::StatusOr<fs::path> CheckFolder(const fs::path& path) {
  std::error_code error;
  if (!fs::is_directory(path, error)) {
    return Invalid("%s is not a folder: give the one that holds config.json and the safetensors",
                   path.string());
  }
  if (access((path / kConfigFile).c_str(), R_OK) != 0) {
    return absl::ErrnoToStatus(errno, "cannot read " + (path / kConfigFile).string());
  }
  return path;
}

}  // namespace

absl::StatusOr<fs::path> ResolveModel(std::string_view model, const ResolveOptions& options) {
  if (HasEntry(model)) return CheckFolder(model);
  const std::optional<HubName> name = HubName::Parse(model);
  if (!name) {
    return absl::NotFoundError(absl::StrFormat(
        "there is no folder %s, and that is not a Hugging Face name such as owner/name@revision",
        Quoted(model)));
  }
  ASSIGN_OR_RETURN(const HubSettings settings, HubSettings::FromEnvironment());
  absl::StatusOr<fs::path> folder = SnapshotFetcher(*name, settings, options).Fetch();
  // "models/llama" may as well be a mistyped path.
  RETURN_IF_ERROR(WithContext(
      folder.status(),
      absl::StrFormat("%s (no such folder, so taken as a Hugging Face name)", std::string(model))));
  return folder;
}

}  // namespace bitsift
