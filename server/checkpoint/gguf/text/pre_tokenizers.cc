#include "server/checkpoint/gguf/text/pre_tokenizers.h"

#include <array>

#include "base/status.h"
#include "server/checkpoint/common/model_files.h"

namespace bitsift::checkpoint {
namespace {

#define CONTRACTION R"((?i:'s|'t|'re|'ve|'m|'ll|'d))"
#define LEAD R"([^\r\n\p{L}\p{N}]?)"
#define UPPER R"([\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}])"
#define LOWER R"([\p{Ll}\p{Lm}\p{Lo}\p{M}])"
#define UPPER_BUT_HAN R"([\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]])"
#define LOWER_BUT_HAN R"([\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]])"
#define SIGNS R"( ?[^\s\p{L}\p{N}]+)"
#define SPACES R"(\s*[\r\n]+|\s+(?!\S)|\s+)"

constexpr const char* kGpt2 =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+|)" SIGNS R"(|\s+(?!\S)|\s+)";
constexpr const char* kLlama3 =
    CONTRACTION "|" LEAD R"(\p{L}+|\p{N}{1,3}|)" SIGNS R"([\r\n]*|)" SPACES;
constexpr const char* kQwen2 = CONTRACTION "|" LEAD R"(\p{L}+|\p{N}|)" SIGNS R"([\r\n]*|)" SPACES;
constexpr const char* kQwen35 =
    CONTRACTION "|" LEAD R"([\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|)" SPACES;
constexpr const char* kTekken =
    LEAD UPPER "*" LOWER "+|" LEAD UPPER "+" LOWER R"(*|\p{N}|)" SIGNS R"([\r\n/]*|)" SPACES;
constexpr const char* kGpt4o =
    LEAD UPPER "*" LOWER "+" CONTRACTION "?|" LEAD UPPER "+" LOWER "*" CONTRACTION
               R"(?|\p{N}{1,3}|)" SIGNS R"([\r\n/]*|)" SPACES;
constexpr const char* kKimi =
    R"([\p{Han}]+|)" LEAD UPPER_BUT_HAN "*" LOWER_BUT_HAN "+" CONTRACTION "?|" LEAD UPPER_BUT_HAN
    "+" LOWER_BUT_HAN "*" CONTRACTION R"(?|\p{N}{1,3}|)" SIGNS R"([\r\n]*|)" SPACES;

constexpr const char* kDeepSeek3Cjk = "[\u4E00-\u9FA5\u3040-\u309F\u30A0-\u30FF]+";
constexpr const char* kDeepSeek3 =
    R"([!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|)" SPACES;
constexpr const char* kDeepSeekCjk = "[\u4E00-\u9FA5\u0800-\u4E00\uAC00-\uD7FF]+";
constexpr const char* kDeepSeekSigns =
    "\\s?[!-/:-~\uFF01-\uFF0F\uFF1A-\uFF5E\u2018-\u201F\u3000-\u3002]+";
// Most of the letters that have a case.
constexpr const char* kDeepSeekLetters =
    "\\s?["
    "A-Za-z\u00B5\u00C0-\u00D6\u00D8-\u00F6\u00F8-\u01BA\u01BC-\u01BF\u01C4-\u0293\u0295-\u02AF"
    "\u0370-\u0373\u0376\u0377\u037B-\u037D\u037F\u0386\u0388-\u038A\u038C\u038E-\u03A1"
    "\u03A3-\u03F5\u03F7-\u0481\u048A-\u052F\u0531-\u0556\u10A0-\u10C5\u13A0-\u13F5\u13F8-\u13FD"
    "\u1C90-\u1CBA\u1CBD-\u1CBF\u1D00-\u1D2B\u1D6B-\u1D77\u1D79-\u1D9A\u1E00-\u1F15\u1F18-\u1F1D"
    "\u1F20-\u1F45\u1F48-\u1F4D\u1F50-\u1F57\u1F59\u1F5B\u1F5D\u1F5F-\u1F7D\u1F80-\u1FB4"
    "\u1FB6-\u1FBC\u1FBE\u1FC2-\u1FC4\u1FC6-\u1FCC\u1FD0-\u1FD3\u1FD6-\u1FDB\u1FE0-\u1FEC"
    "\u1FF2-\u1FF4\u1FF6-\u1FFC\u2102\u2107\u210A-\u2113\u2115\u2119-\u211D\u2124\u2126\u2128"
    "\u212A-\u212D\u212F-\u2134\u2139\u213C-\u213F\u2145-\u2149\u214E\u2183\u2184\u2C00-\u2C7B"
    "\u2C7E-\u2CE4\u2CEB-\u2CEE\u2CF2\u2CF3\uA640-\uA66D\uA680-\uA69B\uA722-\uA76F\uA771-\uA787"
    "\uA78B-\uA78E\uAB70-\uABBF\uFB00-\uFB06\uFB13-\uFB17\uFF21-\uFF3A\uFF41-\uFF5A"
    "\U00010400-\U0001044F\U000104B0-\U000104D3\U000104D8-\U000104FB\U00010C80-\U00010CB2"
    "\U00010CC0-\U00010CF2\U000118A0-\U000118DF\U0001E900-\U0001E943"
    "]+";
// The original is `\s+$`, which takes quadratic time on a run of spaces that does not end the text.
constexpr const char* kLastSpaces = R"((?<!\s)\s+$)";

// A control token that only one vocabulary has at that id.
struct Fingerprint {
  size_t id;
  std::string_view token;
  std::string_view name;  // of the vocabulary's pre-tokenizer
};

constexpr std::string_view kDeepSeekBos = "<\uFF5Cbegin\u2581of\u2581sentence\uFF5C>";
constexpr auto kFingerprints = std::to_array<Fingerprint>({
    {32013, kDeepSeekBos, "deepseek-coder"},
    {100000, kDeepSeekBos, "deepseek-llm"},
    {100000, "<|startofpiece|>", "gpt-2"},  // Aquila
    {128000, "<|begin_of_text|>", "llama-bpe"},
});

absl::StatusOr<std::string_view> ReadName(const GgufMetadata& metadata,
                                          const GgufVocabulary& vocabulary) {
  ASSIGN_OR_RETURN(const auto name,
                   metadata.Get<std::string_view>("tokenizer.ggml.pre", "default"));
  ASSIGN_OR_RETURN(const auto model, metadata.Get<std::string_view>("general.architecture", ""));
  // The converter takes Granite's tokenizer for Refact's, though it does not split off digits.
  if (model.starts_with("granite") && name == "refact") return "gpt-2";
  if (name != "default") return name;
  // The file is older than "tokenizer.ggml.pre". Only these architectures have one tokenizer each.
  if (model == "gpt2") return "gpt-2";
  if (model == "gptneox") return "olmo";
  if (model == "qwen2") return "qwen2";
  for (const auto& [id, token, pre] : kFingerprints) {
    if (id < vocabulary.tokens.size() && vocabulary.tokens[id] == token) return pre;
  }
  return absl::UnimplementedError(
      "the file has no \"tokenizer.ggml.pre\" to say how words are split: convert the model again");
}

// Restores what a family's own tokenizer has, and the name that the converter gives it lacks.
GgufPreTokenizer AsInOriginal(GgufPreTokenizer pre, std::string_view architecture) {
  if (architecture.starts_with("qwen35")) pre.nfc = true;
  if (architecture == "smollm3" || architecture == "gpt-oss") pre.ignore_merges = true;
  return pre;
}

}  // namespace

absl::StatusOr<GgufPreTokenizer> FindGgufPreTokenizer(const GgufMetadata& metadata,
                                                      const GgufVocabulary& vocabulary) {
  static const std::vector<GgufPreTokenizer> table = {
      {.names = {"gpt-2", "phi-2"}, .splits = {kGpt2}},
      {.names = {"olmo", "mpt"}, .splits = {kGpt2}, .nfc = true},
      {.names = {"smollm", "starcoder", "refact"}, .splits = {kEachDigit, kGpt2}},
      {.names = {"llama-bpe", "llama3", "llama-v3", "lfm2"},
       .splits = {kLlama3},
       .ignore_merges = true,
       .adds_bos = true},
      {.names = {"dbrx", "smaug-bpe", "chatglm-bpe"}, .splits = {kLlama3}},
      {.names = {"glm4", "glm5"}, .splits = {kLlama3}, .ignore_merges = true},
      {.names = {"qwen2", "deepseek-r1-qwen"}, .splits = {kQwen2}, .nfc = true},
      {.names = {"laguna"}, .splits = {kBeforeLineEnds, kQwen2}},
      {.names = {"qwen35"}, .splits = {kQwen35}},
      {.names = {"tekken", "pixtral"},
       .splits = {kTekken},
       .ignore_merges = true,
       .adds_bos = true},
      {.names = {"gpt-4o", "llama4", "minimax-m2"}, .splits = {kGpt4o}},
      {.names = {"kimi-k2"}, .splits = {kKimi}, .ignore_merges = true},
      {.names = {"deepseek-v3"}, .splits = {R"(\p{N}{1,3})", kDeepSeek3Cjk, kDeepSeek3}},
      {.names = {"deepseek-coder"},
       .splits = {R"([\r\n])", R"(\s?\p{L}+)", R"(\s?\p{P}+)", kDeepSeekCjk, kEachDigit}},
      {.names = {"deepseek-llm"},
       .splits = {R"([\r\n])", kDeepSeekLetters, kDeepSeekSigns, kLastSpaces, kDeepSeekCjk,
                  kEachDigit}},
  };
  ASSIGN_OR_RETURN(const auto model, metadata.Get<std::string_view>("general.architecture", ""));
  ASSIGN_OR_RETURN(const std::string_view wanted, ReadName(metadata, vocabulary));
  std::string known;
  for (const GgufPreTokenizer& pre : table) {
    for (const std::string_view name : pre.names) {
      if (name == wanted) return AsInOriginal(pre, model);
      known.append(known.empty() ? "" : ", ").append(name);
    }
  }
  return absl::UnimplementedError(absl::StrFormat(
      "the \"tokenizer.ggml.pre\" %s is not supported: expected one of %s", Quoted(wanted), known));
}

}  // namespace bitsift::checkpoint
