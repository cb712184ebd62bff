// GGUF models on the hub, where one repository has a file for each quantization.
#include <algorithm>
#include <utility>
#include <vector>

#include "base/status.h"
#include "server/checkpoint/gguf/file_names.h"
#include "server/checkpoint/gguf/gguf.h"
#include "server/checkpoint/gguf/header.h"
#include "server/checkpoint/gguf/text/text.h"
#include "server/hub/model.h"

namespace bitsift::hub {
namespace {

namespace fs = std::filesystem;

// The largest vocabularies make headers of about 10 MB.
constexpr size_t kMaxPreviewBytes = size_t{64} << 20;

absl::Status CheckHeader(std::string_view start, bool has_metadata) {
  ASSIGN_OR_RETURN(const checkpoint::GgufHeader header, checkpoint::ParseGgufHeader(start));
  if (!has_metadata) return absl::OkStatus();
  RETURN_IF_ERROR(checkpoint::CheckGgufSettings(header.metadata));
  return checkpoint::CheckGgufText(header.metadata);
}

// Streams the start of `file` until its header is complete, and refuses a model that cannot run. If
// the header never completes, the download and the load will tell why.
absl::Status Preview(HubClient& client, const RemoteFile& file, bool has_metadata) {
  std::string start;
  size_t next_try = 0;
  absl::Status verdict = absl::DataLossError("");
  const ByteSink sink = [&](std::string_view bytes, int64_t /*offset*/, int64_t size) {
    start += bytes;
    if (start.size() >= next_try || std::ssize(start) == size) {
      next_try = start.size() + start.size() / 4;
      verdict = CheckHeader(start, has_metadata);
    }
    const bool goes_on = absl::IsDataLoss(verdict) && start.size() < kMaxPreviewBytes;
    return goes_on ? absl::OkStatus() : absl::CancelledError();
  };
  // An answer that breaks off is left to the download, which can resume.
  const absl::Status refusal = client.Retry([&] {
    absl::Status status = client.Read(file, 0, sink);
    return start.empty() ? status : absl::OkStatus();
  });
  RETURN_IF_ERROR(WithContext(refusal, "cannot download " + file.name));
  return absl::IsDataLoss(verdict) ? absl::OkStatus() : WithContext(verdict, file.name);
}

class GgufHubModel : public HubModel {
 public:
  GgufHubModel(HubClient& client, const HubCache& cache, std::string tag)
      : client_(client), cache_(cache), tag_(std::move(tag)) {}

  std::optional<fs::path> FindCached(const std::string& commit,
                                     const ResolveOptions& /*wanted*/) const override {
    const auto names = PickCached(commit);
    const auto is_cached = [&](const std::string& name) { return cache_.Has(commit, name); };
    if (!names.ok() || !std::ranges::all_of(*names, is_cached)) return std::nullopt;
    return cache_.Snapshot(commit) / names->front();
  }

  std::string Probe(const std::optional<std::string>& cached) const override {
    const auto names = cached ? PickCached(*cached) : checkpoint::GgufChoices({tag_}).Pick(tag_);
    return names.ok() ? names->front() : "";
  }

  // A GGUF model has no optional files.
  std::optional<std::string> FindOverlooked(const std::string& /*commit*/,
                                            const std::string& /*older*/,
                                            const ResolveOptions& /*wanted*/) const override {
    return std::nullopt;
  }

  absl::Status Fetch(const std::string& commit, const std::optional<std::string>& /*cached*/,
                     const ResolveOptions& options) override {
    if (FindCached(commit, options)) return absl::OkStatus();
    ASSIGN_OR_RETURN(const std::vector<std::string> names, Pick(commit));
    std::vector<RemoteFile> files;
    for (const std::string& name : names) {
      if (cache_.Has(commit, name)) continue;
      ASSIGN_OR_RETURN(const FileLookup lookup, client_.Find(commit, name));
      if (!lookup.file) return absl::NotFoundError("the model has no " + name);
      if (!cache_.HasBlob(*lookup.file)) {
        RETURN_IF_ERROR(Preview(client_, *lookup.file, name == names.front()));
      }
      files.push_back(*lookup.file);
    }
    for (const RemoteFile& file : files) {
      RETURN_IF_ERROR(cache_.Store(client_, file, options.progress));
    }
    return absl::OkStatus();
  }

 private:
  absl::StatusOr<std::vector<std::string>> PickCached(const std::string& commit) const {
    return checkpoint::GgufChoices(cache_.List(commit)).Pick(tag_);
  }

  absl::StatusOr<std::vector<std::string>> Pick(const std::string& commit) {
    if (client_.is_offline()) {
      auto names = PickCached(commit);
      RETURN_IF_ERROR(WithContext(
          names.status(), client_.settings().offline_variable + " is set, and in the cache"));
      return names;
    }
    const absl::StatusOr<RepoListing> listing = client_.List(commit);
    if (listing.ok()) return checkpoint::GgufChoices(listing->files).Pick(tag_);
    // A tag that is a file's whole path needs no list.
    auto names = checkpoint::GgufChoices({tag_}).Pick(tag_);
    return names.ok() ? names : listing.status();
  }

  HubClient& client_;
  const HubCache& cache_;
  const std::string tag_;
};

}  // namespace

std::unique_ptr<HubModel> MakeGgufHubModel(HubClient& client, const HubCache& cache,
                                           const std::string& tag) {
  return std::make_unique<GgufHubModel>(client, cache, tag);
}

}  // namespace bitsift::hub
