#include "server/checkpoint/importers/native.h"

#include <cstring>
#include <nlohmann/json.hpp>

#include "absl/strings/ascii.h"
#include "absl/strings/strip.h"
#include "base/status.h"
#include "base/system/sha256.h"
#include "base/utf8.h"
#include "server/checkpoint/common/model_files.h"
#include "server/checkpoint/gguf/file_names.h"
#include "server/checkpoint/importers/module.h"
#include "server/checkpoint/importers/settings.h"

namespace bitsift::checkpoint {
namespace {

absl::StatusOr<StoredWeight> TakeNativeWeight(const Json& entry, ModuleTensors module) {
  ASSIGN_OR_RETURN(const std::string name, GetMember<std::string>(entry, "format"));
  ASSIGN_OR_RETURN(const QuantFormat format, ParseFormat(name));
  if (!IsQuantized(format.codec)) return Invalid("%s is not a quantized format", name);
  ASSIGN_OR_RETURN(const std::vector<int64_t> shape, GetList<int64_t>(entry, "shape"));
  const auto is_size = [](int64_t size) { return size >= 1 && size <= 2 * kWholeRow; };
  if (shape.size() < 2 || shape.size() > 3 || !std::ranges::all_of(shape, is_size)) {
    return Invalid("\"shape\" must be two or three sizes from 1 to %d", 2 * kWholeRow);
  }
  const int64_t rows = shape[0] * (shape.size() == 3 ? shape[1] : 1);
  const int64_t columns = shape.back();
  const int64_t row_bytes = CeilDiv(columns * InfoOf(format.codec).bits, 8);
  const int64_t groups = CeilDiv(columns, format.group_size);
  ASSIGN_OR_RETURN(const StoredTensor codes, module.Take("codes", {"U8"}, {rows, row_bytes}));
  ASSIGN_OR_RETURN(const StoredTensor scales, module.Take("scales", {"F16"}, {rows, groups}));
  ASSIGN_OR_RETURN(const StoredTensor factors, module.Take("row_factors", {"F32"}, {rows}));
  const auto import = [=](ThreadPool& /*pool*/) {
    QuantMatrix matrix(format, rows, columns);
    for (int64_t row = 0; row < rows; ++row) {
      std::memcpy(matrix.mutable_codes(row).data(), &codes.data[row * row_bytes], row_bytes);
      std::memcpy(matrix.mutable_scales(row).data(), &scales.data[row * groups * 2], groups * 2);
      matrix.set_row_factor(row, FloatAt(factors, row));
    }
    return matrix;
  };
  return StoredWeight{.type = FormatName(format),
                      .shape = shape,
                      .never_transposed = true,
                      .format = format,
                      .data = module.taken(),
                      .import = import};
}

absl::Status VerifyFile(const std::filesystem::path& folder, const std::string& name,
                        const Json& checksums) {
  const absl::StatusOr<std::string> expected = GetMember<std::string>(checksums, name);
  RETURN_IF_ERROR(WithContext(expected.status(), (folder / kConfigFile).string() + ": sha256"));
  ASSIGN_OR_RETURN(const std::string found, Sha256Of(folder / name));
  if (found == *expected) return absl::OkStatus();
  return absl::DataLossError(absl::StrFormat("%s is damaged: its SHA-256 is %s, but %s has %s",
                                             (folder / name).string(), found, kConfigFile,
                                             Quoted(*expected)));
}

// Of the text and not the bytes, since Git and editors change line ends, and add a last one.
absl::StatusOr<std::string> TextChecksum(const std::string& name, const std::string& bytes) {
  ASSIGN_OR_RETURN(std::string text, DecodeText(name, bytes));
  absl::StripTrailingAsciiWhitespace(&text);
  Sha256 hash;
  hash.Add(std::as_bytes(std::span(text)));
  return std::move(hash).Finish();
}

// The member "sha256" of the folder's settings. Nothing if the model is in another format.
absl::StatusOr<std::optional<Json>> ReadChecksums(const std::filesystem::path& model) {
  if (IsGgufPath(model)) return std::nullopt;
  ASSIGN_OR_RETURN(const Json config, ReadJsonObject(model / kConfigFile));
  ASSIGN_OR_RETURN(const QuantizationSettings settings, ReadQuantizationSettings(model, config));
  if (settings.method != kNativeMethod) return std::nullopt;
  return std::optional(settings.json->value("sha256", Json()));
}

}  // namespace

absl::Status CheckNativeVersion(const Json& settings) {
  ASSIGN_OR_RETURN(const int64_t version, GetMember<int64_t>(settings, "format_version"));
  if (version >= 1 && version <= kNativeVersion) return absl::OkStatus();
  return absl::UnimplementedError(absl::StrFormat(
      "the model has format version %d, and this bitsift reads up to %d: it needs a newer one",
      version, kNativeVersion));
}

absl::Status ImportNative(const Json& settings, StoredTensors& tensors, Checkpoint& checkpoint) {
  RETURN_IF_ERROR(CheckNativeVersion(settings));
  ASSIGN_OR_RETURN(const auto entries, GetObjects(settings, "tensors"));
  for (const auto& [name, entry] : entries) {
    absl::StatusOr<StoredWeight> weight =
        TakeNativeWeight(*entry, {std::string(absl::StripSuffix(name, ".weight")), tensors});
    RETURN_IF_ERROR(WithContext(weight.status(), "the tensor " + Quoted(name)));
    checkpoint.weights[name] = *std::move(weight);
  }
  return absl::OkStatus();
}

absl::Status VerifyChecksums(const std::filesystem::path& model, int threads) {
  ASSIGN_OR_RETURN(const std::optional<Json> checksums, ReadChecksums(model));
  if (!checksums) return absl::OkStatus();
  ASSIGN_OR_RETURN(const ShardIndex index, ReadShardIndex(model / kShardIndexFile));
  std::vector<std::pair<std::string, absl::Status>> shards;
  for (const auto& [name, tensors] : index) shards.emplace_back(name, absl::OkStatus());
  ThreadPool(threads).ParallelFor(
      std::ssize(shards), 1, [&](int64_t begin, int64_t end, int /*thread*/) {
        for (auto& [name, status] : std::span(shards).subspan(begin, end - begin))
          status = VerifyFile(model, name, *checksums);
      });
  for (const auto& [name, status] : shards) RETURN_IF_ERROR(status);
  return absl::OkStatus();
}

absl::StatusOr<std::map<std::string, std::string>> TokenizerChecksums(const TextFiles& files) {
  std::map<std::string, std::string> checksums;
  for (const char* name :
       {"tokenizer.json", "vocab.json", "merges.txt", "added_tokens.json", "tiktoken.model"}) {
    if (!files.contains(name)) continue;
    ASSIGN_OR_RETURN(checksums[name], TextChecksum(name, files.at(name)));
  }
  return checksums;
}

absl::Status VerifyTokenizer(const std::filesystem::path& model, const TextFiles& files) {
  ASSIGN_OR_RETURN(const std::optional<Json> checksums, ReadChecksums(model));
  if (!checksums || !checksums->is_object()) return absl::OkStatus();
  for (const auto& [name, expected] : checksums->items()) {
    if (name.ends_with(".safetensors")) continue;
    const auto file = files.find(name);
    if (file != files.end()) {
      const absl::StatusOr<std::string> found = TextChecksum(name, file->second);
      if (found.ok() && expected == *found) continue;
    }
    return absl::DataLossError(absl::StrFormat(
        "%s: %s is %s: restore it, or if you changed it on purpose, remove its checksum from "
        "\"sha256\" in %s",
        model.string(), Quoted(name), file == files.end() ? "missing" : "damaged or changed",
        kConfigFile));
  }
  return absl::OkStatus();
}

}  // namespace bitsift::checkpoint
