#include "server/hub/cache.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <functional>
#include <map>
#include <random>
#include <thread>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "base/status.h"
#include "base/system/file_descriptor.h"
#include "base/utf8.h"
#include "server/checkpoint/common/model_files.h"
#include "server/hub/download.h"
#include "server/hub/name.h"

namespace bitsift::hub {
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

absl::Status MoveEntry(const fs::path& from, const fs::path& to) {
  return rename(from.c_str(), to.c_str()) == 0 ? absl::OkStatus() : WriteError(errno, to);
}

// Random, since containers that share a cache can have the same process id.
fs::path PrivateName(const fs::path& path, const char* extension) {
  return absl::StrFormat("%s.%08x.%s", path.string(), std::random_device()(), extension);
}

// Creates `path` atomically: `create` makes the entry under a temporary name, which is then
// renamed.
absl::Status Publish(const fs::path& path, const std::function<bool(const fs::path&)>& create) {
  RETURN_IF_ERROR(MakeFolder(path.parent_path()));
  const fs::path temporary = PrivateName(path, "tmp");
  absl::Status status = create(temporary) ? MoveEntry(temporary, path) : WriteError(errno, path);
  if (!status.ok()) unlink(temporary.c_str());
  return status;
}

absl::Status PublishText(const fs::path& path, const std::string& text) {
  return Publish(path, [&text](const fs::path& temporary) {
    std::ofstream file(temporary);
    file << text;
    file.close();
    return file.good();
  });
}

std::vector<std::string> ListFilesBelow(const fs::path& folder) {
  std::vector<std::string> names;
  std::error_code error;
  for (fs::recursive_directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    std::error_code ignored;
    if (entry->is_regular_file(ignored)) names.push_back(entry->path().lexically_relative(folder));
  }
  return names;
}

// Locks `path`, and calls `waiting` while another process holds it. The result is not open if there
// is no lock to be had, as on a file system without flock().
absl::StatusOr<FileDescriptor> LockIfPossible(const fs::path& path,
                                              const std::function<absl::Status()>& waiting) {
  MakeFolder(path.parent_path()).IgnoreError();
  while (true) {
    FileDescriptor lock(open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0666));
    if (!lock.is_open()) return lock;
    if (flock(lock.get(), LOCK_EX | LOCK_NB) == 0) {
      // A lock on a file that its last holder has removed keeps nobody out.
      struct stat info = {};
      if (fstat(lock.get(), &info) != 0 || info.st_nlink > 0) return lock;
    } else if (errno != EWOULDBLOCK) {
      return FileDescriptor(-1);
    }
    RETURN_IF_ERROR(waiting());
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
  }
}

}  // namespace

HubCache::HubCache(const fs::path& root, const std::string& repository)
    : folder_(root / ("models--" + absl::StrReplaceAll(repository, {{"/", "--"}}))),
      locks_(root / ".locks" / folder_.filename()) {}

std::optional<std::string> HubCache::FindCommit(const std::string& revision) const {
  if (IsCommit(revision)) return revision;
  std::string commit = ReadTextFile(folder_ / "refs" / revision).value_or("");
  absl::StripAsciiWhitespace(&commit);
  return IsCommit(commit) ? std::optional(commit) : std::nullopt;
}

std::vector<std::string> HubCache::FindCommits(const std::string& revision) const {
  const std::optional<std::string> current = FindCommit(revision);
  if (revision != "main" || !checkpoint::HasEntry(folder_ / "refs" / revision)) {
    return current ? std::vector{*current} : std::vector<std::string>();
  }
  std::vector<std::string> commits = checkpoint::ListFolder(folder_ / "snapshots");
  std::erase_if(commits, std::not_fn(IsCommit));
  for (const std::string& ref : ListFilesBelow(folder_ / "refs")) {
    std::erase(commits, FindCommit(ref));
  }
  std::multimap<fs::file_time_type, std::string, std::greater<>> by_time;
  std::error_code ignored;
  for (const std::string& commit : commits) {
    by_time.emplace(fs::last_write_time(Snapshot(commit), ignored), commit);
  }
  commits.clear();
  if (current) commits.push_back(*current);
  for (const auto& [time, commit] : by_time) commits.push_back(commit);
  return commits;
}

std::vector<std::string> HubCache::FindRefs(const std::string& commit) const {
  std::vector<std::string> refs = ListFilesBelow(folder_ / "refs");
  std::erase_if(refs, [&](const std::string& ref) { return FindCommit(ref) != commit; });
  return refs;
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
  return ListFilesBelow(Snapshot(commit));
}

bool HubCache::IsAltered(const std::string& commit, const std::string& name) const {
  const fs::path link = Snapshot(commit) / name;
  std::error_code ignored;
  return absl::IsDataLoss(CheckContents(link, fs::read_symlink(link, ignored).filename(), 0));
}

bool HubCache::IsKnownAbsent(const std::string& commit, const std::string& name) const {
  return checkpoint::HasEntry(folder_ / ".no_exist" / commit / name);
}

void HubCache::RememberAbsent(const std::string& commit, const std::string& name) const {
  PublishText(folder_ / ".no_exist" / commit / name, "").IgnoreError();
}

bool HubCache::WasAskedFor(const std::string& commit, const std::string& name) const {
  return IsKnownAbsent(commit, name) || checkpoint::HasEntry(folder_ / ".asked" / commit / name);
}

void HubCache::RememberAskedFor(const std::string& commit, const std::string& name) const {
  if (!WasAskedFor(commit, name)) PublishText(folder_ / ".asked" / commit / name, "").IgnoreError();
}

fs::path HubCache::Blob(const RemoteFile& file) const { return folder_ / "blobs" / file.etag; }

bool HubCache::HasBlob(const RemoteFile& file) const {
  std::error_code ignored;
  return fs::exists(Blob(file), ignored);
}

absl::Status HubCache::Store(HubClient& client, const RemoteFile& file,
                             const Progress& progress) const {
  if (Has(file.commit, file.name)) return absl::OkStatus();
  const absl::Status status = LockAndStore(client, file, progress);
  const int64_t total = std::max<int64_t>(file.size, 1);
  if (progress) progress(DownloadTask(file), total, total);
  return WithContext(status, "cannot download " + file.name);
}

absl::Status HubCache::LockAndStore(HubClient& client, const RemoteFile& file,
                                    const Progress& progress) const {
  using Clock = std::chrono::steady_clock;
  RETURN_IF_ERROR(MakeFolder(Blob(file).parent_path()));
  const fs::path shared = Blob(file) += ".incomplete";
  // Shows how far the lock's holder has come. A holder that is stuck must not hold up a cached
  // model.
  const auto waiting = [&, seen = int64_t{0}, since = Clock::now()]() mutable {
    const int64_t size = FileSizeOrZero(shared);
    if (std::exchange(seen, size) != size) since = Clock::now();
    if (progress) progress(DownloadTask(file), size, file.size);
    const bool is_stuck = Clock::now() - since > client.settings().stall_timeout;
    return is_stuck && client.retry_policy() != RetryPolicy::kFull
               ? absl::DeadlineExceededError("another process is downloading it")
               : absl::OkStatus();
  };
  ASSIGN_OR_RETURN(const FileDescriptor lock,
                   LockIfPossible(locks_ / (file.etag + ".lock"), waiting));
  const fs::path partial = lock.is_open() ? shared : PrivateName(Blob(file), "incomplete");
  absl::Status status = StoreOnce(client, file, partial, progress);
  // A second try starts afresh after damage, since Download removes a damaged partial file. Where
  // locks do not work, another process may also have moved the partial file into place.
  if (absl::IsDataLoss(status) || absl::IsNotFound(status)) {
    status = StoreOnce(client, file, partial, progress);
  }
  if (!lock.is_open()) unlink(partial.c_str());
  return status;
}

absl::Status HubCache::StoreOnce(HubClient& client, const RemoteFile& file, const fs::path& partial,
                                 const Progress& progress) const {
  if (Has(file.commit, file.name)) return absl::OkStatus();
  const fs::path blob = Blob(file);
  const bool is_new = !HasBlob(file);
  if (is_new || !CheckContents(blob, file.etag, file.size).ok()) {
    RETURN_IF_ERROR(Download(client, file, partial, progress));
    RETURN_IF_ERROR(MoveEntry(partial, blob));
  }
  const fs::path entry = Snapshot(file.commit) / file.name;
  return Publish(entry, [&](const fs::path& temporary) {
    const fs::path target = blob.lexically_relative(entry.parent_path());
    if (client.settings().uses_symlinks && symlink(target.c_str(), temporary.c_str()) == 0) {
      return true;
    }
    // Without links the snapshot holds the contents. Other snapshots may link to an older blob.
    std::error_code ignored;
    return is_new ? MoveEntry(blob, temporary).ok() : fs::copy_file(blob, temporary, ignored);
  });
}

}  // namespace bitsift::hub
