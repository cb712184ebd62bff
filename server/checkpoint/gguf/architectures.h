// llama.cpp's architectures as data: what each is called in Hugging Face's terms, and what the
// converter did to it. An architecture is one entry of the table in architectures.cc.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <string_view>

#include "absl/status/statusor.h"
#include "server/checkpoint/gguf/metadata.h"

namespace bitsift {

// Tensors that are settings, not weights: the divisors of RoPE's frequencies in any context, in a
// short one and in a long one.
inline constexpr std::array<std::string_view, 3> kRopeTensors = {
    "rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight"};

// From a name in the file to Hugging Face's.
using GgufNameMap = std::map<std::string_view, std::string_view>;

struct GgufArchitecture {
  std::string_view name;  // general.architecture, which also starts its keys
  std::string_view model_type;
  // The model_type of a file that has experts, or else a sliding window, where that is another.
  std::string_view with_experts;
  std::string_view with_window;

  GgufNameMap sizes;           // whole numbers that the file must give
  GgufNameMap optional_sizes;  // and those that it may leave out, or give as 0
  GgufNameMap numbers;         // may be left out too
  GgufNameMap flags;           // likewise
  std::string_view defaults;   // members of config.json, as JSON, that llama.cpp takes for granted
  // The members for RoPE's base, which is empty if there is no RoPE, and for the share that turns.
  std::string_view rope_base = "rope_theta";
  std::string_view rotary_fraction = "partial_rotary_factor";
  // Where layers with and without a window alternate, every so many have none.
  int full_attention_period = 0;
  // The file does not say how Gemma scales its queries. The size that has this many layers does so
  // by hidden_size / heads, and the others by the head's size.
  int layers_of_largest_gemma = 0;

  // Modules, to which ".weight" and ".bias" are added. A layer's come after `layers` and a number.
  GgufNameMap modules;
  std::string_view layers;
  GgufNameMap layer_modules;
  // Modules that hold all of a layer's experts. One whose new name has %d becomes one for each
  // expert; two that have the same new name are joined, with each expert's gate first.
  GgufNameMap expert_modules;

  bool permutes_qk = false;   // q and k have the two halves of each head interleaved
  bool regroups_qkv = false;  // all heads' q, then k, then v; Hugging Face goes head by head
  bool adds_one_to_norms = false;
};

// An architecture that we cannot run is UNIMPLEMENTED.
absl::StatusOr<const GgufArchitecture*> FindGgufArchitecture(const GgufMetadata& metadata);

// Of an attention head's keys and values, which must agree. At least 1.
absl::StatusOr<int64_t> ReadHeadSize(const GgufMetadata& metadata,
                                     const GgufArchitecture& architecture);

}  // namespace bitsift
