#include "server/weight_cache/folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <algorithm>
#include <cerrno>

#include "base/status.h"
#include "base/system/file_lock.h"
#include "server/checkpoint/common/model_files.h"
#include "server/weight_cache/fingerprint.h"

namespace bitsift::weight_cache {
namespace {

namespace fs = std::filesystem;

constexpr const char* kCompleteExtension = ".weights";
constexpr const char* kPartialExtension = ".partial";
constexpr size_t kNameLength = 32;

bool IsEntryName(const fs::path& name) {
  return name.string().find_first_not_of("0123456789abcdef") == kNameLength &&
         name.stem().string().size() == kNameLength &&
         (name.extension() == kCompleteExtension || name.extension() == kPartialExtension);
}

// What the folder's files take now, which for a partial one is less than its length.
int64_t AllocatedBytes(const std::vector<StoredEntry>& entries) {
  int64_t bytes = 0;
  for (const StoredEntry& entry : entries) {
    if (struct stat info = {}; lstat(entry.path.c_str(), &info) == 0) bytes += info.st_blocks * 512;
  }
  return bytes;
}

absl::Status NoRoom(int64_t needed, int64_t room, const char* limit) {
  constexpr int64_t kMiB = 1 << 20;
  return absl::ResourceExhaustedError(absl::StrFormat("they need %d MiB, and %s leaves %d",
                                                      CeilDiv(needed, kMiB), limit,
                                                      std::max<int64_t>(room, 0) / kMiB));
}

}  // namespace

fs::path EntryPath(const fs::path& folder, const Label& label) {
  const std::string digest = DigestOfText(label.rounding + "\n" + label.model);
  return folder / (digest.substr(0, kNameLength) + kCompleteExtension);
}

std::vector<StoredEntry> ListEntries(const fs::path& folder) {
  std::vector<StoredEntry> entries;
  for (const std::string& name : checkpoint::ListFolder(folder)) {
    StoredEntry entry = {.path = folder / name};
    struct stat info = {};
    if (!IsEntryName(name) || lstat(entry.path.c_str(), &info) != 0 || !S_ISREG(info.st_mode))
      continue;
    if (name.ends_with(kPartialExtension)) {
      entry.state =
          IsLocked(entry.path) ? StoredEntry::State::kBeingWritten : StoredEntry::State::kAbandoned;
    }
    entry.bytes = info.st_size;
    entry.last_used = absl::TimeFromTimespec(info.st_mtim);
    entries.push_back(std::move(entry));
  }
  std::ranges::sort(entries, {}, &StoredEntry::last_used);
  return entries;
}

absl::StatusOr<std::unique_ptr<PartialEntry>> PartialEntry::Claim(const fs::path& path) {
  const fs::path folder = path.parent_path();
  std::error_code error;
  fs::create_directories(folder.parent_path(), error);
  if (error) return absl::ErrnoToStatus(error.value(), "cannot make the folder");
  if (mkdir(folder.c_str(), S_IRWXU) != 0 && errno != EEXIST)
    return absl::ErrnoToStatus(errno, "cannot make the folder");
  for (const StoredEntry& entry : ListEntries(folder)) {
    if (entry.state == StoredEntry::State::kAbandoned) unlink(entry.path.c_str());
  }
  fs::path partial = fs::path(path).replace_extension(kPartialExtension);
  FileDescriptor file(
      open(partial.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, S_IRUSR | S_IWUSR));
  if (!file.is_open()) {
    return errno == EEXIST ? absl::AlreadyExistsError("another start is writing them")
                           : absl::ErrnoToStatus(errno, "cannot write");
  }
  flock(file.get(), LOCK_EX);  // Without a lock, the file only risks being taken for abandoned.
  return std::make_unique<PartialEntry>(std::move(partial), std::move(file));
}

PartialEntry::~PartialEntry() {
  if (HasItsName()) unlink(path_.c_str());
}

absl::Status PartialEntry::Resize(int64_t bytes, int64_t max_bytes) {
  std::vector<StoredEntry> others = ListEntries(path_.parent_path());
  std::error_code error;
  const fs::space_info space = fs::space(path_, error);
  const char* limit = "--weight-cache-mb";
  int64_t room = max_bytes;
  if (!error && space.capacity > 0) {
    const int64_t half = static_cast<int64_t>(space.available / 2) + AllocatedBytes(others) / 2;
    if (half < room) limit = "the rule to take at most half of a disk's free space";
    room = std::min(room, half);
  }
  std::erase_if(others, [&](const StoredEntry& entry) { return entry.path == path_; });
  // The entry that this one will replace goes first.
  std::ranges::stable_partition(
      others, [&](const StoredEntry& entry) { return entry.path.stem() == path_.stem(); });
  int64_t evictable = 0;
  for (const StoredEntry& entry : others) {
    if (entry.state == StoredEntry::State::kBeingWritten) {
      room -= entry.bytes;
    } else {
      evictable += entry.bytes;
    }
  }
  if (bytes > room) return NoRoom(bytes, room, limit);
  if (ftruncate(file_.get(), bytes) != 0) return absl::ErrnoToStatus(errno, "cannot write");
  for (const StoredEntry& entry : others) {
    if (bytes + evictable <= room) break;
    if (entry.state == StoredEntry::State::kBeingWritten) continue;
    if (unlink(entry.path.c_str()) != 0 && errno != ENOENT)
      return absl::ErrnoToStatus(errno, "cannot evict " + entry.path.filename().string());
    evictable -= entry.bytes;
  }
  return absl::OkStatus();
}

absl::Status PartialEntry::Publish() {
  if (!HasItsName()) return absl::AbortedError("their file was removed while it was written");
  const fs::path complete = fs::path(path_).replace_extension(kCompleteExtension);
  if (rename(path_.c_str(), complete.c_str()) == 0) return absl::OkStatus();
  return absl::ErrnoToStatus(errno, "cannot write");
}

bool PartialEntry::HasItsName() const {
  struct stat ours = {};
  struct stat named = {};
  return fstat(file_.get(), &ours) == 0 && lstat(path_.c_str(), &named) == 0 &&
         ours.st_ino == named.st_ino;
}

}  // namespace bitsift::weight_cache
