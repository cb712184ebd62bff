// The format that `bitsift quantize` writes, which docs/users/quantized-folder.md defines.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>

#include "absl/status/status.h"
#include "base/json.h"
#include "server/checkpoint/common/contents.h"
#include "server/checkpoint/safetensors/tensor_files.h"

namespace bitsift::checkpoint {

inline constexpr const char* kNativeMethod = "bitsift";  // its "quant_method"
inline constexpr int64_t kNativeVersion = 1;             // every earlier one must stay readable

// `settings` is config.json's "quantization_config".
absl::Status CheckNativeVersion(const Json& settings);

// Takes the quantized tensors out of `tensors`, and adds their weights to `checkpoint`.
absl::Status ImportNative(const Json& settings, StoredTensors& tensors, Checkpoint& checkpoint);

// DATA_LOSS if a file of weights is not as it was written. A model in another format passes.
absl::Status VerifyChecksums(const std::filesystem::path& model, int threads);

// A model's text files, by their names in its folder.
using TextFiles = std::map<std::string, std::string>;

// The checksums of those that define the tokenizer, by name. Settings and templates get none, so
// that users may edit them.
absl::StatusOr<std::map<std::string, std::string>> TokenizerChecksums(const TextFiles& files);

// DATA_LOSS if the folder `model` has the checksum of a tokenizer's file that is not among `files`,
// or differs there. A model in another format passes.
absl::Status VerifyTokenizer(const std::filesystem::path& model, const TextFiles& files);

}  // namespace bitsift::checkpoint
