#include "server/checkpoint/importers/declared_formats.h"

#include <fnmatch.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <numeric>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/status.h"
#include "server/checkpoint/common/model_files.h"
#include "server/checkpoint/importers/layout.h"
#include "server/checkpoint/importers/native.h"
#include "server/checkpoint/importers/settings.h"

namespace bitsift::checkpoint {
namespace {

// Targets that stand for a class of modules. The first two are compressed-tensors' own.
constexpr const char* kLinearClass = "Linear";
constexpr const char* kEmbeddingClass = "Embedding";
constexpr const char* kExpertClass = "Experts";

constexpr QuantFormat kDeclaredNvfp4 = {Codec::kFp4, 16, ScaleType::kE4m3};
constexpr QuantFormat kDeclaredMxfp4 = {Codec::kFp4, 32, ScaleType::kBf16};

QuantFormat DeclaredDtype(const Json& config, bool is_quantized) {
  for (const Json* part : {&config, FindMember(config, "text_config")}) {
    for (const char* key : {"dtype", "torch_dtype"}) {
      const std::string name = part ? GetMember<std::string>(*part, key).value_or("") : "";
      if (name == "bfloat16") return {Codec::kBf16};
      if (name == "float16") return {Codec::kF16};
      if (name == "float32") return {Codec::kF32};
    }
  }
  // Files from before `transformers` recorded the type are float32, and none of those is quantized.
  return {is_quantized ? Codec::kBf16 : Codec::kF32};
}

bool CountsNoMtpLayers(const Json& config) {
  const Json* text = FindMember(config, "text_config");
  const auto is_zero = [&](const char* key) {
    return GetMember<int64_t>(text != nullptr ? *text : config, key).value_or(1) == 0;
  };
  return is_zero("num_nextn_predict_layers") || is_zero("mtp_num_hidden_layers");
}

// As TakeScales has it, a scale for a whole row becomes the row's factor.
QuantFormat GroupedFormat(Codec codec, int64_t group_size, ScaleType scales,
                          bool symmetric = true) {
  return {codec, group_size, group_size == kWholeRow ? ScaleType::kF16 : scales,
          symmetric ? Shift::kNone : Shift::kZeroPoint};
}

ScaleType ScalesLike(QuantFormat plain) {
  if (plain.codec == Codec::kF32) return ScaleType::kF32;
  return plain.codec == Codec::kBf16 ? ScaleType::kBf16 : ScaleType::kF16;
}

// Of the whole model, or of an override in "dynamic" that may leave out what `base` has.
absl::StatusOr<QuantFormat> DeclaredGptq(const Json& own, const Json& base) {
  const auto where = [&](const char* key) -> const Json& {
    return FindMember(own, key) != nullptr ? own : base;
  };
  ASSIGN_OR_RETURN(const int64_t bits, GetMember<int64_t>(where("bits"), "bits"));
  ASSIGN_OR_RETURN(const int64_t group_size, GetGroupSize(where("group_size"), "group_size"));
  ASSIGN_OR_RETURN(const bool symmetric, GetMember<bool>(where("sym"), "sym", true));
  return GroupedFormat(IntegerCodec(static_cast<int>(bits)), group_size, ScaleType::kF16,
                       symmetric);
}

absl::StatusOr<QuantFormat> DeclaredAwq(const Json& settings) {
  ASSIGN_OR_RETURN(
      const int64_t group_size,
      GetGroupSize(settings, IsSet(settings, "q_group_size") ? "q_group_size" : "group_size"));
  return GroupedFormat(Codec::kInt4, group_size, ScaleType::kF16, /*symmetric=*/false);
}

// The size of a block is stored with each tensor, and `transformers` always makes it 64.
absl::StatusOr<QuantFormat> DeclaredBitsandbytes(const Json& settings) {
  ASSIGN_OR_RETURN(const std::string type,
                   GetChoice(settings, "bnb_4bit_quant_type", {"nf4", "fp4"}));
  return QuantFormat{type == "nf4" ? Codec::kNf4 : Codec::kBnbFp4, 64, ScaleType::kF32};
}

absl::StatusOr<QuantFormat> DeclaredFp8(const Json& settings) {
  ASSIGN_OR_RETURN(const std::vector<int64_t> block, GetBlockSize(settings, "weight_block_size"));
  return GroupedFormat(Codec::kFp8, block.empty() ? kWholeRow : block[1], ScaleType::kF32);
}

// From the "weights" of one of compressed-tensors' "config_groups".
absl::StatusOr<QuantFormat> DeclaredScheme(const Json& weights, ScaleType scales, bool is_packed) {
  ASSIGN_OR_RETURN(const int64_t bits, GetMember<int64_t>(weights, "num_bits", 8));
  ASSIGN_OR_RETURN(const bool symmetric, GetMember<bool>(weights, "symmetric", true));
  ASSIGN_OR_RETURN(const std::string type, GetChoice(weights, "type", {"int", "float"}));
  ASSIGN_OR_RETURN(const std::vector<int64_t> block, GetBlockSize(weights, "block_structure"));
  ASSIGN_OR_RETURN(int64_t group_size, GetGroupSize(weights, "group_size"));
  if (!block.empty()) group_size = block[1];
  if (type != "float")
    return GroupedFormat(IntegerCodec(is_packed ? static_cast<int>(bits) : 8), group_size, scales,
                         symmetric);
  if (bits == 4) return group_size == kDeclaredNvfp4.group_size ? kDeclaredNvfp4 : kDeclaredMxfp4;
  return GroupedFormat(Codec::kFp8, group_size, scales);
}

// Of the whole model, or of one of its "quantized_layers".
absl::StatusOr<QuantFormat> DeclaredAlgorithm(const Json& settings) {
  ASSIGN_OR_RETURN(std::string algorithm, GetMember<std::string>(settings, "quant_algo", ""));
  absl::AsciiStrToLower(&algorithm);
  if (algorithm.find("nvfp4") != std::string::npos) return kDeclaredNvfp4;
  if (algorithm != "w4a16_awq")
    return QuantFormat{algorithm.starts_with("w8") ? Codec::kInt8 : Codec::kFp8, kWholeRow};
  ASSIGN_OR_RETURN(const int64_t group_size, GetGroupSize(settings, "group_size"));
  return GroupedFormat(Codec::kInt4, group_size, ScaleType::kF32);
}

}  // namespace

absl::StatusOr<DeclaredFormats> DeclaredFormats::Read(const std::filesystem::path& folder) {
  ASSIGN_OR_RETURN(const Json config, ReadJsonObject(folder / kConfigFile));
  ASSIGN_OR_RETURN(const QuantizationSettings settings, ReadQuantizationSettings(folder, config));
  DeclaredFormats formats;
  formats.method_ = settings.method;
  formats.plain_ = DeclaredDtype(config, !settings.method.empty());
  // `bitsift quantize` leaves an MTP head out of the weights, but not out of config.json.
  formats.denies_mtp_head_ = formats.is_native() || CountsNoMtpLayers(config);
  RETURN_IF_ERROR(WithContext(formats.ReadMethod(*settings.json), settings.method + " settings"));
  return formats;
}

bool DeclaredFormats::is_native() const { return method_ == kNativeMethod; }

absl::Status DeclaredFormats::ReadMethod(const Json& settings) {
  if (method_.empty()) return absl::OkStatus();
  if (is_native()) return ReadNative(settings);
  for (const char* key : {"modules_to_not_convert", "ignored_layers", "exclude_modules", "ignore",
                          "llm_int8_skip_modules"}) {
    ASSIGN_OR_RETURN(const std::vector<std::string> targets, GetList<std::string>(settings, key));
    for (const std::string& target : targets) RETURN_IF_ERROR(Ignore(target));
  }
  if (method_ == "gptq") return ReadGptq(settings);
  if (method_ == "compressed-tensors") return ReadCompressedTensors(settings);
  if (method_ == "modelopt") return ReadModelOpt(settings);
  if (method_ == "mxfp4") return Declare(kExpertClass, kDeclaredMxfp4);
  ASSIGN_OR_RETURN(const QuantFormat format, method_ == "awq" ? DeclaredAwq(settings)
                                             : method_ == "bitsandbytes"
                                                 ? DeclaredBitsandbytes(settings)
                                                 : DeclaredFp8(settings));
  return Declare(kLinearClass, format);
}

absl::Status DeclaredFormats::ReadGptq(const Json& settings) {
  ASSIGN_OR_RETURN(const QuantFormat format, DeclaredGptq(settings, settings));
  RETURN_IF_ERROR(Declare(kLinearClass, format));
  if (IsSet(settings, "lm_head")) RETURN_IF_ERROR(Declare("lm_head", format));
  ASSIGN_OR_RETURN(const auto overrides, GetObjects(settings, "dynamic"));
  for (const auto& [pattern, own] : overrides) {
    ASSIGN_OR_RETURN(const QuantFormat other, DeclaredGptq(*own, settings));
    RETURN_IF_ERROR(pattern.starts_with("-:")
                        ? Ignore("re:" + pattern.substr(2))
                        : Declare("re:" + std::string(absl::StripPrefix(pattern, "+:")), other));
  }
  return absl::OkStatus();
}

absl::Status DeclaredFormats::ReadCompressedTensors(const Json& settings) {
  // llm-compressor lists every linear module that it has left alone.
  head_is_linear_ = IsSet(settings, "ignore");
  ASSIGN_OR_RETURN(const auto groups, GetObjects(settings, "config_groups"));
  for (const auto& [name, group] : groups) {
    const Json* weights = FindMember(*group, "weights");
    if (weights == nullptr) continue;
    ASSIGN_OR_RETURN(
        const std::string layout,
        GetMember<std::string>(IsSet(*group, "format") ? *group : settings, "format", ""));
    const bool is_packed = layout != "naive-quantized" && layout != "int-quantized";
    ASSIGN_OR_RETURN(const QuantFormat format,
                     DeclaredScheme(*weights, ScalesLike(plain_), is_packed));
    ASSIGN_OR_RETURN(const auto targets, GetList<std::string>(*group, "targets"));
    for (const std::string& target : targets) RETURN_IF_ERROR(Declare(target, format));
  }
  return absl::OkStatus();
}

absl::Status DeclaredFormats::ReadModelOpt(const Json& settings) {
  ASSIGN_OR_RETURN(auto layers, GetObjects(settings, "quantized_layers"));
  if (layers.empty()) layers = {{kLinearClass, &settings}};
  for (const auto& [name, layer] : layers) {
    ASSIGN_OR_RETURN(const QuantFormat format, DeclaredAlgorithm(*layer));
    RETURN_IF_ERROR(Declare(name, format));
  }
  return absl::OkStatus();
}

absl::Status DeclaredFormats::ReadNative(const Json& settings) {
  ASSIGN_OR_RETURN(const auto tensors, GetObjects(settings, "tensors"));
  for (const auto& [name, entry] : tensors) {
    ASSIGN_OR_RETURN(const std::string text, GetMember<std::string>(*entry, "format"));
    ASSIGN_OR_RETURN(const QuantFormat format, ParseFormat(text));
    RETURN_IF_ERROR(Declare(std::string(absl::StripSuffix(name, ".weight")), format));
  }
  return absl::OkStatus();
}

absl::Status DeclaredFormats::Declare(const std::string& target, QuantFormat format) {
  formats_.push_back(format);
  return targets_.Add(target, static_cast<int>(formats_.size() - 1));
}

absl::Status DeclaredFormats::Ignore(const std::string& target) {
  if (target.starts_with("re:")) return ignored_expressions_.Add(target, 0);
  if (target.find('*') == std::string::npos) {
    ignored_parts_.insert(target);
  } else {
    ignored_globs_.push_back(target + "*");
  }
  return absl::OkStatus();
}

absl::StatusOr<bool> DeclaredFormats::IsIgnored(const std::string& name) const {
  const std::vector<std::string> parts = absl::StrSplit(name, '.');
  for (auto first = parts.begin(); first != parts.end(); ++first) {
    for (auto last = first; last != parts.end(); ++last) {
      if (ignored_parts_.contains(absl::StrJoin(first, last + 1, "."))) return true;
    }
  }
  for (const std::string& glob : ignored_globs_) {
    if (fnmatch(glob.c_str(), name.c_str(), 0) == 0) return true;
  }
  ASSIGN_OR_RETURN(const std::optional<int> found, ignored_expressions_.Find(name, ""));
  return found.has_value();
}

absl::StatusOr<std::optional<DeclaredFormat>> DeclaredFormats::Of(
    std::span<const std::string> names, ModuleKind kind, int64_t columns) const {
  if (formats_.empty()) return std::nullopt;
  std::optional<int> found;
  for (const std::string& name : names) {
    ASSIGN_OR_RETURN(const bool ignored, IsIgnored(name));
    if (ignored) return std::nullopt;
    if (found) continue;
    ASSIGN_OR_RETURN(found, targets_.Find(name, ""));
  }
  const bool is_linear = kind == ModuleKind::kLinear || kind == ModuleKind::kExpert ||
                         (kind == ModuleKind::kHead && head_is_linear_);
  for (const auto& [name, applies] :
       {std::pair(kExpertClass, kind == ModuleKind::kExpert), std::pair(kLinearClass, is_linear),
        std::pair(kEmbeddingClass, kind == ModuleKind::kEmbedding)}) {
    if (found || !applies) continue;
    ASSIGN_OR_RETURN(found, targets_.Find(name, ""));
  }
  if (!found) return std::nullopt;
  QuantFormat format = formats_[*found];
  // Its blocks run on across rows.
  if (method_ == "bitsandbytes") format.group_size = std::gcd(format.group_size, columns);
  return DeclaredFormat{is_native() ? FormatName(format) : method_, format};
}

}  // namespace bitsift::checkpoint
