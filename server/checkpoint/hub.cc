#include "server/checkpoint/hub.h"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <memory>
#include <optional>
#include <vector>

#include "base/status.h"
#include "server/checkpoint/gguf/file_names.h"
#include "server/checkpoint/hub_cache.h"
#include "server/checkpoint/hub_client.h"
#include "server/checkpoint/hub_gguf.h"
#include "server/checkpoint/hub_name.h"
#include "server/checkpoint/hub_safetensors.h"
#include "server/checkpoint/hub_settings.h"
#include "server/checkpoint/model_files.h"

namespace bitsift {
namespace {

namespace fs = std::filesystem;

// Chooses the commit to load: the newest that can be had, or else one that is whole in the cache.
class HubResolver {
 public:
  HubResolver(const HubName& name, const HubSettings& settings, const ResolveOptions& options)
      : name_(name),
        options_(options),
        client_(settings, name.repository, std::bind_front(&HubResolver::Pause, this)),
        cache_(settings.cache, name.repository),
        model_(name.tag.empty() ? MakeSafetensorsHubModel(client_, cache_)
                                : MakeGgufHubModel(client_, cache_, name.tag)) {}

  absl::StatusOr<fs::path> Resolve() {
    const std::vector<std::string> commits = cache_.FindCommits(name_.revision);
    const auto whole = std::ranges::find_if(commits, [this](auto& c) { return Check(c).ok(); });
    if (whole != commits.end()) cached_ = *whole;
    absl::StatusOr<std::string> commit = Update();
    if (!commit.ok() && cached_) {
      Warn(absl::StrFormat("using the cached commit %s, which may not be the newest of %s: %s",
                           *cached_, name_.revision, commit.status().message()));
      commit = *cached_;
    }
    if (commit.ok() || !commits.empty()) WarnOfAlteredFiles(commit.ok() ? *commit : commits[0]);
    RETURN_IF_ERROR(commit.status());
    if (options_.log.commit) options_.log.commit(name_.repository + "@" + *commit);
    return Locate(*commit);
  }

 private:
  absl::StatusOr<fs::path> Locate(const std::string& commit) const {
    if (const auto path = model_->FindCached(commit, options_)) return *path;
    return absl::NotFoundError("files are missing from " + cache_.Snapshot(commit).string());
  }

  // Whether the snapshot of `commit` is whole and can run.
  absl::Status Check(const std::string& commit) const {
    ASSIGN_OR_RETURN(const fs::path path, Locate(commit));
    return options_.check ? options_.check(path) : absl::OkStatus();
  }

  // Brings the revision's newest commit into the cache.
  absl::StatusOr<std::string> Update() {
    client_.set_patience(cached_ ? Patience::kGlance : Patience::kFull);
    std::string commit = cache_.FindCommit(name_.revision).value_or("");
    if (commit.empty() || !(client_.is_offline() || IsCommit(name_.revision))) {
      ASSIGN_OR_RETURN(commit, client_.FindCommit(name_.revision, model_->Probe(cached_)));
    }
    if (commit == cached_ || Check(commit).ok()) {
      // Another program may have filled the snapshot, and left out optional files.
      client_.set_patience(Patience::kGlance);
      const absl::Status status = model_->Fetch(commit, options_);
      if (!status.ok()) {
        Warn(absl::StrFormat("the cache may lack optional files: %s", status.message()));
      }
    } else {
      client_.set_patience(cached_ ? Patience::kBrief : Patience::kFull);
      RETURN_IF_ERROR(model_->Fetch(commit, options_));
      RETURN_IF_ERROR(Check(commit));
    }
    MoveRef(commit);
    return commit;
  }

  // Offline programs load what the ref names, so it never leaves a tokenizer or weights behind.
  void MoveRef(const std::string& commit) const {
    const std::optional<std::string> old = cache_.FindCommit(name_.revision);
    if (old == commit) return;
    for (const ResolveOptions& part : {ResolveOptions{.text = true}, {.weights = true}}) {
      if (old && model_->FindCached(*old, part) && !model_->FindCached(commit, part)) return;
    }
    const absl::Status status = cache_.RememberCommit(name_.revision, commit);
    if (!status.ok()) Warn(std::string(status.message()));
  }

  // Other programs do not check what they download. People also edit these files on purpose, so
  // they are not replaced.
  void WarnOfAlteredFiles(const std::string& commit) const {
    if (!name_.tag.empty()) return;
    for (const std::string& file : SettingsAndTextFiles()) {
      if (!cache_.IsAltered(commit, file)) continue;
      Warn(absl::StrFormat(
          "%s differs from the hub's: unless you edited it, delete it to fetch it again",
          (cache_.Snapshot(commit) / file).string()));
    }
  }

  void Pause(const absl::Status& failure, absl::Duration wait) const {
    Warn(absl::StrFormat("%s; trying again in %s", failure.message(), absl::FormatDuration(wait)));
    options_.sleep(wait);
  }

  void Warn(const std::string& message) const {
    if (options_.log.warning) options_.log.warning(name_.repository + ": " + message);
  }

  const HubName& name_;
  const ResolveOptions& options_;
  HubClient client_;
  const HubCache cache_;
  const std::unique_ptr<HubModel> model_;
  std::optional<std::string> cached_;  // The commit that serves if the hub fails.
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

// What the hub lists if it answers quickly, and otherwise what is cached.
GgufChoices FindGgufChoices(const HubName& name, HubSettings settings) {
  const HubCache cache(settings.cache, name.repository);
  settings.glance_limit = std::max(settings.glance_limit, std::chrono::seconds(3));
  HubClient client(std::move(settings), name.repository);
  client.set_patience(Patience::kGlance);
  if (const auto listing = client.List(name.revision); listing.ok()) {
    return GgufChoices(listing->files);
  }
  const std::optional<std::string> commit = cache.FindCommit(name.revision);
  return GgufChoices(commit ? cache.List(*commit) : std::vector<std::string>());
}

}  // namespace

absl::StatusOr<fs::path> ResolveModel(std::string_view model, const ResolveOptions& options) {
  if (HasEntry(model)) {
    ASSIGN_OR_RETURN(fs::path path, CheckPath(model));
    if (options.check) RETURN_IF_ERROR(options.check(path));
    return path;
  }
  const std::optional<HubName> name = ParseName(model);
  if (!name) {
    return absl::NotFoundError(
        absl::StrFormat("there is no folder or file %s, and that is not a Hugging Face name such "
                        "as owner/name, owner/name@revision or owner/name:Q4_K_M",
                        Quoted(model)));
  }
  ASSIGN_OR_RETURN(const HubSettings settings, HubSettings::FromEnvironment());
  absl::StatusOr<fs::path> path = HubResolver(*name, settings, options).Resolve();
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
