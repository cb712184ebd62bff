// MakeTokenizerJson of text.h.
#include "absl/strings/str_replace.h"
#include "base/status.h"
#include "server/checkpoint/common/model_files.h"
#include "server/checkpoint/gguf/text/merges.h"
#include "server/checkpoint/gguf/text/pre_tokenizers.h"
#include "server/checkpoint/gguf/text/text.h"

namespace bitsift::checkpoint {
namespace {

using enum GgufVocabulary::TokenType;

// The parts of a tokenizer.json that differ between byte-level BPE and SentencePiece. The strings
// are JSON.
struct TokenizerParts {
  std::string normalizer = "null";
  std::string pre_tokenizer = "null";
  std::string decoder;
  std::string model_options;
  std::vector<BpeMerge> merges;
  bool adds_bos = false;   // unless the file says otherwise
  bool needs_bos = false;  // whatever the file says
  bool uses_metaspace = false;
  bool rstrips_added_tokens = false;
};

// Ends a list or an object whose every item was followed by a comma.
void Close(const char* ending, std::string& json) {
  if (json.ends_with(',')) json.pop_back();
  json += ending;
}

std::string SplitStep(std::string_view split) {
  if (split == kEachDigit) return R"({"type":"Digits","individual_digits":true})";
  const bool is_line_ends = split == kBeforeLineEnds;
  std::string step = absl::StrFormat(R"({"type":"Split","behavior":"%s","pattern":{"Regex":)",
                                     is_line_ends ? "MergedWithNext" : "Isolated");
  AppendJsonString(is_line_ends ? R"((?:\r?\n)+)" : split, step);
  return step + "}}";
}

absl::StatusOr<TokenizerParts> ByteLevelParts(const GgufMetadata& metadata,
                                              const GgufVocabulary& vocabulary) {
  ASSIGN_OR_RETURN(const GgufPreTokenizer pre, FindGgufPreTokenizer(metadata, vocabulary));
  TokenizerParts parts = {
      .pre_tokenizer = R"({"type":"Sequence","pretokenizers":[)",
      .decoder = R"({"type":"ByteLevel"})",
      .model_options = pre.ignore_merges ? R"("ignore_merges":true,)" : "",
      .adds_bos = pre.adds_bos,
  };
  ASSIGN_OR_RETURN(const bool nfc, metadata.Get<bool>("tokenizer.ggml.normalizer.nfc", pre.nfc));
  if (nfc) parts.normalizer = R"({"type":"NFC"})";
  for (const std::string_view split : pre.splits) parts.pre_tokenizer += SplitStep(split) + ",";
  // "add_space_prefix" is ignored, as in llama.cpp: for byte-level BPE it is only a copy of a
  // setting that the original tokenizer.json overrides.
  parts.pre_tokenizer += R"({"type":"ByteLevel","add_prefix_space":false,"use_regex":false}]})";
  ASSIGN_OR_RETURN(parts.merges, ReadMerges(metadata));
  return parts;
}

// All but the merges.
absl::StatusOr<TokenizerParts> MetaspaceParts(const GgufMetadata& metadata,
                                              const GgufVocabulary& vocabulary, bool usual_prefix) {
  constexpr const char* kMark = R"({"type":"Replace","pattern":{"String":" "},"content":"\u2581"})";
  ASSIGN_OR_RETURN(const auto model, metadata.Get<std::string_view>("general.architecture", ""));
  TokenizerParts parts = {.normalizer = kMark,
                          .model_options = R"("byte_fallback":true,"fuse_unk":true,)",
                          .adds_bos = true,
                          .uses_metaspace = true,
                          .rstrips_added_tokens = model == "phi3"};
  if (vocabulary.unknown && vocabulary.types[*vocabulary.unknown] == kUnknown) {
    parts.model_options += R"("unk_token":)";
    AppendJsonString(vocabulary.tokens[*vocabulary.unknown], parts.model_options);
    parts.model_options += ',';
  }

  ASSIGN_OR_RETURN(const bool prefix,
                   metadata.Get<bool>("tokenizer.ggml.add_space_prefix", usual_prefix));
  ASSIGN_OR_RETURN(const auto scheme,
                   metadata.Get<std::string_view>("tokenizer.ggml.metaspace.prepend_scheme", ""));
  if (prefix && scheme.empty()) {
    parts.normalizer = absl::StrFormat(
        R"({"type":"Sequence","normalizers":[{"type":"Prepend","prepend":" "},%s]})", kMark);
  } else if (prefix) {
    parts.pre_tokenizer =
        R"({"type":"Metaspace","replacement":"\u2581","split":false,"prepend_scheme":)";
    AppendJsonString(scheme, parts.pre_tokenizer);
    parts.pre_tokenizer += '}';
  }
  parts.decoder =
      absl::StrFormat(R"({"type":"Sequence","decoders":[)"
                      R"({"type":"Replace","pattern":{"String":"\u2581"},"content":" "},)"
                      R"({"type":"ByteFallback"},{"type":"Fuse"},)"
                      R"({"type":"Strip","content":" ","start":%d,"stop":0}]})",
                      prefix && scheme != "never" ? 1 : 0);
  return parts;
}

absl::StatusOr<TokenizerParts> SentencePieceParts(const GgufMetadata& metadata,
                                                  const GgufVocabulary& vocabulary) {
  ASSIGN_OR_RETURN(TokenizerParts parts,
                   MetaspaceParts(metadata, vocabulary, /*usual_prefix=*/true));
  ASSIGN_OR_RETURN(parts.merges, MergesFromScores(metadata, vocabulary));
  return parts;
}

absl::StatusOr<TokenizerParts> Gemma4Parts(const GgufMetadata& metadata,
                                           const GgufVocabulary& vocabulary) {
  ASSIGN_OR_RETURN(TokenizerParts parts,
                   MetaspaceParts(metadata, vocabulary, /*usual_prefix=*/false));
  ASSIGN_OR_RETURN(parts.merges, ReadMerges(metadata));
  parts.needs_bos = true;
  return parts;
}

absl::StatusOr<TokenizerParts> ReadParts(const GgufMetadata& metadata,
                                         const GgufVocabulary& vocabulary) {
  for (const char* key :
       {"tokenizer.ggml.remove_extra_whitespaces", "tokenizer.ggml.normalizer.lowercase",
        "tokenizer.ggml.normalizer.strip_accents"}) {
    ASSIGN_OR_RETURN(const bool is_on, metadata.Get<bool>(key, false));
    if (is_on) return absl::UnimplementedError(absl::StrFormat("\"%s\" is not supported", key));
  }
  ASSIGN_OR_RETURN(const auto model, metadata.Get<std::string_view>("tokenizer.ggml.model"));
  if (model == "gpt2") return ByteLevelParts(metadata, vocabulary);
  if (model == "llama") return SentencePieceParts(metadata, vocabulary);
  if (model == "gemma4") return Gemma4Parts(metadata, vocabulary);
  return absl::UnimplementedError(absl::StrFormat(
      "the tokenizer %s is not supported: expected gpt2, llama or gemma4", Quoted(model)));
}

bool IsAdded(int64_t type) { return type == kUnknown || type == kControl || type == kUserDefined; }

// A user-defined token is matched in the raw text, where spaces are not yet metaspaces.
void AppendToken(const GgufVocabulary& vocabulary, size_t id, const TokenizerParts& parts,
                 std::string& json) {
  const std::string_view token = vocabulary.tokens[id];
  if (parts.uses_metaspace && vocabulary.types[id] == kUserDefined) {
    AppendJsonString(absl::StrReplaceAll(std::string(token), {{kMetaspace.data(), " "}}), json);
  } else {
    AppendJsonString(token, json);
  }
}

void AppendAddedTokens(const GgufVocabulary& vocabulary, const TokenizerParts& parts,
                       std::string& json) {
  json += R"("added_tokens":[)";
  for (size_t id = 0; id < vocabulary.tokens.size(); ++id) {
    if (!IsAdded(vocabulary.types[id])) continue;
    const std::string_view token = vocabulary.tokens[id];
    const bool rstrip = parts.rstrips_added_tokens && token != "<unk>" && token != "<s>" &&
                        token != "<|endoftext|>";
    json += R"({"normalized":false,"content":)";
    AppendToken(vocabulary, id, parts, json);
    if (vocabulary.types[id] != kUserDefined) json += R"(,"special":true)";
    if (rstrip) json += R"(,"rstrip":true)";
    json += "},";
  }
  Close("],", json);
}

absl::Status AppendPostProcessor(const GgufMetadata& metadata, const GgufVocabulary& vocabulary,
                                 const TokenizerParts& parts, std::string& json) {
  ASSIGN_OR_RETURN(const bool asks_for_bos,
                   metadata.Get<bool>("tokenizer.ggml.add_bos_token", parts.adds_bos));
  const bool bos = asks_for_bos || parts.needs_bos;
  ASSIGN_OR_RETURN(const bool eos, metadata.Get<bool>("tokenizer.ggml.add_eos_token", false));
  if ((bos && !vocabulary.bos) || (eos && !vocabulary.eos)) {
    return Invalid("the tokenizer adds a BOS or EOS token, but the file does not give its id");
  }
  // llama.cpp puts the BOS token before a chat too, so some exporters cut it from the template.
  absl::StrAppendFormat(&json,
                        R"("post_processor":{"type":"TemplateProcessing","ensure_prefix":true,)"
                        R"("single":[%s{"Sequence":{"id":"A"}}%s],)"
                        R"("special_tokens":{"bos":{"ids":[%d]},"eos":{"ids":[%d]}}},)",
                        bos ? R"({"SpecialToken":{"id":"bos"}},)" : "",
                        eos ? R"(,{"SpecialToken":{"id":"eos"}})" : "", vocabulary.bos.value_or(0),
                        vocabulary.eos.value_or(0));
  return absl::OkStatus();
}

void AppendModel(const GgufVocabulary& vocabulary, const TokenizerParts& parts, std::string& json) {
  json += R"("model":{"type":"BPE",)" + parts.model_options + R"("vocab":{)";
  for (size_t id = 0; id < vocabulary.tokens.size(); ++id) {
    const int64_t type = vocabulary.types[id];
    if (type != kNormal && type != kByte && !IsAdded(type)) continue;
    AppendToken(vocabulary, id, parts, json);
    json.append(":").append(std::to_string(id)).append(",");
  }
  Close(R"(},"merges":[)", json);
  for (const BpeMerge& merge : parts.merges) {
    json += '[';
    AppendJsonString(merge.left, json);
    json += ',';
    AppendJsonString(merge.right, json);
    json += "],";
  }
  Close("]}", json);
}

}  // namespace

absl::StatusOr<std::string> MakeTokenizerJson(const GgufMetadata& metadata,
                                              const GgufVocabulary& vocabulary) {
  ASSIGN_OR_RETURN(const TokenizerParts parts, ReadParts(metadata, vocabulary));
  std::string json = absl::StrFormat(R"({"normalizer":%s,"pre_tokenizer":%s,"decoder":%s,)",
                                     parts.normalizer, parts.pre_tokenizer, parts.decoder);
  RETURN_IF_ERROR(AppendPostProcessor(metadata, vocabulary, parts, json));
  AppendAddedTokens(vocabulary, parts, json);
  AppendModel(vocabulary, parts, json);
  json += '}';
  return json;
}

}  // namespace bitsift::checkpoint
