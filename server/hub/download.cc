#include "server/hub/download.h"

#include <fcntl.h>

#include <cerrno>
#include <utility>

#include "base/status.h"
#include "base/system/file_descriptor.h"
#include "base/system/sha256.h"
#include "server/hub/name.h"

namespace bitsift::hub {
namespace {

namespace fs = std::filesystem;

// On some cluster file systems flock() succeeds for everyone. So a download writes each byte at its
// own offset and never shortens the file, and two downloads into one file do each other no harm.
class PartialDownload {
 public:
  PartialDownload(HubClient& client, RemoteFile file, const fs::path& path,
                  const Progress& progress)
      : client_(client),
        file_(std::move(file)),
        path_(path),
        progress_(progress),
        task_(DownloadTask(file_)),
        output_(open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0666)) {}

  absl::Status Run() {
    if (!output_.is_open()) return WriteError();
    furthest_ = next_ = FileSizeOrZero(path_);
    RETURN_IF_ERROR(CheckSpace());
    // Each try that gets further than all before it earns a new round of retries.
    while (file_.size > 0 ? next_ < file_.size : !has_ended_) {
      RETURN_IF_ERROR(client_.Retry([this] { return Advance(); }));
    }
    if (fsync(output_.get()) != 0) return WriteError();
    return CheckContents(path_, file_.etag, file_.size > 0 ? file_.size : next_);
  }

 private:
  // Always RESOURCE_EXHAUSTED, as errno's own code could be taken for the server's: EFBIG would be
  // OUT_OF_RANGE.
  absl::Status WriteError() const {
    const absl::Status status = absl::ErrnoToStatus(errno, "cannot write " + path_.string());
    return absl::ResourceExhaustedError(status.message());
  }

  absl::Status CheckSpace() const {
    std::error_code error;
    const fs::space_info space = fs::space(path_, error);
    const int64_t needed = file_.size - next_;
    // Some network file systems report no size at all.
    if (error || space.capacity == 0 || std::cmp_less_equal(needed, space.available)) {
      return absl::OkStatus();
    }
    return absl::ResourceExhaustedError(absl::StrFormat(
        "it needs %d MB, and %s has %d MB free: make room, or set HF_HOME to another disk",
        needed / 1'000'000, path_.parent_path().string(), space.available / 1'000'000));
  }

  // Makes one request, and succeeds if the download gets further than before.
  absl::Status Advance() {
    Report();
    absl::Status status =
        client_.Read(file_, next_, [this](std::string_view bytes, int64_t offset, int64_t size) {
          return Write(bytes, offset, size);
        });
    // With no length to go by, the file ends where the server has no more.
    has_ended_ = file_.size == 0 && (status.ok() || absl::IsOutOfRange(status));
    if (has_ended_) return absl::OkStatus();
    if (absl::IsOutOfRange(status)) return absl::DataLossError(status.message());
    if (next_ > furthest_ && (status.ok() || IsTransient(status))) {
      furthest_ = next_;
      return absl::OkStatus();
    }
    if (progress_) progress_(task_, 1, 1);  // Ends the progress bar before a retry's warning.
    if (!status.ok()) return status;
    return absl::UnavailableError(absl::StrFormat("expected %d bytes, got %d", file_.size, next_));
  }

  absl::Status Write(std::string_view bytes, int64_t offset, int64_t size) {
    if (file_.size == 0 && size > 0) {
      file_.size = size;
      RETURN_IF_ERROR(CheckSpace());
    }
    // A proxy's error page must not replace what has come so far.
    if (size > 0 && size != file_.size) {
      return absl::UnavailableError(
          absl::StrFormat("expected %d bytes, but the answer is of %d", file_.size, size));
    }
    if (offset > next_ || (file_.size > 0 && std::ssize(bytes) > file_.size - offset)) {
      return absl::DataLossError(absl::StrFormat("expected byte %d of %d, got %d bytes at %d",
                                                 next_, file_.size, bytes.size(), offset));
    }
    for (next_ = offset; !bytes.empty();) {
      const ssize_t written = pwrite(output_.get(), bytes.data(), bytes.size(), next_);
      if (written < 0) return WriteError();
      bytes.remove_prefix(written);
      next_ += written;
    }
    Report();
    return absl::OkStatus();
  }

  // The task ends when the file is in place, which is later than its last byte.
  void Report() const {
    if (progress_ && (file_.size == 0 || next_ < file_.size)) progress_(task_, next_, file_.size);
  }

  HubClient& client_;
  RemoteFile file_;  // Gets its size from the first answer that tells it.
  const fs::path& path_;
  const Progress& progress_;
  const std::string task_;
  const FileDescriptor output_;
  int64_t next_ = 0;  // The offset of the first byte that is still to come.
  int64_t furthest_ = 0;
  bool has_ended_ = false;
};

}  // namespace

absl::Status CheckContents(const fs::path& path, const std::string& etag, int64_t size) {
  const int64_t found = FileSizeOrZero(path);
  if (size > 0 && found != size) {
    return absl::DataLossError(absl::StrFormat("expected %d bytes, got %d", size, found));
  }
  const bool is_sha256 = IsSha256(etag);
  if (!is_sha256 && !IsCommit(etag)) return absl::OkStatus();
  // Git hashes a header and then the contents, and Git LFS only the contents.
  const std::string header = is_sha256 ? "" : absl::StrFormat("blob %d%c", found, '\0');
  ASSIGN_OR_RETURN(const std::string digest, DigestOf(is_sha256 ? "SHA256" : "SHA1", header, path));
  if (digest == etag) return absl::OkStatus();
  return absl::DataLossError(
      absl::StrFormat("expected %s %s, got %s", is_sha256 ? "SHA-256" : "Git hash", etag, digest));
}

absl::Status Download(HubClient& client, const RemoteFile& file, const fs::path& partial,
                      const Progress& progress) {
  absl::Status status = PartialDownload(client, file, partial, progress).Run();
  if (!absl::IsDataLoss(status)) return status;
  unlink(partial.c_str());
  return WithContext(status, "it arrived damaged");
}

std::string DownloadTask(const RemoteFile& file) { return "Downloading " + file.name; }

int64_t FileSizeOrZero(const fs::path& path) {
  std::error_code error;
  const auto size = static_cast<int64_t>(fs::file_size(path, error));
  return error ? 0 : size;
}

}  // namespace bitsift::hub
