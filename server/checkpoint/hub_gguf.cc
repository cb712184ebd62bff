#include "server/checkpoint/hub_gguf.h"

#include <algorithm>
#include <string>
#include <vector>

#include "base/status.h"
#include "server/checkpoint/gguf/config.h"
#include "server/checkpoint/gguf/header.h"
#include "server/checkpoint/gguf/text.h"
#include "server/checkpoint/hub_cache.h"
#include "server/checkpoint/hub_client.h"

namespace bitsift {
namespace {

namespace fs = std::filesystem;

// The largest vocabularies make headers of about 10 MB.
constexpr size_t kMaxPreviewBytes = size_t{64} << 20;

absl::Status CheckHeader(std::string_view start, bool has_metadata) {
  ASSIGN_OR_RETURN(const GgufHeader header, ParseGgufHeader(start));
  if (!has_metadata) return absl::OkStatus();
  RETURN_IF_ERROR(CheckGgufSettings(header.metadata));
  return CheckGgufText(header.metadata);
}

// Reads until the header is whole. If that fails, the download and the load will tell why.
absl::Status Preview(const HubClient& client, const RemoteFile& file, bool has_metadata) {
  std::string start;
  size_t next_try = 0;
  absl::Status verdict = absl::DataLossError("");
  const ByteSink sink = [&](int64_t /*offset*/, std::string_view bytes) {
    start += bytes;
    if (start.size() >= next_try || std::ssize(start) == file.size) {
      next_try = start.size() + start.size() / 4;
      verdict = CheckHeader(start, has_metadata);
    }
    const bool goes_on = absl::IsDataLoss(verdict) && start.size() < kMaxPreviewBytes;
    return goes_on ? absl::OkStatus() : absl::CancelledError();
  };
  client.Read(file, 0, sink).IgnoreError();
  return absl::IsDataLoss(verdict) ? absl::OkStatus() : WithContext(verdict, file.name);
}

class GgufFetcher {
 public:
  GgufFetcher(const HubName& name, const HubSettings& settings, const ResolveOptions& options)
      : name_(name),
        options_(options),
        is_offline_(settings.offline),
        client_(settings, name.repository),
        cache_(settings.cache, name.repository) {}

  absl::StatusOr<fs::path> Fetch() const {
    const std::string commit = cache_.FindCommit(name_.revision).value_or("");
    const GgufChoices cached(commit.empty() ? std::vector<std::string>() : cache_.List(commit));
    const absl::StatusOr<std::vector<std::string>> names = cached.Pick(name_.tag);
    const auto is_cached = [&](const std::string& name) { return cache_.Has(commit, name); };
    if (!names.ok() || !std::ranges::all_of(*names, is_cached)) {
      if (is_offline_ && !names.ok() && !cached.models().empty()) {
        return WithContext(names.status(), "HF_HUB_OFFLINE is set, and in the cache");
      }
      return FetchLatest();
    }
    // If the hub is slow, or the cache read-only, the cached commit serves.
    const fs::path path = cache_.Snapshot(commit) / names->front();
    return HasMoved(commit, names->front()) ? FetchLatest().value_or(path) : path;
  }

 private:
  bool HasMoved(const std::string& commit, const std::string& name) const {
    if (options_.text || options_.weights || IsCommit(name_.revision)) return false;
    const auto file = client_.Find(name_.revision, name, kQuickAnswer);
    return file.ok() && (!*file || (*file)->commit != commit);
  }

  absl::StatusOr<fs::path> FetchLatest() const {
    ASSIGN_OR_RETURN(const Listing listing, client_.List(name_.revision));
    ASSIGN_OR_RETURN(const auto names, GgufChoices(listing.files).Pick(name_.tag));
    std::vector<RemoteFile> files;
    for (const std::string& name : names) {
      ASSIGN_OR_RETURN(const auto file, client_.Find(listing.commit, name));
      if (!file) return absl::NotFoundError("the model has no " + name);
      if (!cache_.HasBlob(*file)) RETURN_IF_ERROR(Preview(client_, *file, files.empty()));
      files.push_back(*file);
    }
    for (const RemoteFile& file : files) {
      RETURN_IF_ERROR(cache_.Store(client_, file, options_.progress));
    }
    RETURN_IF_ERROR(cache_.RememberCommit(name_.revision, listing.commit));
    return cache_.Snapshot(listing.commit) / names.front();
  }

  const HubName& name_;
  const ResolveOptions& options_;
  const bool is_offline_;
  const HubClient client_;
  const HubCache cache_;
};

}  // namespace

absl::StatusOr<fs::path> FetchGguf(const HubName& name, const HubSettings& settings,
                                   const ResolveOptions& options) {
  return GgufFetcher(name, settings, options).Fetch();
}

GgufChoices FindGgufChoices(const HubName& name, const HubSettings& settings) {
  const auto listing = HubClient(settings, name.repository).List(name.revision, 3 * kQuickAnswer);
  if (listing.ok()) return GgufChoices(listing->files);
  const HubCache cache(settings.cache, name.repository);
  const std::optional<std::string> commit = cache.FindCommit(name.revision);
  return GgufChoices(commit ? cache.List(*commit) : std::vector<std::string>());
}

}  // namespace bitsift
