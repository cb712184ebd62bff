// llama.cpp's architectures as data: what each is called in Hugging Face's terms, and what
// llama.cpp's converter did to its weights. Each lineage has one file in this folder.
#pragma once

#include <cstdint>
#include <map>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "base/json.h"
#include "server/checkpoint/gguf/metadata.h"

namespace bitsift::checkpoint {

class GgufSettings;

// From the name of a GGUF key or tensor to its name in Hugging Face's files.
using GgufNameMap = std::map<std::string_view, std::string_view>;

// Adds members to config.json that are more than a copy of one key.
using GgufConfigStep = absl::Status (*)(GgufSettings& settings, Json& config);

// A tensor of a layer that holds several modules, one's rows after another's. In a tensor of
// experts, each expert's matrix is made that way.
struct GgufFusedTensor {
  struct Part {
    std::string_view module;  // the GGUF name that it would have alone
    int64_t rows;
  };
  using Parts = std::vector<Part>;
  // Gives the parts in order. The caller checks that their rows add up.
  using Splitter = absl::StatusOr<Parts> (*)(const GgufFusedTensor&);

  const Json& config;
  int64_t layer;  // one that `config` has, or the next, which is an MTP head's
  int64_t rows;
};

// A tensor that takes more than a new name for its module.
struct GgufSpecialTensor {
  enum class Form {
    kVector,       // whatever its dimensions in the file
    kNegatedExp,   // a vector whose values x are stored as -exp(x)
    kMatrix,       // which is stored as a vector if it has one row
    kConvolution,  // [channels][1][taps], stored as a matrix
    kAlternating,  // of two matrices with one new name, a value of each in turn
    kSetting,      // no weight: a GgufConfigStep reads it
  };

  std::string_view name;  // with any ".weight" or ".bias"
  Form form = Form::kVector;
};

struct GgufArchitecture {
  std::string_view name;        // general.architecture, which also starts its keys
  std::string_view model_type;  // unless a step chooses it
  std::string_view layer_count = "num_hidden_layers";  // its member of config.json

  // A size may be a list, if all the layers that do not have 0 have the same value.
  GgufNameMap sizes;           // integers that the file must give
  GgufNameMap optional_sizes;  // integers that it may leave out, or give as 0
  GgufNameMap numbers;         // optional floats
  GgufNameMap flags;           // optional bools
  GgufNameMap tensor_flags;    // bools that say whether any layer has a tensor of that name
  // Members of config.json, as JSON, that hold unless the file says otherwise.
  std::string_view defaults = "{}";
  std::vector<GgufConfigStep> steps;           // in order, after the keys above are copied
  std::map<std::string_view, double> fixed;    // keys that may have only this value
  std::vector<std::string_view> ignored_keys;  // that change nothing for text, or repeat others
  // The members of config.json for RoPE's base, and for the fraction of a head that RoPE rotates.
  std::string_view rope_base = "rope_theta";
  std::string_view rotary_fraction = "partial_rotary_factor";

  // Modules, to which ".weight" and ".bias" are added. The names in `layer_modules` come after
  // `layers` and the layer's number.
  GgufNameMap modules;
  std::string_view layers;
  GgufNameMap layer_modules;
  // Modules of a layer with a matrix for each expert or head. One whose new name has %d is split.
  // Two modules with the same new name are joined, with each expert's gate first.
  GgufNameMap stacked_modules;
  // Modules of a layer that are split, unless one of those two maps takes them whole. Each part is
  // then read as if the file had it alone.
  std::map<std::string_view, GgufFusedTensor::Splitter> fused_modules;
  // By their whole names, after any layer's prefix. They come before all of the above.
  std::map<std::string_view, GgufSpecialTensor> special_tensors;
  // The modules that an MTP head has beside those of its layer. Both kinds are named as a layer's
  // are, unless there is an `mtp_prefix`: the first then follow that, and the second its
  // "layers.0".
  GgufNameMap mtp_modules;
  std::string_view mtp_prefix;

  bool permutes_qk = false;        // q and k have each head's halves interleaved, for RoPE
  bool regroups_qkv = false;       // all heads' q, then k, then v; Hugging Face goes head by head
  bool adds_one_to_norms = false;  // but for those in `special_tensors`
};

std::vector<GgufArchitecture> DeepSeekArchitectures();
std::vector<GgufArchitecture> GemmaArchitectures();
std::vector<GgufArchitecture> GptArchitectures();
std::vector<GgufArchitecture> GraniteArchitectures();
std::vector<GgufArchitecture> LfmArchitectures();
std::vector<GgufArchitecture> LlamaArchitectures();
std::vector<GgufArchitecture> MuseArchitectures();
std::vector<GgufArchitecture> NemotronArchitectures();
std::vector<GgufArchitecture> OlmoArchitectures();
std::vector<GgufArchitecture> QwenArchitectures();

// An architecture that we cannot run is UNIMPLEMENTED.
absl::StatusOr<const GgufArchitecture*> FindGgufArchitecture(const GgufMetadata& metadata);

}  // namespace bitsift::checkpoint
