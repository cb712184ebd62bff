#include "base/system/mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <mutex>
#include <utility>

#include "base/status.h"
#include "base/system/file_descriptor.h"

namespace bitsift {
namespace {

// An entry in the table of live mappings, which is lock-free so that a signal handler can read it.
struct MappedRange {
  std::atomic<std::byte*> start;  // null if the entry is free
  std::atomic<size_t> size;
};
std::array<MappedRange, 4096> mapped_ranges;
std::atomic<int64_t> file_changes;
struct sigaction earlier_bus_action;

// Reading a page that its file no longer has raises SIGBUS. The handler maps zeros over the whole
// file.
void OnBusError(int /*signal*/, siginfo_t* info, void* /*context*/) {
  for (const MappedRange& range : mapped_ranges) {
    std::byte* const start = range.start;
    const size_t size = range.size;
    const size_t offset =
        reinterpret_cast<uintptr_t>(info->si_addr) - reinterpret_cast<uintptr_t>(start);
    if (start == nullptr || offset >= size) continue;
    ++file_changes;
    if (mmap(start, size, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == start)
      return;
  }
  // The fault is in no MappedFile, so the earlier handler gets it.
  sigaction(SIGBUS, &earlier_bus_action, nullptr);
  raise(SIGBUS);
}

// Registers a mapping with the SIGBUS handler. Returns null if the table is full.
MappedRange* GuardRange(std::byte* start, size_t size) {
  static std::once_flag handled;
  std::call_once(handled, [] {
    struct sigaction action = {};
    action.sa_sigaction = OnBusError;
    action.sa_flags = SA_SIGINFO;
    sigaction(SIGBUS, &action, &earlier_bus_action);
  });
  for (MappedRange& range : mapped_ranges) {
    if (std::byte* none = nullptr; !range.start.compare_exchange_strong(none, start)) continue;
    range.size = size;
    return &range;
  }
  return nullptr;
}

}  // namespace

struct MappedFile::Mapping {
  Mapping(FileDescriptor file, const struct stat& info, std::byte* start)
      : file(std::move(file)),
        opened(info),
        bytes(start, info.st_size),
        range(GuardRange(start, info.st_size)) {}

  ~Mapping() {
    struct stat now = {};
    const bool same = fstat(file.get(), &now) == 0 && now.st_size == opened.st_size &&
                      now.st_mtim.tv_sec == opened.st_mtim.tv_sec &&
                      now.st_mtim.tv_nsec == opened.st_mtim.tv_nsec;
    if (!same) ++file_changes;
    if (range != nullptr) {
      range->size = 0;
      range->start = nullptr;
    }
    munmap(bytes.data(), bytes.size());
  }

  const FileDescriptor file;
  const struct stat opened;
  const std::span<std::byte> bytes;
  MappedRange* const range;
};

MappedFile::MappedFile(std::unique_ptr<Mapping> mapping) : mapping_(std::move(mapping)) {}
MappedFile::MappedFile(MappedFile&&) noexcept = default;
MappedFile& MappedFile::operator=(MappedFile&&) noexcept = default;
MappedFile::~MappedFile() = default;

absl::StatusOr<MappedFile> MappedFile::Open(const std::filesystem::path& path) {
  // Without O_NONBLOCK, opening a pipe would wait for a writer.
  FileDescriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat info = {};
  if (!file.is_open() || fstat(file.get(), &info) != 0) {
    return absl::ErrnoToStatus(errno, "cannot read " + path.string());
  }
  if (!S_ISREG(info.st_mode)) return Invalid("%s is not a regular file", path.string());
  if (info.st_size == 0) return MappedFile(nullptr);
  void* start = mmap(nullptr, info.st_size, PROT_READ, MAP_PRIVATE, file.get(), 0);
  if (start == MAP_FAILED) return absl::ErrnoToStatus(errno, "cannot map " + path.string());
  auto mapping = std::make_unique<Mapping>(std::move(file), info, static_cast<std::byte*>(start));
  if (mapping->range == nullptr)
    return Invalid("a model has at most %d files", mapped_ranges.size());
  return MappedFile(std::move(mapping));
}

std::span<const std::byte> MappedFile::bytes() const {
  return mapping_ != nullptr ? mapping_->bytes : std::span<std::byte>();
}

void MappedFile::Evict(std::span<const std::byte> part) const {
  // On memory that no file backs, MADV_DONTNEED would erase the contents. An address below the
  // mapping wraps round to a large offset.
  const size_t offset =
      reinterpret_cast<uintptr_t>(part.data()) - reinterpret_cast<uintptr_t>(bytes().data());
  if (offset >= bytes().size() || part.size() > bytes().size() - offset) return;
  const size_t into_page = offset % sysconf(_SC_PAGESIZE);
  madvise(mapping_->bytes.data() + offset - into_page, into_page + part.size(), MADV_DONTNEED);
}

FileChangeWatch::FileChangeWatch() : changes_before_(file_changes) {}

absl::Status FileChangeWatch::Check() const {
  if (file_changes == changes_before_) return absl::OkStatus();
  return absl::AbortedError(
      "a file of the model changed, or could not be read, while it was loading");
}

}  // namespace bitsift
