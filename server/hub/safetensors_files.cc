// Models on the hub as transformers saves them: a config.json, a tokenizer and safetensors.
#include <algorithm>
#include <array>
#include <span>

#include "base/status.h"
#include "server/checkpoint/common/model_files.h"
#include "server/hub/model.h"

namespace bitsift::hub {
namespace {

namespace fs = std::filesystem;

constexpr const char* kTokenizerFile = "tokenizer.json";
// What older models have in place of tokenizer.json.
constexpr const char* kVocabularyFile = "vocab.json";
constexpr const char* kMergesFile = "merges.txt";
constexpr const char* kAddedTokensFile = "added_tokens.json";
// What Kimi's models have in its place.
constexpr const char* kTiktokenFile = "tiktoken.model";
constexpr std::array kOptionalTextFiles = {
    "generation_config.json", "tokenizer_config.json", "special_tokens_map.json",
    "chat_template.jinja",    "chat_template.json",    "additional_chat_templates/tool_use.jinja"};

bool HasOtherTokenizer(const HubCache& cache, const std::string& commit) {
  return cache.Has(commit, kTiktokenFile) ||
         (cache.Has(commit, kVocabularyFile) && cache.Has(commit, kMergesFile));
}

bool HasWeights(const HubCache& cache, const std::string& commit) {
  if (cache.Has(commit, checkpoint::kWeightsFile)) return true;
  if (!cache.Has(commit, checkpoint::kShardIndexFile))
    return checkpoint::FindLoneWeights(cache.List(commit)).has_value();
  const auto index =
      checkpoint::ReadShardIndex(cache.Snapshot(commit) / checkpoint::kShardIndexFile);
  return index.ok() && std::ranges::all_of(*index, [&](const auto& shard) {
           return cache.Has(commit, shard.first);
         });
}

// Fills one snapshot. Files are asked for by name, since a mirror may not list them. Optional files
// come before the required file that they go with, so an interrupted run leaves no snapshot that
// looks complete.
class SnapshotFetcher {
 public:
  SnapshotFetcher(HubClient& client, const HubCache& cache, const std::string& commit,
                  const std::optional<std::string>& cached, const ResolveOptions& options)
      : client_(client), cache_(cache), commit_(commit), cached_(cached), options_(options) {}

  absl::Status Fetch() {
    RETURN_IF_ERROR(FetchOptional(checkpoint::kQuantizationFiles));
    RETURN_IF_ERROR(Require(checkpoint::kConfigFile));
    if (options_.check) RETURN_IF_ERROR(options_.check(cache_.Snapshot(commit_)));
    if (options_.text) RETURN_IF_ERROR(FetchText());
    return options_.weights ? FetchWeights() : absl::OkStatus();
  }

 private:
  bool Has(const std::string& name) const { return cache_.Has(commit_, name); }

  absl::Status FetchText() {
    RETURN_IF_ERROR(FetchOptional(kOptionalTextFiles));
    // Another program may have cached the other files of a model that has tokenizer.json too.
    RETURN_IF_ERROR(HasOtherTokenizer(cache_, commit_) ? FetchOptional({{kTokenizerFile}})
                                                       : FetchIfExists(kTokenizerFile));
    if (Has(kTokenizerFile) || Has(kTiktokenFile)) return absl::OkStatus();
    RETURN_IF_ERROR(FetchIfExists(kMergesFile));
    if (!Has(kMergesFile)) {
      RETURN_IF_ERROR(FetchIfExists(kTiktokenFile));
      if (Has(kTiktokenFile)) return absl::OkStatus();
      return absl::NotFoundError(absl::StrFormat("the model has no %s, nor %s and %s, nor %s",
                                                 kTokenizerFile, kVocabularyFile, kMergesFile,
                                                 kTiktokenFile));
    }
    RETURN_IF_ERROR(FetchOptional({{kAddedTokensFile}}));
    return Require(kVocabularyFile);
  }

  absl::Status FetchWeights() {
    if (HasWeights(cache_, commit_)) return absl::OkStatus();
    if (!Has(checkpoint::kShardIndexFile)) RETURN_IF_ERROR(FetchIfExists(checkpoint::kWeightsFile));
    if (Has(checkpoint::kWeightsFile)) return absl::OkStatus();
    RETURN_IF_ERROR(FetchIfExists(checkpoint::kShardIndexFile));
    if (!Has(checkpoint::kShardIndexFile)) return FetchLoneWeights();
    ASSIGN_OR_RETURN(
        const checkpoint::ShardIndex index,
        checkpoint::ReadShardIndex(cache_.Snapshot(commit_) / checkpoint::kShardIndexFile));
    for (const auto& [shard, tensors] : index) RETURN_IF_ERROR(Require(shard));
    return absl::OkStatus();
  }

  absl::Status FetchLoneWeights() {
    const absl::StatusOr<RepoListing> listing = client_.List(commit_);
    if (IsTransient(listing.status())) return listing.status();
    if (const auto name = checkpoint::FindLoneWeights(listing.value_or(RepoListing()).files))
      return Require(*name);
    for (const char* pickle : checkpoint::kPickleFiles) {
      ASSIGN_OR_RETURN(const FileLookup lookup, client_.Find(commit_, pickle));
      if (lookup.file) return checkpoint::PickleError("the model", pickle);
    }
    return absl::NotFoundError(absl::StrFormat("the model has no weights: expected %s or %s",
                                               checkpoint::kWeightsFile,
                                               checkpoint::kShardIndexFile));
  }

  // Only for optional files is a cached 404 trusted, so that a mirror that lacks a needed file
  // today does no lasting harm.
  absl::Status FetchOptional(std::span<const char* const> names) {
    for (const char* name : names) {
      if (client_.is_offline() || cache_.IsKnownAbsent(commit_, name)) continue;
      // Through a mirror that gives bare 404s, each start would otherwise ask for each absent file.
      if (!Has(name) && cache_.WasAskedFor(commit_, name) && client_.IsUnlisted(commit_, name))
        continue;
      RETURN_IF_ERROR(FetchIfExists(name));
    }
    return absl::OkStatus();
  }

  absl::Status Require(const std::string& name) {
    RETURN_IF_ERROR(FetchIfExists(name));
    return Has(name) ? absl::OkStatus() : absl::NotFoundError("the model has no " + name);
  }

  absl::Status FetchIfExists(const std::string& name) {
    if (Has(name)) return absl::OkStatus();
    ASSIGN_OR_RETURN(const FileLookup lookup, client_.Find(commit_, name));
    if (lookup.file) return cache_.Store(client_, *lookup.file, options_.progress);
    if (lookup.certainty == NotFoundCertainty::kCertain) {
      cache_.RememberAbsent(commit_, name);
    } else if (lookup.certainty == NotFoundCertainty::kUnconfirmed && cached_ &&
               cache_.Has(*cached_, name)) {
      return absl::UnavailableError(absl::StrFormat(
          "%s got HTTP 404 at commit %s, but the hub does not confirm that it was removed", name,
          commit_));
    } else {
      cache_.RememberAskedFor(commit_, name);
    }
    return absl::OkStatus();
  }

  HubClient& client_;
  const HubCache& cache_;
  const std::string& commit_;
  const std::optional<std::string>& cached_;
  const ResolveOptions& options_;
};

class SafetensorsHubModel : public HubModel {
 public:
  SafetensorsHubModel(HubClient& client, const HubCache& cache) : client_(client), cache_(cache) {}

  std::optional<fs::path> FindCached(const std::string& commit,
                                     const ResolveOptions& wanted) const override {
    const bool has_text = cache_.Has(commit, kTokenizerFile) || HasOtherTokenizer(cache_, commit);
    const bool is_complete = cache_.Has(commit, checkpoint::kConfigFile) &&
                             (!wanted.text || has_text) &&
                             (!wanted.weights || HasWeights(cache_, commit));
    return is_complete ? std::optional(cache_.Snapshot(commit)) : std::nullopt;
  }

  std::string Probe(const std::optional<std::string>& /*cached*/) const override {
    return checkpoint::kConfigFile;
  }

  std::optional<std::string> FindOverlooked(const std::string& commit, const std::string& older,
                                            const ResolveOptions& wanted) const override {
    std::vector<std::string> names(checkpoint::kQuantizationFiles.begin(),
                                   checkpoint::kQuantizationFiles.end());
    if (wanted.text) {
      names.insert(names.end(), kOptionalTextFiles.begin(), kOptionalTextFiles.end());
      if (!cache_.Has(commit, kTokenizerFile)) {
        names.insert(names.end(), {kTokenizerFile, kAddedTokensFile});
      }
    }
    const auto name = std::ranges::find_if(names, [&](const std::string& file) {
      return cache_.Has(older, file) && !cache_.Has(commit, file) &&
             !cache_.WasAskedFor(commit, file);
    });
    return name == names.end() ? std::nullopt : std::optional(*name);
  }

  absl::Status Fetch(const std::string& commit, const std::optional<std::string>& cached,
                     const ResolveOptions& options) override {
    return SnapshotFetcher(client_, cache_, commit, cached, options).Fetch();
  }

 private:
  HubClient& client_;
  const HubCache& cache_;
};

}  // namespace

std::unique_ptr<HubModel> MakeSafetensorsHubModel(HubClient& client, const HubCache& cache) {
  return std::make_unique<SafetensorsHubModel>(client, cache);
}

std::vector<std::string> SettingsAndTextFiles() {
  std::vector<std::string> names = {checkpoint::kConfigFile,
                                    checkpoint::kShardIndexFile,
                                    kTokenizerFile,
                                    kVocabularyFile,
                                    kMergesFile,
                                    kAddedTokensFile};
  names.insert(names.end(), checkpoint::kQuantizationFiles.begin(),
               checkpoint::kQuantizationFiles.end());
  names.insert(names.end(), kOptionalTextFiles.begin(), kOptionalTextFiles.end());
  return names;
}

}  // namespace bitsift::hub
