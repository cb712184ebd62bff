#include "server/hub/hub.h"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <map>
#include <memory>
#include <optional>
#include <tuple>
#include <vector>

#include "base/status.h"
#include "server/checkpoint/common/model_files.h"
#include "server/checkpoint/gguf/file_names.h"
#include "server/hub/cache.h"
#include "server/hub/client.h"
#include "server/hub/model.h"
#include "server/hub/name.h"
#include "server/hub/settings.h"

namespace bitsift::hub {
namespace {

namespace fs = std::filesystem;

// Chooses the commit to load: the newest that can be had, or else one that is complete in the
// cache.
class HubResolver {
 public:
  HubResolver(const HubName& name, const HubSettings& settings, const ResolveOptions& options)
      : name_(name),
        options_(options),
        client_(settings, name.repository, std::bind_front(&HubResolver::Backoff, this)),
        cache_(settings.cache, name.repository),
        model_(name.tag.empty() ? MakeSafetensorsHubModel(client_, cache_)
                                : MakeGgufHubModel(client_, cache_, name.tag)) {}

  absl::StatusOr<fs::path> Resolve() {
    cached_ = ChooseCached();
    absl::StatusOr<std::string> commit = Update();
    if (!commit.ok() && cached_) {
      Warn(absl::StrFormat("using the cached commit %s, which may not be the newest of %s: %s",
                           *cached_, name_.revision, commit.status().message()));
      commit = *cached_;
    }
    // An altered file may be why the ref's own commit has failed.
    const std::optional<std::string> named = cache_.FindCommit(name_.revision);
    if (named && *named != commit.value_or("")) WarnOfAlteredFiles(*named);
    RETURN_IF_ERROR(commit.status());
    WarnOfAlteredFiles(*commit);
    if (options_.log.commit) options_.log.commit(name_.repository + "@" + *commit);
    return Locate(*commit);
  }

 private:
  absl::StatusOr<fs::path> Locate(const std::string& commit) const {
    if (const auto path = model_->FindCached(commit, options_)) return *path;
    return absl::NotFoundError("files are missing from " + cache_.Snapshot(commit).string());
  }

  // Whether the snapshot of `commit` is complete, and has a configuration that can run.
  absl::Status Check(const std::string& commit) const {
    ASSIGN_OR_RETURN(const fs::path path, Locate(commit));
    return options_.check ? options_.check(path) : absl::OkStatus();
  }

  const ModelFaults& Examine(const std::string& commit, const ResolveOptions& wanted) {
    const auto [entry, is_new] = faults_.try_emplace({commit, wanted.text, wanted.weights});
    ModelFaults& faults = entry->second;
    if (!is_new) return faults;
    const std::optional<fs::path> path = model_->FindCached(commit, wanted);
    if (!path) {
      faults.loading = absl::NotFoundError("files have left the cache");
    } else if (options_.check) {
      faults.loading = options_.check(*path);
    }
    if (path && faults.loading.ok() && options_.examine) faults = options_.examine(*path, wanted);
    return faults;
  }

  // Fails if `commit` has a fault that makes `older` the better one to load. Both snapshots are
  // complete.
  absl::Status CheckNoWorse(const std::string& commit, const std::string& older,
                            const ResolveOptions& wanted) {
    const ModelFaults& faults = Examine(commit, wanted);
    if (faults.loading.ok() && faults.chat.ok()) return absl::OkStatus();
    const ModelFaults& older_faults = Examine(older, wanted);
    if (!older_faults.loading.ok()) return absl::OkStatus();
    RETURN_IF_ERROR(WithContext(faults.loading, "cannot load commit " + commit));
    return older_faults.chat.ok() ? WithContext(faults.chat, "commit " + commit) : absl::OkStatus();
  }

  // Fails if `commit` may lack an optional file only because another program did not fetch it, and
  // `older` has that file and loads.
  absl::Status CheckNoneOverlooked(const std::string& commit, const std::string& older,
                                   const ResolveOptions& wanted) {
    const std::optional<std::string> file = model_->FindOverlooked(commit, older, wanted);
    if (!file || !Examine(older, wanted).loading.ok()) return absl::OkStatus();
    return absl::NotFoundError(absl::StrFormat("the cache lacks %s of commit %s", *file, commit));
  }

  bool CanReplace(const std::string& commit, const std::string& older,
                  const ResolveOptions& wanted) {
    return CheckNoneOverlooked(commit, older, wanted).ok() &&
           CheckNoWorse(commit, older, wanted).ok();
  }

  // The best cached commit: the revision's own if its snapshot is complete, unless an earlier one
  // serves better.
  std::optional<std::string> ChooseCached() {
    std::optional<std::string> best;
    for (const std::string& commit : cache_.FindCommits(name_.revision)) {
      if (!Locate(commit).ok()) continue;
      if (best ? !CanReplace(*best, commit, options_) : Check(commit).ok()) best = commit;
    }
    return best;
  }

  // Brings the revision's newest commit into the cache.
  absl::StatusOr<std::string> Update() {
    std::string commit = cache_.FindCommit(name_.revision).value_or("");
    // A snapshot that the ref does not name may be of another branch, so it is the last resort.
    const bool can_give_up = cached_ == commit;
    client_.set_retry_policy(can_give_up ? RetryPolicy::kSingleTry : RetryPolicy::kFull);
    if (commit.empty() || !(client_.is_offline() || IsCommit(name_.revision))) {
      ASSIGN_OR_RETURN(commit, client_.FindCommit(name_.revision, model_->Probe(cached_)));
    }
    // If the newest commit can serve already, a failure to fetch more of it is only a warning.
    if (cached_ ? commit == *cached_ : Check(commit).ok()) {
      // Another program may have filled the snapshot, and left out optional files.
      client_.set_retry_policy(RetryPolicy::kSingleTry);
      const bool had_choice = !faults_.empty();
      const absl::Status status = Fetch(commit);
      if (!status.ok()) {
        Warn(absl::StrFormat("the cache may lack optional files: %s", status.message()));
      }
      if (had_choice) cached_ = ChooseCached();  // A file that has just come may be faulty.
    } else {
      client_.set_retry_policy(can_give_up ? RetryPolicy::kBrief : RetryPolicy::kFull);
      RETURN_IF_ERROR(Fetch(commit));
      RETURN_IF_ERROR(Check(commit));
    }
    if (cached_ && commit != *cached_) {
      if (client_.is_offline()) RETURN_IF_ERROR(CheckNoneOverlooked(commit, *cached_, options_));
      RETURN_IF_ERROR(CheckNoWorse(commit, *cached_, options_));
    }
    MoveRef(commit);
    return commit;
  }

  absl::Status Fetch(const std::string& commit) {
    const size_t files = cache_.List(commit).size();
    absl::Status status = model_->Fetch(commit, cached_, options_);
    if (cache_.List(commit).size() != files) faults_.clear();
    return status;
  }

  // Points refs/REVISION at `commit`. Offline programs load what the ref names, so the ref stays if
  // the old commit has a working tokenizer or weights that `commit` lacks, even if this command has
  // no use for them.
  void MoveRef(const std::string& commit) {
    const std::optional<std::string> old = cache_.FindCommit(name_.revision);
    if (old == commit) return;
    if (old && model_->FindCached(*old, {})) {
      const ResolveOptions held = {
          .text = model_->FindCached(*old, {.text = true}).has_value(),
          .weights = model_->FindCached(*old, {.weights = true}).has_value()};
      if (!model_->FindCached(commit, held)) return;
      if ((held.text || held.weights) && !CanReplace(commit, *old, held)) return;
    }
    const absl::Status status = cache_.RememberCommit(name_.revision, commit);
    if (!status.ok()) Warn(std::string(status.message()));
  }

  // Other programs do not check what they download. People also edit configuration and tokenizer
  // files on purpose, so an altered file is not replaced.
  void WarnOfAlteredFiles(const std::string& commit) const {
    if (!name_.tag.empty()) return;
    for (const std::string& file : SettingsAndTextFiles()) {
      if (!cache_.IsAltered(commit, file)) continue;
      Warn(absl::StrFormat(
          "%s differs from the hub's: unless you edited it, delete it to fetch it again",
          (cache_.Snapshot(commit) / file).string()));
    }
  }

  void Backoff(const absl::Status& failure, absl::Duration wait) const {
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
  // By commit, and by whether its text and its weights were examined.
  std::map<std::tuple<std::string, bool, bool>, ModelFaults> faults_;
};

// A clone of a repository of GGUF files may have a config.json too.
absl::StatusOr<fs::path> CheckPath(const fs::path& path) {
  if (checkpoint::IsGgufPath(path)) return path;
  std::error_code error;
  if (!fs::is_directory(path, error)) {
    return Invalid(
        "%s is not a folder or a GGUF file: give the folder that holds config.json and the "
        "safetensors",
        path.string());
  }
  const std::vector<std::string> files = checkpoint::ListFolder(path);
  const auto is_safetensors = [](const std::string& name) {
    return name.ends_with(".safetensors");
  };
  if (!checkpoint::HasEntry(path / checkpoint::kConfigFile) ||
      std::ranges::none_of(files, is_safetensors)) {
    const checkpoint::GgufChoices choices(files);
    if (choices.models().size() == 1) return path / choices.models()[0];
    if (choices.models().size() > 1) {
      return Invalid("%s holds %d GGUF models (%s): give the path of one", path.string(),
                     choices.models().size(), choices.Describe());
    }
  }
  if (access((path / checkpoint::kConfigFile).c_str(), R_OK) != 0) {
    return absl::ErrnoToStatus(errno, "cannot read " + (path / checkpoint::kConfigFile).string());
  }
  return path;
}

// A name that ends in .gguf and has no tag is a mistyped path.
std::optional<HubName> ParseName(std::string_view model) {
  std::optional<HubName> name = HubName::Parse(model);
  return name && name->repository.ends_with(".gguf") && name->tag.empty() ? std::nullopt : name;
}

// The GGUF models that the hub lists, if it answers quickly, and otherwise the cached ones.
checkpoint::GgufChoices FindGgufChoices(const HubName& name, HubSettings settings) {
  const HubCache cache(settings.cache, name.repository);
  settings.etag_timeout = std::max(settings.etag_timeout, std::chrono::milliseconds(3000));
  HubClient client(std::move(settings), name.repository);
  client.set_retry_policy(RetryPolicy::kSingleTry);
  if (const auto listing = client.List(name.revision); listing.ok()) {
    return checkpoint::GgufChoices(listing->files);
  }
  const std::optional<std::string> commit = cache.FindCommit(name.revision);
  return checkpoint::GgufChoices(commit ? cache.List(*commit) : std::vector<std::string>());
}

}  // namespace

absl::StatusOr<fs::path> ResolveModel(std::string_view model, const ResolveOptions& options) {
  if (checkpoint::HasEntry(model)) {
    ASSIGN_OR_RETURN(fs::path path, CheckPath(model));
    if (options.check) RETURN_IF_ERROR(options.check(path));
    return path;
  }
  const std::optional<HubName> name = ParseName(model);
  if (!name) {
    return absl::NotFoundError(
        absl::StrFormat("there is no folder or file %s, and that is not a Hugging Face name such "
                        "as owner/name, owner/name@revision or owner/name:Q4_K_M",
                        checkpoint::Quoted(model)));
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
  if (!is_refusal || checkpoint::HasEntry(model) || !name || !name->tag.empty() || !settings.ok()) {
    return failure;
  }
  const checkpoint::GgufChoices choices = FindGgufChoices(*name, *settings);
  if (choices.models().empty()) return failure;
  return {failure.code(),
          absl::StrFormat("%s. It has GGUF files: name one as %s:TAG, with a TAG from %s",
                          failure.message(), name->repository, choices.Describe())};
}

}  // namespace bitsift::hub
