// One model's part of the cache that bitsift shares with huggingface_hub:
//
//   models--OWNER--NAME/blobs/ETAG              contents, stored once
//                      /snapshots/COMMIT/FILE   a relative link to its blob, or else the contents
//                      /refs/REVISION           the commit of a branch or tag
//                      /.no_exist/COMMIT/FILE   empty; says that the commit has no such file
//                      /.asked/COMMIT/FILE      empty; a less certain 404. Only bitsift has it
//   .locks/models--OWNER--NAME/ETAG.lock
//
// Each entry appears atomically, so readers take no lock.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/progress.h"
#include "server/hub/client.h"

namespace bitsift::hub {

class HubCache {
 public:
  HubCache(const std::filesystem::path& root, const std::string& repository);

  const std::filesystem::path& folder() const { return folder_; }
  const std::filesystem::path& locks() const { return locks_; }

  // The commit that `revision` is, or last stood for.
  std::optional<std::string> FindCommit(const std::string& revision) const;
  // FindCommit's result, and then the commits that `revision` may have stood for earlier, the
  // newest first. The cache keeps no history, so snapshots that no branch or tag names are taken to
  // be main's.
  std::vector<std::string> FindCommits(const std::string& revision) const;
  // The branches and tags that last stood for `commit`.
  std::vector<std::string> FindRefs(const std::string& commit) const;
  absl::Status RememberCommit(const std::string& revision, const std::string& commit) const;

  std::filesystem::path Snapshot(const std::string& commit) const;
  bool Has(const std::string& commit, const std::string& name) const;
  // The paths of a snapshot's files, at any depth.
  std::vector<std::string> List(const std::string& commit) const;
  // Whether a file links to a blob that no longer has the hash in its name. Reads the whole file.
  bool IsAltered(const std::string& commit, const std::string& name) const;

  bool IsKnownAbsent(const std::string& commit, const std::string& name) const;
  // Recording a 404 only saves a request next time, so a cache that is read-only is no error.
  void RememberAbsent(const std::string& commit, const std::string& name) const;
  // Whether a request for the file got a 404, certain or not. Tells a commit that lacks the file
  // from a snapshot that another program has filled only in part.
  bool WasAskedFor(const std::string& commit, const std::string& name) const;
  void RememberAskedFor(const std::string& commit, const std::string& name) const;

  // Whether the contents of `file` are here, perhaps from another commit.
  bool HasBlob(const RemoteFile& file) const;
  // Puts `file` into its commit's snapshot, and downloads it unless another process does.
  absl::Status Store(HubClient& client, const RemoteFile& file, const Progress& progress) const;

 private:
  std::filesystem::path Blob(const RemoteFile& file) const;
  absl::Status LockAndStore(HubClient& client, const RemoteFile& file,
                            const Progress& progress) const;
  // Adds `file` to its snapshot. Unless an intact blob is cached, first downloads it to `partial`.
  absl::Status StoreOnce(HubClient& client, const RemoteFile& file,
                         const std::filesystem::path& partial, const Progress& progress) const;

  std::filesystem::path folder_;
  std::filesystem::path locks_;
};

}  // namespace bitsift::hub
