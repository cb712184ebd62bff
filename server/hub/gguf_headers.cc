#include "server/hub/gguf_headers.h"

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <fstream>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "base/status.h"
#include "server/checkpoint/common/model_files.h"
#include "server/checkpoint/gguf/file_names.h"
#include "server/checkpoint/gguf/header.h"
#include "server/hub/model.h"
#include "server/hub/name.h"

namespace bitsift::hub {
namespace {

namespace fs = std::filesystem;

// The start of `file`, as far as the end of its header.
absl::StatusOr<std::string> FetchGgufHeader(HubClient& client, const RemoteFile& file) {
  // The largest vocabularies make headers of about 10 MB.
  constexpr size_t kMaxHeaderBytes = size_t{64} << 20;
  std::string start;
  size_t next_try = 0;
  bool has_enough = false;
  const ByteSink sink = [&](std::string_view bytes, int64_t offset, int64_t /*size*/) {
    start.resize(std::min<size_t>(offset, start.size()));
    start += bytes;
    if (start.size() < next_try) return absl::OkStatus();
    next_try = start.size() + start.size() / 4;
    has_enough = start.size() > kMaxHeaderBytes ||
                 !absl::IsDataLoss(checkpoint::ParseGgufHeader(start).status());
    return has_enough ? absl::CancelledError() : absl::OkStatus();
  };
  RETURN_IF_ERROR(client.Retry([&] {
    const absl::Status status = client.Read(file, 0, sink);
    return has_enough ? absl::OkStatus() : status;
  }));
  return start;
}

// The weights are a hole, which takes no disk. A few short vectors are settings, such as RoPE's
// factors, which must be positive but change no size, so all such vectors hold ones.
absl::Status WriteStandIn(const fs::path& path, const std::string& start) {
  ASSIGN_OR_RETURN(const checkpoint::GgufHeader header, checkpoint::ParseGgufHeader(start));
  constexpr int64_t kLongestSetting = 1024;
  const std::vector<float> ones(kLongestSetting, 1);
  std::ofstream file(path, std::ios::binary);
  file << start;
  int64_t size = std::ssize(start);
  for (const checkpoint::GgufTensor& tensor : header.tensors) {
    size = std::max(size, tensor.offset + tensor.bytes);
    if (tensor.type->name != "F32" || tensor.shape.size() != 1 || tensor.shape[0] > kLongestSetting)
      continue;
    file.seekp(tensor.offset).write(reinterpret_cast<const char*>(ones.data()), tensor.bytes);
  }
  file.close();
  std::error_code error;
  fs::resize_file(path, size, error);
  if (file && !error) return absl::OkStatus();
  return absl::ErrnoToStatus(error ? error.value() : errno, "cannot write " + path.string());
}

absl::StatusOr<HeaderFiles> MakeStandInFolder() {
  std::error_code error;
  std::string folder = fs::temp_directory_path(error) / "bitsift-XXXXXX";
  if (error || mkdtemp(folder.data()) == nullptr)
    return absl::ErrnoToStatus(error ? error.value() : errno, "cannot make a temporary folder");
  const auto remove = [folder](void* /*nothing*/) {
    std::error_code ignored;
    fs::remove_all(folder, ignored);
  };
  return HeaderFiles{folder, {nullptr, remove}};
}

absl::StatusOr<HeaderFiles> FindOrFetchHeaders(const HubName& name, const HubLog& log) {
  ASSIGN_OR_RETURN(const HubSettings settings, HubSettings::FromEnvironment());
  HubClient client(
      settings, name.repository,
      [](const absl::Status& /*failure*/, absl::Duration wait) { absl::SleepFor(wait); });
  client.set_retry_policy(RetryPolicy::kBrief);
  const HubCache cache(settings.cache, name.repository);
  const std::unique_ptr<HubModel> model = MakeGgufHubModel(client, cache, name.tag);
  const auto tell = [&](const std::string& commit) {
    if (log.commit) log.commit(name.repository + "@" + commit);
  };
  for (const std::string& commit : cache.FindCommits(name.revision)) {
    const std::optional<fs::path> path = model->FindCached(commit, {});
    if (!path) continue;
    tell(commit);
    return HeaderFiles{*path};
  }

  // A tag that is a file's whole path needs no list.
  const std::string probe = model->Probe(std::nullopt);
  ASSIGN_OR_RETURN(const std::string commit, client.FindCommit(name.revision, probe));
  absl::StatusOr<RepoListing> listing = client.List(commit);
  if (!listing.ok() && !probe.empty()) listing = RepoListing{commit, {name.tag}};
  RETURN_IF_ERROR(listing.status());
  ASSIGN_OR_RETURN(const std::vector<std::string> shards,
                   checkpoint::GgufChoices(listing->files).Pick(name.tag));
  ASSIGN_OR_RETURN(HeaderFiles files, MakeStandInFolder());
  for (const std::string& shard : shards) {
    ASSIGN_OR_RETURN(const FileLookup lookup, client.Find(commit, shard));
    if (!lookup.file) return absl::NotFoundError("the model has no " + shard);
    ASSIGN_OR_RETURN(const std::string start, FetchGgufHeader(client, *lookup.file));
    RETURN_IF_ERROR(
        WithContext(WriteStandIn(files.path / fs::path(shard).filename(), start), shard));
  }
  files.path /= fs::path(shards.front()).filename();
  tell(commit);
  return files;
}

}  // namespace

absl::StatusOr<std::optional<HeaderFiles>> FetchGgufHeaders(std::string_view model,
                                                            const HubLog& log) {
  const std::optional<HubName> name = HubName::Parse(model);
  if (checkpoint::HasEntry(model) || !name || name->tag.empty()) return std::nullopt;
  absl::StatusOr<HeaderFiles> files = FindOrFetchHeaders(*name, log);
  RETURN_IF_ERROR(WithContext(files.status(), std::string(model)));
  return *std::move(files);
}

}  // namespace bitsift::hub
