// The files of a model folder, by the names that transformers gives them.
#pragma once

#include <array>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace bitsift::checkpoint {

inline constexpr const char* kConfigFile = "config.json";
inline constexpr const char* kWeightsFile = "model.safetensors";
inline constexpr const char* kShardIndexFile = "model.safetensors.index.json";
inline constexpr std::array kPickleFiles = {"pytorch_model.bin", "pytorch_model.bin.index.json"};
// Where some quantizers keep their settings, in place of config.json's "quantization_config".
inline constexpr std::array kQuantizationFiles = {"quantize_config.json", "quant_config.json",
                                                  "hf_quant_config.json"};

// The names of the tensors in each shard, by the shard's file name.
using ShardIndex = std::map<std::string, std::vector<std::string>>;

// Every shard in the result is a plain name, so it lies in the index's folder. Links are not
// resolved to check this, because a snapshot in the hub cache is made of links that lead out of it.
absl::StatusOr<ShardIndex> ReadShardIndex(const std::filesystem::path& path);

// Whether `name` is a single path component: not empty, "." or "..", and with no slash or control
// character.
bool IsPlainName(std::string_view name);

// Whether `path` is one or more plain names, with slashes between them.
bool IsPlainPath(std::string_view path);

// The names in a folder; none if it cannot be read.
std::vector<std::string> ListFolder(const std::filesystem::path& folder);

// Of a folder's files, the only one that holds a whole model as safetensors, whatever its name:
// AutoGPTQ writes gptq_model-4bit-128g.safetensors.
std::optional<std::string> FindLoneWeights(const std::vector<std::string>& files);

// Whether anything has this name, even a dangling link.
bool HasEntry(const std::filesystem::path& path);

// The refusal of a model whose only weights are in `file`, one of kPickleFiles.
absl::Status PickleError(const std::string& model, const char* file);

// Text from a file or a server, made fit for a message: quoted, escaped and short.
std::string Quoted(std::string_view text);

}  // namespace bitsift::checkpoint
