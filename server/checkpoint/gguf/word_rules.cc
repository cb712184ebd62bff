#include "server/checkpoint/gguf/word_rules.h"

#include <array>

#include "base/status.h"
#include "server/checkpoint/model_files.h"

namespace bitsift {
namespace {

#define CONTRACTION R"((?i:'s|'t|'re|'ve|'m|'ll|'d))"
#define LEAD R"([^\r\n\p{L}\p{N}]?)"
#define UPPER R"([\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}])"
#define LOWER R"([\p{Ll}\p{Lm}\p{Lo}\p{M}])"
#define SIGNS R"( ?[^\s\p{L}\p{N}]+)"
#define SPACES R"(\s*[\r\n]+|\s+(?!\S)|\s+)"

constexpr const char* kGpt2 =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+|)" SIGNS R"(|\s+(?!\S)|\s+)";
constexpr const char* kLlama3 =
    CONTRACTION "|" LEAD R"(\p{L}+|\p{N}{1,3}|)" SIGNS R"([\r\n]*|)" SPACES;
constexpr const char* kQwen2 = CONTRACTION "|" LEAD R"(\p{L}+|\p{N}|)" SIGNS R"([\r\n]*|)" SPACES;
constexpr const char* kTekken =
    LEAD UPPER "*" LOWER "+|" LEAD UPPER "+" LOWER R"(*|\p{N}|)" SIGNS R"([\r\n/]*|)" SPACES;
constexpr const char* kGpt4o =
    LEAD UPPER "*" LOWER "+" CONTRACTION "?|" LEAD UPPER "+" LOWER "*" CONTRACTION
               R"(?|\p{N}{1,3}|)" SIGNS R"([\r\n/]*|)" SPACES;

absl::StatusOr<std::string_view> ReadName(const GgufMetadata& metadata) {
  ASSIGN_OR_RETURN(const auto name,
                   metadata.Get<std::string_view>("tokenizer.ggml.pre", "default"));
  ASSIGN_OR_RETURN(const auto model, metadata.Get<std::string_view>("general.architecture", ""));
  // The converter takes Granite's tokenizer for Refact's, though it does not split off digits.
  if (model == "granitemoe" && name == "refact") return "gpt-2";
  if (name != "default") return name;
  // Files from before the key. Only these architectures have one tokenizer each.
  if (model == "gpt2") return "gpt-2";
  if (model == "gptneox") return "olmo";
  if (model == "qwen2") return "qwen2";
  return absl::UnimplementedError(
      "the file has no \"tokenizer.ggml.pre\" to say how words are split: convert the model again");
}

}  // namespace

absl::StatusOr<const WordRules*> FindWordRules(const GgufMetadata& metadata) {
  static const std::array<WordRules, 9> table = {{
      {.names = {"gpt-2", "phi-2"}, .splits = {kGpt2}},
      {.names = {"olmo", "mpt"}, .splits = {kGpt2}, .nfc = true},
      {.names = {"smollm", "starcoder", "refact"}, .splits = {kEachDigit, kGpt2}},
      {.names = {"llama-bpe", "llama3", "llama-v3"},
       .splits = {kLlama3},
       .ignore_merges = true,
       .adds_bos = true},
      {.names = {"dbrx", "smaug-bpe"}, .splits = {kLlama3}},
      {.names = {"qwen2", "deepseek-r1-qwen"}, .splits = {kQwen2}, .nfc = true},
      {.names = {"tekken", "pixtral"},
       .splits = {kTekken},
       .ignore_merges = true,
       .adds_bos = true},
      {.names = {"gpt-4o"}, .splits = {kGpt4o}},
      {.names = {"deepseek-coder"},
       .splits = {R"([\r\n])", R"(\s?\p{L}+)", R"(\s?\p{P}+)",
                  "[\u4E00-\u9FA5\u0800-\u4E00\uAC00-\uD7FF]+", kEachDigit}},
  }};
  ASSIGN_OR_RETURN(const std::string_view wanted, ReadName(metadata));
  std::string known;
  for (const WordRules& rules : table) {
    for (const std::string_view name : rules.names) {
      if (name == wanted) return &rules;
      known.append(known.empty() ? "" : ", ").append(name);
    }
  }
  return absl::UnimplementedError(absl::StrFormat(
      "the \"tokenizer.ggml.pre\" %s is not supported: expected one of %s", Quoted(wanted), known));
}

}  // namespace bitsift
