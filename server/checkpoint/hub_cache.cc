#include "server/checkpoint/hub_cache.h"

#include <unistd.h>

#include <cerrno>
#include <fstream>
#include <functional>

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "base/files.h"
#include "base/status.h"
#include "server/checkpoint/hub_name.h"
#include "server/checkpoint/model_files.h"

namespace bitsift {
namespace {

namespace fs = std::filesystem;

absl::Status WriteError(int error, const fs::path& path) {
  return absl::ErrnoToStatus(error,
                             "cannot write to the hub cache (see HF_HOME) at " + path.string());
}

absl::Status MakeFolder(const fs::path& folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  return error ? WriteError(error.value(), folder) : absl::OkStatus();
}

// Has `create` make an entry under a name of its own, which then replaces `path` in one step.
absl::Status Publish(const fs::path& path, const std::function<bool(const fs::path&)>& create) {
  RETURN_IF_ERROR(MakeFolder(path.parent_path()));
  // Random, since containers that share a cache can have the same process id.
  uint64_t unique = 0;
  if (getentropy(&unique, sizeof(unique)) != 0) return WriteError(errno, path);
  const fs::path temporary = absl::StrFormat("%s.%x.tmp", path.string(), unique);
  if (create(temporary) && rename(temporary.c_str(), path.c_str()) == 0) return absl::OkStatus();
  const int error = errno;
  unlink(temporary.c_str());
  return WriteError(error, path);
}

absl::Status PublishText(const fs::path& path, const std::string& text) {
  return Publish(path, [&text](const fs::path& temporary) {
    return (std::ofstream(temporary) << text << std::flush).good();
  });
}

}  // namespace

HubCache::HubCache(const fs::path& root, const std::string& repository)
    : folder_(root / ("models--" + absl::StrReplaceAll(repository, {{"/", "--"}}))),
      locks_(root / ".locks" / folder_.filename()) {}

std::optional<std::string> HubCache::FindCommit(const std::string& revision) const {
  if (IsCommit(revision)) return revision;
  std::string commit = ReadFile(folder_ / "refs" / revision).value_or("");
  absl::StripAsciiWhitespace(&commit);
  return IsCommit(commit) ? std::optional(commit) : std::nullopt;
}

absl::Status HubCache::RememberCommit(const std::string& revision,
                                      const std::string& commit) const {
  if (FindCommit(revision) == commit) return absl::OkStatus();
  return PublishText(folder_ / "refs" / revision, commit);
}

fs::path HubCache::Snapshot(const std::string& commit) const {
  return folder_ / "snapshots" / commit;
}

bool HubCache::Has(const std::string& commit, const std::string& name) const {
  std::error_code ignored;
  return fs::exists(Snapshot(commit) / name, ignored);
}

std::vector<std::string> HubCache::List(const std::string& commit) const {
  std::vector<std::string> names;
  std::error_code error;
  for (fs::recursive_directory_iterator entry(Snapshot(commit), error), end; !error && entry != end;
       entry.increment(error)) {
    std::string name = entry->path().lexically_relative(Snapshot(commit));
    if (Has(commit, name)) names.push_back(std::move(name));
  }
  return names;
}

bool HubCache::IsKnownAbsent(const std::string& commit, const std::string& name) const {
  return HasEntry(folder_ / ".no_exist" / commit / name);
}

void HubCache::RememberAbsent(const std::string& commit, const std::string& name) const {
  PublishText(folder_ / ".no_exist" / commit / name, "").IgnoreError();
}

bool HubCache::HasBlob(const RemoteFile& file) const {
  return HasEntry(folder_ / "blobs" / file.etag);
}

absl::Status HubCache::Store(const HubClient& client, const RemoteFile& file,
                             const Progress& progress) const {
  if (Has(file.commit, file.name)) return absl::OkStatus();
  ASSIGN_OR_RETURN(const BlobPaths paths, PrepareBlob(file));
  RETURN_IF_ERROR(Download(client, file, paths, progress));
  return Link(file);
}

absl::StatusOr<BlobPaths> HubCache::PrepareBlob(const RemoteFile& file) const {
  const fs::path blobs = folder_ / "blobs";
  RETURN_IF_ERROR(MakeFolder(blobs));
  RETURN_IF_ERROR(MakeFolder(locks_));
  return BlobPaths{
      .whole = blobs / file.etag,
      .partial = blobs / (file.etag + ".incomplete"),
      .lock = locks_ / (file.etag + ".lock"),
  };
}

absl::Status HubCache::Link(const RemoteFile& file) const {
  const fs::path link = Snapshot(file.commit) / file.name;
  const fs::path blob = (folder_ / "blobs" / file.etag).lexically_relative(link.parent_path());
  return Publish(link, [&blob](const fs::path& temporary) {
    return symlink(blob.c_str(), temporary.c_str()) == 0;
  });
}

}  // namespace bitsift
