#include "server/checkpoint/download.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <memory>
#include <thread>

#include "base/status.h"
#include "server/checkpoint/file_descriptor.h"
#include "server/checkpoint/hub_name.h"
#include "server/checkpoint/sha256.h"

namespace bitsift {
namespace {

namespace fs = std::filesystem;

std::optional<int64_t> SizeOf(const fs::path& path) {
  std::error_code error;
  const auto size = static_cast<int64_t>(fs::file_size(path, error));
  return error ? std::nullopt : std::optional(size);
}

absl::Status WriteError(const fs::path& path) {
  return absl::ErrnoToStatus(errno, "cannot write " + path.string());
}

FileDescriptor OpenToAppend(const fs::path& path) {
  return FileDescriptor(open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666));
}

class BlobDownload {
 public:
  BlobDownload(const HubClient& client, const RemoteFile& file, const BlobPaths& paths,
               const Progress& progress)
      : client_(client),
        file_(file),
        paths_(paths),
        progress_(progress),
        task_("Downloading " + file.name) {}

  absl::Status Run() {
    ASSIGN_OR_RETURN(const FileDescriptor lock, Lock());
    if (SizeOf(paths_.whole) != file_.size) {
      const bool resumes = SizeOf(paths_.partial) > 0;
      absl::Status status = CompletePartial();
      // The part that an earlier run left may be what was wrong, and it is gone now.
      if (resumes && absl::IsDataLoss(status)) status = CompletePartial();
      RETURN_IF_ERROR(status);
      if (rename(paths_.partial.c_str(), paths_.whole.c_str()) != 0) {
        return WriteError(paths_.whole);
      }
    }
    if (progress_) progress_(task_, file_.size, file_.size);
    return absl::OkStatus();
  }

 private:
  // The task ends when the file is in place, which is later than its last byte.
  void Report(int64_t done) const {
    if (progress_ && done < file_.size) progress_(task_, done, file_.size);
  }

  // While another process holds the lock, shows how far that one has come.
  absl::StatusOr<FileDescriptor> Lock() const {
    while (true) {
      FileDescriptor lock = OpenToAppend(paths_.lock);
      if (!lock.is_open()) return WriteError(paths_.lock);
      if (flock(lock.get(), LOCK_EX | LOCK_NB) == 0) {
        // A lock on a file that its last holder has removed keeps nobody out.
        struct stat info = {};
        if (fstat(lock.get(), &info) != 0 || info.st_nlink > 0) return lock;
      } else if (errno != EWOULDBLOCK) {
        return absl::ErrnoToStatus(errno, "cannot lock " + paths_.lock.string());
      }
      Report(SizeOf(paths_.partial).value_or(0));
      std::this_thread::sleep_for(std::chrono::milliseconds(50));
    }
  }

  absl::Status CompletePartial() {
    const FileDescriptor partial = OpenToAppend(paths_.partial);
    if (!partial.is_open()) return WriteError(paths_.partial);
    received_ = SizeOf(paths_.partial).value_or(0);
    if (received_ > file_.size) RETURN_IF_ERROR(Truncate(partial, 0));
    RETURN_IF_ERROR(CheckSpace());
    RETURN_IF_ERROR(ReceiveRest(partial));
    if (fsync(partial.get()) != 0) return WriteError(paths_.partial);
    if (!IsSha256(file_.etag)) return absl::OkStatus();
    ASSIGN_OR_RETURN(const std::string digest, Sha256Of(paths_.partial));
    if (digest == file_.etag) return absl::OkStatus();
    return Discard(partial, absl::StrFormat("expected SHA-256 %s, got %s", file_.etag, digest));
  }

  absl::Status CheckSpace() const {
    std::error_code error;
    const fs::space_info space = fs::space(paths_.partial, error);
    // Some network file systems report no size at all.
    if (error || space.capacity == 0 ||
        std::cmp_less_equal(file_.size - received_, space.available)) {
      return absl::OkStatus();
    }
    return absl::ResourceExhaustedError(absl::StrFormat(
        "it needs %d MB, and %s has %d MB free: make room, or set HF_HOME to another disk",
        (file_.size - received_) / 1'000'000, paths_.partial.parent_path().string(),
        space.available / 1'000'000));
  }

  // Goes on for as long as each try gets further than all before it.
  absl::Status ReceiveRest(const FileDescriptor& partial) {
    const ByteSink sink = [&](int64_t offset, std::string_view bytes) {
      return Write(partial, offset, bytes);
    };
    Backoff backoff;
    for (int64_t furthest = received_; received_ < file_.size;) {
      Report(received_);
      absl::Status status = client_.Read(file_, received_, sink);
      if (status.ok() && received_ < file_.size) {
        status = absl::UnavailableError(
            absl::StrFormat("expected %d bytes, got %d", file_.size, received_));
      }
      const bool broke_off = absl::IsUnavailable(status) || absl::IsDeadlineExceeded(status);
      if (broke_off && received_ > furthest) {
        furthest = received_;
        backoff = {};
      } else if (!status.ok() && !backoff.WaitToRetry(status)) {
        return status;
      }
    }
    return absl::OkStatus();
  }

  absl::Status Write(const FileDescriptor& partial, int64_t offset, std::string_view bytes) {
    if (offset < 0 || offset > received_ || std::ssize(bytes) > file_.size - offset) {
      return Discard(partial, absl::StrFormat("expected byte %d of %d, got %d bytes at %d",
                                              received_, file_.size, bytes.size(), offset));
    }
    if (offset < received_) RETURN_IF_ERROR(Truncate(partial, offset));
    while (!bytes.empty()) {
      const ssize_t written = write(partial.get(), bytes.data(), bytes.size());
      if (written < 0) return WriteError(paths_.partial);
      bytes.remove_prefix(written);
      received_ += written;
    }
    Report(received_);
    return absl::OkStatus();
  }

  absl::Status Truncate(const FileDescriptor& partial, int64_t size) {
    received_ = size;
    return ftruncate(partial.get(), size) == 0 ? absl::OkStatus() : WriteError(paths_.partial);
  }

  absl::Status Discard(const FileDescriptor& partial, const std::string& reason) {
    RETURN_IF_ERROR(Truncate(partial, 0));
    return absl::DataLossError("it arrived damaged: " + reason);
  }

  const HubClient& client_;
  const RemoteFile& file_;
  const BlobPaths& paths_;
  const Progress& progress_;
  const std::string task_;
  int64_t received_ = 0;  // The size of the partial file.
};

}  // namespace

absl::Status Download(const HubClient& client, const RemoteFile& file, const BlobPaths& paths,
                      const Progress& progress) {
  return WithContext(BlobDownload(client, file, paths, progress).Run(),
                     "cannot download " + file.name);
}

}  // namespace bitsift
