#include "server/checkpoint/mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <cerrno>
#include <cstdint>

#include "base/status.h"
#include "server/checkpoint/file_descriptor.h"

namespace bitsift {

absl::StatusOr<MappedFile> MappedFile::Open(const std::filesystem::path& path) {
  // Without O_NONBLOCK, opening a pipe would wait for a writer.
  const FileDescriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat info = {};
  if (!file.is_open() || fstat(file.get(), &info) != 0) {
    return absl::ErrnoToStatus(errno, "cannot read " + path.string());
  }
  if (!S_ISREG(info.st_mode)) return Invalid("%s is not a regular file", path.string());
  if (info.st_size == 0) return MappedFile(nullptr, 0);
  void* start = mmap(nullptr, info.st_size, PROT_READ, MAP_PRIVATE, file.get(), 0);
  if (start == MAP_FAILED) return absl::ErrnoToStatus(errno, "cannot map " + path.string());
  return MappedFile(static_cast<std::byte*>(start), info.st_size);
}

void MappedFile::Evict(std::span<const std::byte> part) const {
  // On memory that no file backs, MADV_DONTNEED would erase the contents. An address below the
  // mapping wraps round to a large offset.
  const size_t offset =
      reinterpret_cast<uintptr_t>(part.data()) - reinterpret_cast<uintptr_t>(start_.get());
  if (offset >= bytes().size() || part.size() > bytes().size() - offset) return;
  const size_t into_page = offset % sysconf(_SC_PAGESIZE);
  madvise(start_.get() + offset - into_page, into_page + part.size(), MADV_DONTNEED);
}

void MappedFile::Unmap::operator()(std::byte* start) const { munmap(start, size); }

}  // namespace bitsift
