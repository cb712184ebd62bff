#include "server/checkpoint/gguf/text/tokenizer_json.h"

#include "absl/strings/str_replace.h"
#include "base/status.h"
#include "server/checkpoint/common/model_files.h"
#include "server/checkpoint/gguf/text/merges.h"
#include "server/checkpoint/gguf/text/pre_tokenizers.h"

namespace bitsift {
namespace {

using enum GgufVocabulary::Kind;

// What differs between the two kinds of tokenizer. The strings are JSON.
struct Style {
  std::string normalizer = "null";
  std::string pre_tokenizer = "null";
  std::string decoder;
  std::string model_options;
  std::vector<Merge> merges;
  bool adds_bos = false;
  bool marks_spaces = false;
  bool tags_swallow_spaces = false;
};

// Ends a list or an object whose every item was followed by a comma.
void Close(const char* ending, std::string& json) {
  if (json.ends_with(',')) json.pop_back();
  json += ending;
}

absl::StatusOr<Style> ByteLevelStyle(const GgufMetadata& metadata,
                                     const GgufVocabulary& vocabulary) {
  ASSIGN_OR_RETURN(const WordRules* rules, FindWordRules(metadata, vocabulary));
  Style style = {
      .pre_tokenizer = R"({"type":"Sequence","pretokenizers":[)",
      .decoder = R"({"type":"ByteLevel"})",
      .model_options = rules->ignore_merges ? R"("ignore_merges":true,)" : "",
      .adds_bos = rules->adds_bos,
  };
  ASSIGN_OR_RETURN(const bool nfc, metadata.Get<bool>("tokenizer.ggml.normalizer.nfc", rules->nfc));
  if (nfc) style.normalizer = R"({"type":"NFC"})";
  for (const std::string_view split : rules->splits) {
    if (split == kEachDigit) {
      style.pre_tokenizer += R"({"type":"Digits","individual_digits":true},)";
      continue;
    }
    style.pre_tokenizer += R"({"type":"Split","behavior":"Isolated","pattern":{"Regex":)";
    AppendJsonString(split, style.pre_tokenizer);
    style.pre_tokenizer += "}},";
  }
  // "add_space_prefix" is left aside, as in llama.cpp: here it is only a copy of a setting that
  // the original tokenizer.json overrides.
  style.pre_tokenizer += R"({"type":"ByteLevel","add_prefix_space":false,"use_regex":false}]})";
  ASSIGN_OR_RETURN(style.merges, ReadMerges(metadata));
  return style;
}

absl::StatusOr<Style> SentencePieceStyle(const GgufMetadata& metadata,
                                         const GgufVocabulary& vocabulary) {
  constexpr const char* kMark = R"({"type":"Replace","pattern":{"String":" "},"content":"\u2581"})";
  ASSIGN_OR_RETURN(const auto model, metadata.Get<std::string_view>("general.architecture", ""));
  Style style = {.normalizer = kMark,
                 .model_options = R"("byte_fallback":true,"fuse_unk":true,)",
                 .adds_bos = true,
                 .marks_spaces = true,
                 .tags_swallow_spaces = model == "phi3"};
  if (vocabulary.unknown && vocabulary.kinds[*vocabulary.unknown] == kUnknown) {
    style.model_options += R"("unk_token":)";
    AppendJsonString(vocabulary.tokens[*vocabulary.unknown], style.model_options);
    style.model_options += ',';
  }

  ASSIGN_OR_RETURN(const bool prefix, metadata.Get<bool>("tokenizer.ggml.add_space_prefix", true));
  ASSIGN_OR_RETURN(const auto scheme,
                   metadata.Get<std::string_view>("tokenizer.ggml.metaspace.prepend_scheme", ""));
  if (prefix && scheme.empty()) {
    style.normalizer = absl::StrFormat(
        R"({"type":"Sequence","normalizers":[{"type":"Prepend","prepend":" "},%s]})", kMark);
  } else if (prefix) {
    style.pre_tokenizer =
        R"({"type":"Metaspace","replacement":"\u2581","split":false,"prepend_scheme":)";
    AppendJsonString(scheme, style.pre_tokenizer);
    style.pre_tokenizer += '}';
  }
  style.decoder =
      absl::StrFormat(R"({"type":"Sequence","decoders":[)"
                      R"({"type":"Replace","pattern":{"String":"\u2581"},"content":" "},)"
                      R"({"type":"ByteFallback"},{"type":"Fuse"},)"
                      R"({"type":"Strip","content":" ","start":%d,"stop":0}]})",
                      prefix && scheme != "never" ? 1 : 0);
  ASSIGN_OR_RETURN(style.merges, MergesFromScores(metadata, vocabulary));
  return style;
}

absl::StatusOr<Style> ReadStyle(const GgufMetadata& metadata, const GgufVocabulary& vocabulary) {
  for (const char* key :
       {"tokenizer.ggml.remove_extra_whitespaces", "tokenizer.ggml.normalizer.lowercase",
        "tokenizer.ggml.normalizer.strip_accents"}) {
    ASSIGN_OR_RETURN(const bool is_on, metadata.Get<bool>(key, false));
    if (is_on) return absl::UnimplementedError(absl::StrFormat("\"%s\" is not supported", key));
  }
  ASSIGN_OR_RETURN(const auto model, metadata.Get<std::string_view>("tokenizer.ggml.model"));
  if (model == "gpt2") return ByteLevelStyle(metadata, vocabulary);
  if (model == "llama") return SentencePieceStyle(metadata, vocabulary);
  return absl::UnimplementedError(
      absl::StrFormat("the tokenizer %s is not supported: expected gpt2 or llama", Quoted(model)));
}

bool IsAdded(int64_t kind) { return kind == kUnknown || kind == kControl || kind == kUserDefined; }

// A user-defined token is looked for in the text as it came, where spaces have no marks yet.
void AppendToken(const GgufVocabulary& vocabulary, size_t id, const Style& style,
                 std::string& json) {
  const std::string_view token = vocabulary.tokens[id];
  if (style.marks_spaces && vocabulary.kinds[id] == kUserDefined) {
    AppendJsonString(absl::StrReplaceAll(std::string(token), {{kSpaceMark.data(), " "}}), json);
  } else {
    AppendJsonString(token, json);
  }
}

void AppendAddedTokens(const GgufVocabulary& vocabulary, const Style& style, std::string& json) {
  json += R"("added_tokens":[)";
  for (size_t id = 0; id < vocabulary.tokens.size(); ++id) {
    if (!IsAdded(vocabulary.kinds[id])) continue;
    const std::string_view token = vocabulary.tokens[id];
    const bool swallows =
        style.tags_swallow_spaces && token != "<unk>" && token != "<s>" && token != "<|endoftext|>";
    json += R"({"normalized":false,"content":)";
    AppendToken(vocabulary, id, style, json);
    if (vocabulary.kinds[id] != kUserDefined) json += R"(,"special":true)";
    if (swallows) json += R"(,"rstrip":true)";
    json += "},";
  }
  Close("],", json);
}

absl::Status AppendPostProcessor(const GgufMetadata& metadata, const GgufVocabulary& vocabulary,
                                 const Style& style, std::string& json) {
  ASSIGN_OR_RETURN(const bool bos,
                   metadata.Get<bool>("tokenizer.ggml.add_bos_token", style.adds_bos));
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

void AppendModel(const GgufVocabulary& vocabulary, const Style& style, std::string& json) {
  json += R"("model":{"type":"BPE",)" + style.model_options + R"("vocab":{)";
  for (size_t id = 0; id < vocabulary.tokens.size(); ++id) {
    const int64_t kind = vocabulary.kinds[id];
    if (kind != kNormal && kind != kByte && !IsAdded(kind)) continue;
    AppendToken(vocabulary, id, style, json);
    json.append(":").append(std::to_string(id)).append(",");
  }
  Close(R"(},"merges":[)", json);
  for (const Merge& merge : style.merges) {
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
  ASSIGN_OR_RETURN(const Style style, ReadStyle(metadata, vocabulary));
  std::string json = absl::StrFormat(R"({"normalizer":%s,"pre_tokenizer":%s,"decoder":%s,)",
                                     style.normalizer, style.pre_tokenizer, style.decoder);
  RETURN_IF_ERROR(AppendPostProcessor(metadata, vocabulary, style, json));
  AppendAddedTokens(vocabulary, style, json);
  AppendModel(vocabulary, style, json);
  json += '}';
  return json;
}

}  // namespace bitsift
