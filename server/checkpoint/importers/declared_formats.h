// The formats in which a model's settings say that its weights are stored. The importers go by the
// tensors themselves, so this is for estimates where there are none.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/json.h"
#include "kernels/quant/codec.h"
#include "server/checkpoint/importers/targets.h"

namespace bitsift::checkpoint {

// Tools quantize the first two unless they are told not to, and the others only when told to.
enum class ModuleKind { kLinear, kExpert, kEmbedding, kHead, kOther };

struct DeclaredFormat {
  std::string type;  // for people
  QuantFormat format;
};

class DeclaredFormats {
 public:
  // The folder's settings must have passed CheckQuantization.
  static absl::StatusOr<DeclaredFormats> Read(const std::filesystem::path& folder);

  // Of the weights that are not quantized.
  QuantFormat plain() const { return plain_; }
  bool is_native() const;
  // Whether the weights lack an MTP head, even if their family has one.
  bool denies_mtp_head() const { return denies_mtp_head_; }

  // Of a module that may go by any of `names`. Nothing if it is not quantized.
  absl::StatusOr<std::optional<DeclaredFormat>> Of(std::span<const std::string> names,
                                                   ModuleKind kind, int64_t columns) const;

 private:
  absl::Status ReadMethod(const Json& settings);
  absl::Status ReadGptq(const Json& settings);
  absl::Status ReadCompressedTensors(const Json& settings);
  absl::Status ReadModelOpt(const Json& settings);
  absl::Status ReadNative(const Json& settings);
  // Both take a target as TargetMatcher does. Ignore also takes a part of a name, or a glob.
  absl::Status Declare(const std::string& target, QuantFormat format);
  absl::Status Ignore(const std::string& target);
  absl::StatusOr<bool> IsIgnored(const std::string& name) const;

  std::string method_;
  QuantFormat plain_;
  bool denies_mtp_head_ = false;
  bool head_is_linear_ = false;
  std::vector<QuantFormat> formats_;
  TargetMatcher targets_;  // to indexes into `formats_`
  std::set<std::string> ignored_parts_;
  std::vector<std::string> ignored_globs_;
  TargetMatcher ignored_expressions_;
};

}  // namespace bitsift::checkpoint
