#include "server/hub/inventory.h"

#include <sys/stat.h>

#include <algorithm>
#include <optional>
#include <set>

#include "absl/strings/str_replace.h"
#include "base/status.h"
#include "base/system/file_lock.h"
#include "server/checkpoint/common/model_files.h"
#include "server/checkpoint/gguf/file_names.h"
#include "server/hub/cache.h"
#include "server/hub/name.h"

namespace bitsift::hub {
namespace {

namespace fs = std::filesystem;

// `top` and all that lies below it, without following links.
std::vector<fs::path> Tree(const fs::path& top) {
  std::vector<fs::path> paths = {top};
  std::error_code error;
  if (fs::is_symlink(top, error)) return paths;
  for (fs::recursive_directory_iterator entry(top, error), end; !error && entry != end;
       entry.increment(error)) {
    paths.push_back(entry->path());
  }
  return paths;
}

struct DiskUse {
  explicit DiskUse(const fs::path& repository) {
    for (const fs::path& path : Tree(repository)) {
      struct stat info = {};
      if (lstat(path.c_str(), &info) != 0) continue;
      const bool is_shared = S_ISLNK(info.st_mode) && path.parent_path() == repository / "blobs";
      if ((is_shared && stat(path.c_str(), &info) != 0) || !S_ISREG(info.st_mode)) continue;
      (is_shared ? shared_bytes : own_bytes) += info.st_size;
      last_used =
          std::max({last_used, absl::FromTimeT(info.st_atime), absl::FromTimeT(info.st_mtime)});
    }
  }

  int64_t own_bytes = 0;
  int64_t shared_bytes = 0;
  absl::Time last_used;
};

bool IsWithin(const fs::path& path, const fs::path& top) {
  return std::ranges::mismatch(top, path).in1 == top.end();
}

// The files of `blobs` to which `top`, or anything below it, links.
std::set<fs::path> LinkedBlobs(const fs::path& top, const fs::path& blobs) {
  std::set<fs::path> linked;
  for (const fs::path& path : Tree(top)) {
    std::error_code error;
    const fs::path target = (path.parent_path() / fs::read_symlink(path, error)).lexically_normal();
    if (!error && target.parent_path() == blobs && fs::is_regular_file(target, error))
      linked.insert(target);
  }
  return linked;
}

absl::Status RemoveTree(const fs::path& top) {
  std::error_code error;
  fs::remove_all(top, error);
  return error ? absl::ErrnoToStatus(error.value(), "cannot remove " + top.string())
               : absl::OkStatus();
}

absl::Status CheckNotALink(const fs::path& folder) {
  std::error_code error;
  const fs::path target = fs::weakly_canonical(folder, error);
  if (error || target == folder) return absl::OkStatus();
  return absl::FailedPreconditionError(
      absl::StrFormat("%s leads to %s, and bitsift removes nothing through a link", folder.string(),
                      target.string()));
}

}  // namespace

std::vector<DownloadedModel> ListDownloads(const fs::path& root) {
  constexpr std::string_view kPrefix = "models--";
  std::error_code ignored;
  std::vector<DownloadedModel> models;
  for (const std::string& name : checkpoint::ListFolder(root)) {
    if (!name.starts_with(kPrefix) || !fs::is_directory(root / name, ignored)) continue;
    const fs::path folder = fs::canonical(root / name, ignored);
    const DiskUse use(folder);
    std::vector<std::string> commits = checkpoint::ListFolder(folder / "snapshots");
    std::ranges::sort(commits);
    models.push_back({.repository = absl::StrReplaceAll(name.substr(kPrefix.size()), {{"--", "/"}}),
                      .folder = folder,
                      .commits = std::move(commits),
                      .bytes = use.own_bytes + use.shared_bytes,
                      .last_used = use.last_used});
  }
  std::ranges::sort(models, {}, &DownloadedModel::repository);
  return models;
}

absl::StatusOr<DownloadSelection> DownloadSelection::Of(const fs::path& root,
                                                        const std::string& model) {
  const std::optional<HubName> name = HubName::Parse(model);
  if (!name) return Invalid("%s is not a Hugging Face name", checkpoint::Quoted(model));
  std::error_code error;
  const fs::path canonical_root = fs::weakly_canonical(fs::absolute(root, error), error);
  if (error) return absl::ErrnoToStatus(error.value(), "cannot read " + root.string());
  const HubCache cache(canonical_root, name->repository);
  DownloadSelection selection;
  selection.folder_ = cache.folder();
  selection.locks_ = cache.locks();
  std::vector<fs::path>& paths = selection.paths_;
  const bool has_revision = model.find('@') != std::string::npos;
  if (!has_revision && name->tag.empty()) {
    // Other programs take a ref with no snapshot, or a link with no blob, for damage.
    paths = {cache.folder() / "refs", cache.folder() / "snapshots", cache.folder()};
    return selection;
  }
  for (const std::string& commit : checkpoint::ListFolder(cache.folder() / "snapshots")) {
    if (has_revision && commit != cache.FindCommit(name->revision)) continue;
    if (name->tag.empty()) {
      for (const std::string& ref : cache.FindRefs(commit))
        paths.push_back(cache.folder() / "refs" / ref);
      paths.push_back(cache.Snapshot(commit));
    } else if (const auto files = checkpoint::GgufChoices(cache.List(commit)).Pick(name->tag);
               files.ok()) {
      for (const std::string& file : *files) paths.push_back(cache.Snapshot(commit) / file);
    }
  }
  return selection;
}

bool DownloadSelection::Covers(const fs::path& model) const {
  // The repository's folder may be a link to another disk.
  std::error_code error;
  const fs::path target = fs::weakly_canonical(folder_, error);
  const fs::path in_cache =
      !error && IsWithin(model, target) ? folder_ / model.lexically_relative(target) : model;
  return std::ranges::any_of(paths_, [&](const fs::path& top) { return IsWithin(in_cache, top); });
}

absl::StatusOr<RemovedBytes> DownloadSelection::Remove() const {
  if (std::ranges::none_of(paths_, checkpoint::HasEntry))
    return absl::NotFoundError("it is not in the cache");
  const fs::path blobs = folder_ / "blobs";
  for (const fs::path& path : paths_) RETURN_IF_ERROR(CheckNotALink(path.parent_path()));
  if (!Covers(blobs)) RETURN_IF_ERROR(CheckNotALink(blobs));
  if (std::ranges::any_of(Tree(locks_), IsLocked))
    return absl::FailedPreconditionError("another process is downloading it");

  const DiskUse before(folder_);
  std::set<fs::path> unlinked;
  for (const fs::path& path : paths_) {
    unlinked.merge(LinkedBlobs(path, blobs));
    RETURN_IF_ERROR(RemoveTree(path));
  }
  for (const fs::path& blob : LinkedBlobs(folder_, blobs)) unlinked.erase(blob);
  for (const fs::path& blob : unlinked) RETURN_IF_ERROR(RemoveTree(blob));
  std::error_code error;
  if (fs::is_empty(folder_ / "snapshots", error)) RETURN_IF_ERROR(RemoveTree(folder_));
  const DiskUse after(folder_);
  return RemovedBytes{.freed = before.own_bytes - after.own_bytes,
                      .shared = before.shared_bytes - after.shared_bytes};
}

}  // namespace bitsift::hub
