#include "server/checkpoint/common/missing_families.h"

#include <array>

#include "absl/strings/str_format.h"
#include "server/checkpoint/common/model_files.h"

namespace bitsift::checkpoint {
namespace {

struct MissingFamily {
  std::string_view type_prefix;
  std::string_view gguf_prefix;
  std::string_view needs;
};

constexpr auto kMissingFamilies = std::to_array<MissingFamily>({
    {"deepseek_v32", "deepseek32", "an indexer for sparse attention"},
    {"deepseek_v4", "deepseek4",
     "an indexer for sparse attention, a compressed KV cache and several residual streams"},
    {"glm_moe_dsa", "glm-dsa", "an indexer for sparse attention"},
    {"glm5_next", "glm5-next",
     "Kimi Delta Attention, an indexer for sparse attention and several residual streams"},
    {"kimi_linear", "kimi-linear", "Kimi Delta Attention"},
    {"kimi_k3", "kimi-k3", "Kimi Delta Attention and residual connections across layers"},
    {"llama4", "llama4", "chunked attention, and experts whose inputs the router scales"},
    {"minimax_m3", "minimax-m3", "an indexer for sparse attention"},
    {"qwen4", "qwen4",
     "an indexer for sparse attention, several residual streams and n-gram embeddings"},
});

}  // namespace

absl::Status RefuseMissingFamily(std::string_view name) {
  for (const auto& [type_prefix, gguf_prefix, needs] : kMissingFamilies) {
    if (!name.starts_with(type_prefix) && !name.starts_with(gguf_prefix)) continue;
    return absl::UnimplementedError(absl::StrFormat(
        "the architecture %s is not supported yet: it needs %s", Quoted(name), needs));
  }
  return absl::OkStatus();
}

}  // namespace bitsift::checkpoint
