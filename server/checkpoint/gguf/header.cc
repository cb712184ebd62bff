#include "server/checkpoint/gguf/header.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "base/status.h"
#include "server/checkpoint/common/model_files.h"

namespace bitsift::checkpoint {
namespace {

// These limits are far above any model's needs. They bound a header's memory, and keep sums of
// sizes from overflowing.
constexpr uint64_t kMaxEntries = 1 << 16;
constexpr uint64_t kMaxArrayItems = 1 << 24;
constexpr uint64_t kMaxTensorWeights = uint64_t{1} << 40;
constexpr uint32_t kMaxRank = 4;
constexpr int64_t kMaxAlignment = 1 << 30;

class Reader {
 public:
  explicit Reader(std::string_view file) : file_(file) {}

  size_t position() const { return position_; }
  std::string_view Since(size_t start) const { return file_.substr(start, position_ - start); }

  absl::StatusOr<std::string_view> Bytes(uint64_t count) {
    if (count > file_.size() - position_) {
      return absl::DataLossError(absl::StrFormat(
          "the file is cut off or damaged: its header needs %d bytes at byte %d, of %d", count,
          position_, file_.size()));
    }
    position_ += count;
    return Since(position_ - count);
  }

  template <typename T>
  absl::StatusOr<T> Number() {
    ASSIGN_OR_RETURN(const std::string_view bytes, Bytes(sizeof(T)));
    T number;
    std::memcpy(&number, bytes.data(), bytes.size());
    return number;
  }

  absl::StatusOr<std::string_view> String() {
    ASSIGN_OR_RETURN(const uint64_t size, Number<uint64_t>());
    return Bytes(size);
  }

  absl::StatusOr<uint64_t> Count(const char* what, uint64_t most) {
    ASSIGN_OR_RETURN(const uint64_t count, Number<uint64_t>());
    if (count > most) return Invalid("expected at most %d %s, got %d", most, what, count);
    return count;
  }

 private:
  std::string_view file_;
  size_t position_ = 0;
};

absl::Status CheckKind(std::string_view start) {
  if (start.starts_with("version https://git-lfs")) {
    return Invalid("this is a Git LFS pointer, not the weights: run `git lfs pull`");
  }
  const std::string_view magic = start.substr(0, kGgufMagic.size());
  if (magic == "lmgg" || magic == "fmgg" || magic == "tjgg") {
    return Invalid("this is a GGML file, of the format before GGUF: convert the model again");
  }
  if (!kGgufMagic.starts_with(magic)) {
    return Invalid("this is not a GGUF file: it starts with %s", Quoted(start.substr(0, 16)));
  }
  return absl::OkStatus();
}

absl::Status CheckVersion(uint32_t version) {
  if (version == 2 || version == 3) return absl::OkStatus();
  if (version != 0 && (version & 0xFFFFFF) == 0) {
    return absl::UnimplementedError("the file is big-endian: use a little-endian copy");
  }
  return absl::UnimplementedError(
      absl::StrFormat("GGUF version %d is not supported: expected 2 or 3", version));
}

absl::StatusOr<GgufValue> ReadValue(Reader& reader) {
  GgufValue value;
  ASSIGN_OR_RETURN(value.type, reader.Number<GgufValueType>());
  if (value.type == GgufValueType::kArray) {
    value.is_array = true;
    ASSIGN_OR_RETURN(value.type, reader.Number<GgufValueType>());
    ASSIGN_OR_RETURN(value.count, reader.Count("items", kMaxArrayItems));
  }
  const size_t start = reader.position();
  if (value.type == GgufValueType::kString) {
    for (uint64_t i = 0; i < value.count; ++i) RETURN_IF_ERROR(reader.String().status());
  } else if (SizeOf(value.type) > 0) {
    RETURN_IF_ERROR(reader.Bytes(value.count * SizeOf(value.type)).status());
  } else {
    return Invalid("expected numbers, bools or strings, got the type %d",
                   static_cast<uint32_t>(value.type));
  }
  value.items = reader.Since(start);
  return value;
}

absl::StatusOr<GgufMetadata> ReadMetadata(Reader& reader, uint64_t count) {
  GgufMetadata metadata;
  for (uint64_t i = 0; i < count; ++i) {
    ASSIGN_OR_RETURN(const std::string_view key, reader.String());
    const absl::StatusOr<GgufValue> value = ReadValue(reader);
    if (!value.ok()) return WithContext(value.status(), "the key " + Quoted(key));
    if (!metadata.Add(key, *value)) return Invalid("the key %s is there twice", Quoted(key));
  }
  return metadata;
}

// Reads the part of a tensor's description after its name.
absl::Status ReadTensor(Reader& reader, GgufTensor& tensor) {
  ASSIGN_OR_RETURN(const uint32_t rank, reader.Number<uint32_t>());
  if (rank < 1 || rank > kMaxRank) {
    return Invalid("expected 1 to %d dimensions, got %d", kMaxRank, rank);
  }
  uint64_t weights = 1;
  for (uint32_t i = 0; i < rank; ++i) {
    ASSIGN_OR_RETURN(const uint64_t size, reader.Number<uint64_t>());
    if (size < 1 || size > kMaxTensorWeights / weights) {
      return Invalid("a dimension of %d makes it empty or too large", size);
    }
    weights *= size;
    tensor.shape.insert(tensor.shape.begin(), static_cast<int64_t>(size));
  }
  ASSIGN_OR_RETURN(const uint32_t type, reader.Number<uint32_t>());
  ASSIGN_OR_RETURN(tensor.type, FindGgmlType(type));
  if (tensor.shape.back() % tensor.type->weights != 0) {
    return Invalid("a row of %d weights is no whole number of %s blocks of %d", tensor.shape.back(),
                   tensor.type->name, tensor.type->weights);
  }
  tensor.bytes = tensor.type->BytesOf(static_cast<int64_t>(weights));
  ASSIGN_OR_RETURN(tensor.offset, reader.Number<int64_t>());
  return absl::OkStatus();
}

// The last of `tensors` must start at `expected`, where the one before it ends.
absl::Status CheckOffset(const std::vector<GgufTensor>& tensors, int64_t expected) {
  const int64_t offset = tensors.back().offset;
  if (offset == expected) return absl::OkStatus();
  // Only its size tells the fork's type from llama.cpp's, which has the same number.
  if (tensors.size() > 1 && tensors.end()[-2].type->name == "Q2_0" && offset < expected) {
    return absl::UnimplementedError(
        "the Q2_0 tensor before it is too short for groups of 64: the Q2_0 with groups of 128, of "
        "a fork of llama.cpp, is not supported");
  }
  return Invalid("expected its data at offset %d, got %d", expected, offset);
}

}  // namespace

absl::StatusOr<GgufHeader> ParseGgufHeader(std::string_view start) {
  RETURN_IF_ERROR(CheckKind(start));
  Reader reader(start);
  RETURN_IF_ERROR(reader.Bytes(kGgufMagic.size()).status());
  ASSIGN_OR_RETURN(const uint32_t version, reader.Number<uint32_t>());
  RETURN_IF_ERROR(CheckVersion(version));
  ASSIGN_OR_RETURN(const uint64_t tensors, reader.Count("tensors", kMaxEntries));
  ASSIGN_OR_RETURN(const uint64_t keys, reader.Count("keys", kMaxEntries));

  GgufHeader header;
  ASSIGN_OR_RETURN(header.metadata, ReadMetadata(reader, keys));
  ASSIGN_OR_RETURN(const int64_t alignment, header.metadata.Get<int64_t>("general.alignment", 32));
  if (alignment < 1 || alignment > kMaxAlignment || !std::has_single_bit<uint64_t>(alignment)) {
    return Invalid("\"general.alignment\" must be a power of two, but is %d", alignment);
  }
  const auto align = [alignment](int64_t size) { return (size + alignment - 1) & -alignment; };

  for (int64_t offset = 0; header.tensors.size() < tensors;) {
    GgufTensor& tensor = header.tensors.emplace_back();
    ASSIGN_OR_RETURN(tensor.name, reader.String());
    absl::Status status = ReadTensor(reader, tensor);
    if (status.ok()) status = CheckOffset(header.tensors, offset);
    if (!status.ok()) return WithContext(status, "the tensor " + Quoted(tensor.name));
    offset += align(tensor.bytes);
  }
  const int64_t data_start = align(static_cast<int64_t>(reader.position()));
  for (GgufTensor& tensor : header.tensors) tensor.offset += data_start;
  return header;
}

}  // namespace bitsift::checkpoint
