#include "server/weight_cache/entry_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>
#include <zlib.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cerrno>
#include <csignal>
#include <cstring>
#include <nlohmann/json.hpp>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/check.h"
#include "base/json.h"
#include "base/json_fields.h"
#include "base/status.h"

namespace bitsift::weight_cache {
namespace {

// A band stays in a core's cache between its read, its CRC and its copy.
constexpr int64_t kBandBytes = 128 << 10;
constexpr int64_t kCrcBytes = sizeof(uint32_t);
constexpr int64_t kTrailerBytes = sizeof(int64_t);
constexpr size_t kMaxLabelBytes = 32 << 10;
constexpr int64_t kMaxIndexBytes = 64 << 20;

bool ReadAt(int file, int64_t offset, std::span<std::byte> bytes) {
  return pread(file, bytes.data(), bytes.size(), offset) == std::ssize(bytes);
}

// Returns 0 or an errno.
int WriteAt(int file, int64_t offset, std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t written = pwrite(file, bytes.data(), bytes.size(), offset);
    if (written < 0) return errno;
    bytes = bytes.subspan(written);
    offset += written;
  }
  return 0;
}

uint32_t ExtendCrc(uint32_t crc, std::span<const std::byte> bytes) {
  return crc32_z(crc, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size());
}

// How one matrix is cut into bands.
class Bands {
 public:
  Bands(const std::string& fingerprint, const MatrixKey& key)
      : rows_(key.rows),
        row_bytes_(QuantMatrix::BytesOf(key.format, 1, key.columns)),
        band_rows_(CeilDiv(kBandBytes, row_bytes_)),
        identity_(absl::StrCat(fingerprint, " ", key.Id(), " ")) {}

  int64_t count() const { return CeilDiv(rows_, band_rows_); }
  int64_t bytes() const { return rows_ * row_bytes_ + count() * kCrcBytes; }

  int64_t FirstRow(int64_t band) const { return std::min(rows_, band * band_rows_); }
  int64_t Offset(int64_t band) const { return FirstRow(band) * row_bytes_ + band * kCrcBytes; }
  int64_t Size(int64_t band) const { return Offset(band + 1) - Offset(band); }

  // What belongs in the last bytes of `stored`.
  uint32_t Crc(int64_t band, std::span<const std::byte> stored) const {
    const std::string identity = absl::StrCat(identity_, band);
    return ExtendCrc(ExtendCrc(0, std::as_bytes(std::span(identity))),
                     stored.first(stored.size() - kCrcBytes));
  }

 private:
  int64_t rows_;
  int64_t row_bytes_;
  int64_t band_rows_;
  std::string identity_;
};

std::byte* StoreRow(const QuantMatrix& matrix, int64_t row, std::byte* to) {
  const float factor = matrix.row_factor(row);
  for (const std::span<const std::byte> part :
       {matrix.codes(row), matrix.scales<std::byte>(row), matrix.shifts<std::byte>(row),
        std::as_bytes(matrix.span_factors(row)), std::as_bytes(std::span(&factor, 1))}) {
    to = std::ranges::copy(part, to).out;
  }
  return to;
}

const std::byte* RestoreRow(const std::byte* from, int64_t row, QuantMatrix& matrix) {
  float factor = 0;
  for (const std::span<std::byte> part :
       {matrix.mutable_codes(row), matrix.mutable_scales<std::byte>(row),
        matrix.mutable_shifts<std::byte>(row),
        std::as_writable_bytes(matrix.mutable_span_factors(row)),
        std::as_writable_bytes(std::span(&factor, 1))}) {
    std::copy_n(from, part.size(), part.data());
    from += part.size();
  }
  matrix.set_row_factor(row, factor);
  return from;
}

FileDescriptor OpenToRead(const std::filesystem::path& path) {
  return FileDescriptor(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK));
}

absl::StatusOr<Label> LabelIn(int file) {
  std::string start(kMaxLabelBytes, '\0');
  start.resize(std::max<ssize_t>(0, pread(file, start.data(), start.size(), 0)));
  ASSIGN_OR_RETURN(const Json object, ParseJsonObject(start.substr(0, start.find('\n'))));
  Label label;
  ASSIGN_OR_RETURN(label.model, GetMember<std::string>(object, "model"));
  ASSIGN_OR_RETURN(label.rounding, GetMember<std::string>(object, "rounding"));
  ASSIGN_OR_RETURN(label.fingerprint, GetMember<std::string>(object, "fingerprint"));
  return label;
}

absl::StatusOr<std::map<std::string, int64_t>> IndexIn(int file, int64_t size) {
  const int64_t end = size - kTrailerBytes;
  int64_t start = 0;
  if (!ReadAt(file, end, std::as_writable_bytes(std::span(&start, 1))) || start < 0 ||
      start > end || end - start > kMaxIndexBytes) {
    return Invalid("it has no index");
  }
  std::string text(end - start, '\0');
  if (!ReadAt(file, start, std::as_writable_bytes(std::span(text))))
    return Invalid("its index cannot be read");
  ASSIGN_OR_RETURN(const Json index, ParseJsonObject(text));
  std::map<std::string, int64_t> offsets;
  for (const auto& member : index.items()) {
    ASSIGN_OR_RETURN(const int64_t offset, GetMember<int64_t>(index, member.key()));
    if (offset < 0 || offset > start) return Invalid("its index points outside it");
    offsets[member.key()] = offset;
  }
  return offsets;
}

absl::Status WriteStatus(int error) {
  return error == 0 ? absl::OkStatus() : absl::ErrnoToStatus(error, "cannot write");
}

}  // namespace

std::string MatrixKey::Id() const {
  return absl::StrFormat("%s %s %dx%d", name, FormatName(format), rows, columns);
}

absl::StatusOr<Label> ReadLabel(const std::filesystem::path& path) {
  return LabelIn(OpenToRead(path).get());
}

absl::StatusOr<EntryReader> EntryReader::Open(const std::filesystem::path& path,
                                              const std::string& fingerprint) {
  EntryReader reader(OpenToRead(path), fingerprint);
  const int file = reader.file_.get();
  struct stat info = {};
  if (file < 0 || fstat(file, &info) != 0) return absl::NotFoundError("there is no entry");
  if (info.st_uid != geteuid() && info.st_uid != 0)
    return absl::PermissionDeniedError("it belongs to another user");
  const absl::StatusOr<Label> label = LabelIn(file);
  if (label.ok() && label->fingerprint != fingerprint) return absl::NotFoundError("it is stale");
  auto offsets = IndexIn(file, info.st_size);
  if (!label.ok() || !offsets.ok()) return absl::DataLossError("it is damaged");
  reader.offsets_ = *std::move(offsets);
  futimens(file, nullptr);  // A read-only cache evicts nothing, so failure does not matter.
  return reader;
}

absl::StatusOr<QuantMatrix> EntryReader::Read(const MatrixKey& key, ThreadPool& pool) const {
  const auto offset = offsets_.find(key.Id());
  if (offset == offsets_.end()) return absl::NotFoundError("it lacks " + key.name);
  const Bands bands(fingerprint_, key);
  QuantMatrix matrix(key.format, key.rows, key.columns);
  std::atomic<bool> is_intact = true;
  pool.ParallelFor(bands.count(), 1, [&](int64_t begin, int64_t end, int /*thread*/) {
    std::vector<std::byte> stored;
    for (int64_t band = begin; band < end; ++band) {
      stored.resize(bands.Size(band));
      const bool is_whole = ReadAt(file_.get(), offset->second + bands.Offset(band), stored);
      const std::byte* next = stored.data();
      for (int64_t row = bands.FirstRow(band); row < bands.FirstRow(band + 1); ++row)
        next = RestoreRow(next, row, matrix);
      const uint32_t crc = bands.Crc(band, stored);
      if (!is_whole || std::memcmp(next, &crc, kCrcBytes) != 0) is_intact = false;
    }
  });
  if (!is_intact) return absl::DataLossError("it is damaged");
  return matrix;
}

absl::StatusOr<EntryWriter> EntryWriter::Start(int file, const Label& label) {
  // A write past `ulimit -f` then fails as on a full disk, and does not end the process.
  signal(SIGXFSZ, SIG_IGN);
  EntryWriter writer(file, label.fingerprint);
  const OrderedJson fields = {
      {"model", label.model}, {"rounding", label.rounding}, {"fingerprint", label.fingerprint}};
  RETURN_IF_ERROR(writer.Append(ToJsonText(fields) + "\n"));
  return writer;
}

absl::Status EntryWriter::Write(const MatrixKey& key, const QuantMatrix& matrix, ThreadPool& pool) {
  DCHECK(matrix.format() == key.format && matrix.rows() == key.rows &&
         matrix.columns() == key.columns && matrix.input_map().empty());
  if (!offsets_.emplace(key.Id(), end_).second) return absl::OkStatus();
  const Bands bands(fingerprint_, key);
  std::atomic<int> error = 0;
  pool.ParallelFor(bands.count(), 1, [&](int64_t begin, int64_t end, int /*thread*/) {
    std::vector<std::byte> stored;
    for (int64_t band = begin; band < end; ++band) {
      stored.resize(bands.Size(band));
      std::byte* next = stored.data();
      for (int64_t row = bands.FirstRow(band); row < bands.FirstRow(band + 1); ++row)
        next = StoreRow(matrix, row, next);
      const uint32_t crc = bands.Crc(band, stored);
      std::memcpy(next, &crc, kCrcBytes);
      if (const int failure = WriteAt(file_, end_ + bands.Offset(band), stored)) error = failure;
    }
  });
  end_ += bands.bytes();
  return WriteStatus(error);
}

absl::Status EntryWriter::Finish() {
  const auto trailer = std::bit_cast<std::array<char, kTrailerBytes>>(end_);
  return Append(Json(offsets_).dump().append(trailer.begin(), trailer.end()));
}

absl::Status EntryWriter::Append(const std::string& text) {
  const int64_t offset = std::exchange(end_, end_ + std::ssize(text));
  return WriteStatus(WriteAt(file_, offset, std::as_bytes(std::span(text))));
}

}  // namespace bitsift::weight_cache
