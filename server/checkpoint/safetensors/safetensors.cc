#include "server/checkpoint/safetensors/safetensors.h"

#include <algorithm>
#include <cstring>
#include <limits>
#include <nlohmann/json.hpp>
#include <string_view>
#include <tuple>
#include <utility>

#include "absl/strings/str_join.h"
#include "base/json.h"
#include "base/status.h"
#include "server/checkpoint/common/model_files.h"

namespace bitsift::checkpoint {
namespace {

constexpr size_t kLengthBytes = sizeof(uint64_t);
constexpr uint64_t kMaxHeaderBytes = 100'000'000;

constexpr std::pair<std::string_view, int> kDtypeBits[] = {
    {"F4", 4},          {"F6_E2M3", 6}, {"F6_E3M2", 6}, {"BOOL", 8},    {"U8", 8},
    {"I8", 8},          {"F8_E4M3", 8}, {"F8_E5M2", 8}, {"F8_E8M0", 8}, {"F8_E4M3FNUZ", 8},
    {"F8_E5M2FNUZ", 8}, {"U16", 16},    {"I16", 16},    {"F16", 16},    {"BF16", 16},
    {"U32", 32},        {"I32", 32},    {"F32", 32},    {"U64", 64},    {"I64", 64},
    {"F64", 64},        {"C64", 64},
};

// How other files that turn up under a checkpoint's name begin. Read as a header length, each is
// far too large.
constexpr std::pair<std::string_view, const char*> kOtherFormats[] = {
    {"version https://git-lfs", "a Git LFS pointer, not the weights: run `git lfs pull`"},
    {"PK\x03\x04", "a zip archive, such as a PyTorch pickle, not safetensors"},
    {"GGUF", "a GGUF file, not safetensors"},
    {"<", "a web page, not safetensors: download the file again"},
};

// A tensor in the header. Its offsets count from the end of the header.
struct Entry {
  std::string name;
  StoredTensor tensor;
  int64_t begin = 0;
  int64_t end = 0;
};

absl::Status CutOff(uint64_t expected, uint64_t actual) {
  return absl::DataLossError(absl::StrFormat(
      "the file is cut off: expected at least %d bytes, got %d; download or copy it again",
      expected, actual));
}

absl::StatusOr<std::string_view> FindHeader(std::string_view file) {
  if (file.size() < kLengthBytes) return CutOff(kLengthBytes, file.size());
  uint64_t length = 0;
  std::memcpy(&length, file.data(), kLengthBytes);
  if (length > kMaxHeaderBytes) {
    for (const auto& [start, description] : kOtherFormats) {
      if (file.starts_with(start)) return Invalid("this is %s", description);
    }
    return Invalid("not a safetensors file: its header would have %d bytes, and the limit is %d",
                   length, kMaxHeaderBytes);
  }
  if (length > file.size() - kLengthBytes) return CutOff(kLengthBytes + length, file.size());
  const std::string_view header = file.substr(kLengthBytes, length);
  if (!header.starts_with('{')) return Invalid("not a safetensors file: it has no JSON header");
  return header;
}

absl::StatusOr<std::vector<int64_t>> GetSizes(const Json& object, const char* key) {
  const auto is_size = [](const Json& value) {
    return value.is_number_unsigned() &&
           std::cmp_less_equal(value.get<uint64_t>(), std::numeric_limits<int64_t>::max());
  };
  const Json* list = FindMember(object, key);
  if (list == nullptr) return Invalid("\"%s\" is missing", key);
  if (!list->is_array() || !std::all_of(list->begin(), list->end(), is_size)) {
    return Invalid("\"%s\" must be a list of sizes, got %.60s", key, list->dump());
  }
  return list->get<std::vector<int64_t>>();
}

absl::StatusOr<int64_t> CountBytes(const StoredTensor& tensor) {
  const auto* dtype = std::ranges::find_if(
      kDtypeBits, [&tensor](const auto& known) { return known.first == tensor.dtype; });
  if (dtype == std::end(kDtypeBits)) return Invalid("unknown dtype %s", Quoted(tensor.dtype));
  int64_t bits = dtype->second;
  for (const int64_t size : tensor.shape) {
    if (__builtin_mul_overflow(bits, size, &bits)) {
      return Invalid("the size of shape [%.100s] overflows", absl::StrJoin(tensor.shape, ", "));
    }
  }
  if (bits % 8 != 0) return Invalid("its %d bits are no whole number of bytes", bits);
  return bits / 8;
}

absl::StatusOr<Entry> ParseEntry(const std::string& name, const Json& json) {
  StoredTensor tensor;
  ASSIGN_OR_RETURN(tensor.dtype, GetMember<std::string>(json, "dtype"));
  ASSIGN_OR_RETURN(tensor.shape, GetSizes(json, "shape"));
  ASSIGN_OR_RETURN(const int64_t bytes, CountBytes(tensor));
  ASSIGN_OR_RETURN(const std::vector<int64_t> offsets, GetSizes(json, "data_offsets"));
  if (offsets.size() != 2 || offsets[1] - offsets[0] != bytes) {
    return Invalid("%s [%.100s] takes %d bytes, but \"data_offsets\" is [%.100s]", tensor.dtype,
                   absl::StrJoin(tensor.shape, ", "), bytes, absl::StrJoin(offsets, ", "));
  }
  return Entry{.name = name, .tensor = std::move(tensor), .begin = offsets[0], .end = offsets[1]};
}

// The header's tensors, in the order of their data.
absl::StatusOr<std::vector<Entry>> ParseHeader(std::string_view header) {
  const absl::StatusOr<Json> json = ParseJsonObject(header);
  RETURN_IF_ERROR(WithContext(json.status(), "header"));
  std::vector<Entry> entries;
  for (const auto& [name, value] : json->items()) {
    if (name == "__metadata__") continue;
    absl::StatusOr<Entry> entry = ParseEntry(name, value);
    if (!entry.ok()) return WithContext(entry.status(), "tensor " + Quoted(name));
    entries.push_back(*std::move(entry));
  }
  std::ranges::sort(entries, {}, [](const Entry& e) { return std::tie(e.begin, e.end); });
  return entries;
}

// The tensors must fill the file from `data_start` on. This also catches two tensors of one name,
// since the one that the JSON parser drops leaves a gap.
absl::Status CheckLayout(const std::vector<Entry>& entries, uint64_t data_start,
                         uint64_t file_size) {
  int64_t end = 0;
  for (const Entry& entry : entries) {
    if (entry.begin != end) {
      return Invalid("tensor %s %s: expected it to start at offset %d, got %d", Quoted(entry.name),
                     entry.begin < end ? "overlaps another" : "follows a gap", end, entry.begin);
    }
    end = entry.end;
  }
  const uint64_t expected = data_start + end;
  if (file_size < expected) return CutOff(expected, file_size);
  if (file_size > expected) return Invalid("%d bytes follow the last tensor", file_size - expected);
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::map<std::string, StoredTensor>> ParseSafetensors(
    std::span<const std::byte> file) {
  ASSIGN_OR_RETURN(const std::string_view header,
                   FindHeader({reinterpret_cast<const char*>(file.data()), file.size()}));
  ASSIGN_OR_RETURN(std::vector<Entry> entries, ParseHeader(header));
  const size_t data_start = kLengthBytes + header.size();
  RETURN_IF_ERROR(CheckLayout(entries, data_start, file.size()));
  std::map<std::string, StoredTensor> tensors;
  for (Entry& entry : entries) {
    entry.tensor.data = file.subspan(data_start + entry.begin, entry.end - entry.begin);
    tensors.emplace(std::move(entry.name), std::move(entry.tensor));
  }
  return tensors;
}

absl::StatusOr<std::string> ParseSafetensorsMetadata(std::span<const std::byte> file,
                                                     const std::string& key) {
  ASSIGN_OR_RETURN(const std::string_view header,
                   FindHeader({reinterpret_cast<const char*>(file.data()), file.size()}));
  ASSIGN_OR_RETURN(const Json json, ParseJsonObject(header));
  const Json* metadata = FindMember(json, "__metadata__");
  if (metadata == nullptr) return std::string();
  return GetMember<std::string>(*metadata, key, "");
}

}  // namespace bitsift::checkpoint
