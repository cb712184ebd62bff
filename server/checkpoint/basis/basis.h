// Whether a model's matrices are in the basis of the model that it was made from, and if they are
// not, the map into theirs. docs/users/quantized-folder.md defines the stored form.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "base/json.h"

namespace bitsift::checkpoint {

// One change to a vector that lies along an axis of a matrix.
struct BasisStep {
  enum class Kind {
    kScale,     // multiplies each channel by its entry of `values`
    kRotate,    // multiplies blocks of `size` channels by the rotation of that size and `seed`
    kKeep,      // drops all channels but `indexes`
    kFoldBias,  // changes no channel: the matrix times `values`, a norm's bias, went into its bias
  };

  Kind kind = Kind::kScale;
  std::vector<float> values;
  std::vector<int64_t> indexes;  // ascending. For kRotate, the blocks that turn; empty: all
  int64_t size = 0;
  uint64_t seed = 0;
};

// In the order in which they apply. Many matrices share a step, such as all experts of a layer.
using BasisSteps = std::vector<std::shared_ptr<const BasisStep>>;

// For a matrix with a row for each output.
struct MatrixBasis {
  int64_t rows = 0;  // of the original
  int64_t columns = 0;
  BasisSteps outputs;  // for each column, and for the bias
  BasisSteps inputs;   // for each row
};

struct TensorBasis {
  // The tensor's name in the original model. Empty for the head mixer, which starts as an identity.
  std::string original;
  std::vector<MatrixBasis> matrices;  // one, or one for each expert in a stack
};

using TensorBases = std::map<std::string, TensorBasis>;  // by the names in the quantized model

enum class BasisKind { kOriginal, kRecorded, kUnrecorded };

// "original", "recorded" or "unrecorded".
const char* BasisKindName(BasisKind kind);

struct ModelBasis {
  BasisKind kind = BasisKind::kOriginal;
  TensorBases tensors;  // every matrix if the kind is kRecorded, and otherwise none
};

// `model` is a folder or a GGUF file. A record that differs from its checksum is DATA_LOSS.
absl::StatusOr<ModelBasis> ReadBasis(const std::filesystem::path& model);

// The key of a shard's record in its safetensors metadata, and of BasisSettings in config.json.
inline constexpr const char* kBasisKey = "bitsift_basis";

std::string FormatBasisRecord(const TensorBases& tensors);
// Checks that each step fits the number of channels that the steps before it leave.
absl::StatusOr<TensorBases> ParseBasisRecord(std::string_view text);

std::string BasisRecordChecksum(std::string_view record);
// Marks a model's basis as changed. With no checksums of records, the change is unrecorded.
Json BasisSettings(const std::vector<std::string>& checksums);

// Whether a recipe, as `bitsift quantize` stores it, rotates, rescales, prunes or drops layers.
absl::StatusOr<bool> ChangesBasis(const Json& recipe);

}  // namespace bitsift::checkpoint
