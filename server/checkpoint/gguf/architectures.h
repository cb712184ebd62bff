// llama.cpp's architectures as data: what each is called in Hugging Face's terms, and what
// llama.cpp's converter did to its weights. An architecture is one entry of the table in
// architectures.cc.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "server/checkpoint/gguf/metadata.h"

namespace bitsift::checkpoint {

// Tensors that are settings, not weights: the divisors of RoPE's frequencies in any context, in a
// short one and in a long one.
inline constexpr std::array<std::string_view, 3> kRopeTensors = {
    "rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight"};

// From the name of a GGUF key or tensor to its name in Hugging Face's files.
using GgufNameMap = std::map<std::string_view, std::string_view>;

struct GgufArchitecture;

// A tensor of a layer that holds several modules, one's rows after another's. In a tensor of
// experts, each expert's matrix is made that way.
struct GgufFusedTensor {
  struct Part {
    std::string_view module;  // the GGUF name that it would have alone
    int64_t rows;
  };
  // Gives the parts in order. The caller checks that their rows add up.
  using Splitter = absl::StatusOr<std::vector<Part>> (*)(const GgufFusedTensor&);

  const GgufMetadata& metadata;
  const GgufArchitecture& architecture;
  int64_t layer;
  int64_t rows;
};

struct GgufArchitecture {
  std::string_view name;  // general.architecture, which also starts its keys
  std::string_view model_type;
  // If not empty, these replace `model_type` for a file that has experts, or else a sliding window.
  std::string_view with_experts;
  std::string_view with_window;

  GgufNameMap sizes;           // integers that the file must give
  GgufNameMap optional_sizes;  // integers that it may leave out, or give as 0
  GgufNameMap numbers;         // optional floats
  GgufNameMap flags;           // optional bools
  std::string_view defaults;   // members of config.json, as JSON, that llama.cpp takes for granted
  // The members of config.json for RoPE's base (empty if there is no RoPE), and for the fraction of
  // a head that RoPE rotates.
  std::string_view rope_base = "rope_theta";
  std::string_view rotary_fraction = "partial_rotary_factor";
  // Where sliding-window and full attention alternate, every so many layers have full attention.
  int full_attention_period = 0;
  // The file lacks Gemma's query_pre_attn_scalar. It is hidden_size / heads in the model that has
  // this many layers, and the head size in the others.
  int layers_of_largest_gemma = 0;

  // Modules, to which ".weight" and ".bias" are added. The names in `layer_modules` come after
  // `layers` and the layer's number.
  GgufNameMap modules;
  std::string_view layers;
  GgufNameMap layer_modules;
  // Modules that hold all of a layer's experts. A module whose new name has %d is split into one
  // for each expert. Two modules with the same new name are joined, with each expert's gate first.
  GgufNameMap expert_modules;
  // Modules of a layer that are split, unless one of those two maps takes them whole. Each part is
  // then read as if the file had it alone.
  std::map<std::string_view, GgufFusedTensor::Splitter> fused_modules;

  bool permutes_qk = false;   // q and k have each head's halves interleaved, for RoPE
  bool regroups_qkv = false;  // all heads' q, then k, then v; Hugging Face goes head by head
  bool adds_one_to_norms = false;
};

// An architecture that we cannot run is UNIMPLEMENTED.
absl::StatusOr<const GgufArchitecture*> FindGgufArchitecture(const GgufMetadata& metadata);

// The head size, which must be the same for keys and values. At least 1.
absl::StatusOr<int64_t> ReadHeadSize(const GgufMetadata& metadata,
                                     const GgufArchitecture& architecture);

}  // namespace bitsift::checkpoint
