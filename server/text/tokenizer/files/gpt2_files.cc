// GPT-2's own tokenizer files, which are all that some older models have.
#include <nlohmann/json.hpp>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "base/status.h"
#include "base/utf8.h"
#include "server/text/common/tokenizer_config.h"
#include "server/text/tokenizer/files/tokenizer_file.h"

namespace bitsift::text {
namespace {

absl::StatusOr<Json> ParseIfPresent(const TextDocuments& documents, const std::string& name) {
  return documents.Find(name) != nullptr ? documents.ParseJson(name) : Json::object();
}

absl::Status CheckRules(const TextDocuments& documents, const Json& settings) {
  ASSIGN_OR_RETURN(const Json config, ParseIfPresent(documents, "config.json"));
  const std::string family = GetMember<std::string>(config, "model_type").value_or("");
  const std::string rules =
      GetMember<std::string>(settings, "tokenizer_class")
          .value_or(family == "gpt2" || family == "gpt_neo" ? "GPT2Tokenizer" : "not named");
  if (rules.starts_with("GPT2Tokenizer") &&
      !GetMember<bool>(settings, "add_bos_token").value_or(false))
    return absl::OkStatus();
  return absl::NotFoundError(absl::StrFormat(
      "there is no %s, and vocab.json and merges.txt stand in only for a GPT2Tokenizer that adds "
      "no "
      "first token (this one is %.60s): save_pretrained() of transformers writes one",
      documents.Describe("tokenizer.json"), rules));
}

Json ParseMerges(const std::string& file) {
  Json merges = Json::array();
  for (absl::string_view line : absl::StrSplit(file, '\n', absl::SkipWhitespace())) {
    line = absl::StripAsciiWhitespace(line);
    if (!(merges.empty() && absl::StartsWith(line, "#version")))
      merges.push_back(std::string(line));
  }
  return merges;
}

// The added tokens, by their content. An entry in "added_tokens_decoder" overrides the other files.
absl::StatusOr<std::map<std::string, Json>> FindAddedTokens(const TextDocuments& documents,
                                                            const Json& settings,
                                                            const Json& vocabulary) {
  ASSIGN_OR_RETURN(const Json beyond, ParseIfPresent(documents, "added_tokens.json"));
  ASSIGN_OR_RETURN(TokenizerConfig config, ReadTokenizerConfig(documents));
  config.special_tokens.try_emplace("unk_token", "<|endoftext|>");
  std::map<std::string, Json> tokens;
  const auto add = [&](const std::string& text, const Json& id, bool special) {
    tokens[text] = {{"id", id}, {"content", text}, {"special", special}, {"normalized", !special}};
  };
  for (const auto& [text, id] : beyond.items()) add(text, id, false);
  for (const auto& [name, text] : config.special_tokens) {
    for (const Json* place : {&vocabulary, &beyond}) {
      if (const Json* id = FindMember(*place, text)) add(text, *id, true);
    }
  }
  if (const Json* described = FindMember(settings, "added_tokens_decoder")) {
    for (const auto& [key, token] : described->items()) {
      ASSIGN_OR_RETURN(const std::string text, GetMember<std::string>(token, "content"));
      int64_t id = 0;
      (tokens[text] = token)["id"] = absl::SimpleAtoi(key, &id) ? Json(id) : Json(key);
    }
  }
  return tokens;
}

}  // namespace

absl::StatusOr<std::string> ConvertGpt2Files(const TextDocuments& documents) {
  ASSIGN_OR_RETURN(const Json settings, ParseIfPresent(documents, "tokenizer_config.json"));
  RETURN_IF_ERROR(CheckRules(documents, settings));
  ASSIGN_OR_RETURN(Json vocabulary, documents.ParseJson("vocab.json"));
  const std::string* merges = documents.Find("merges.txt");
  if (merges == nullptr)
    return absl::NotFoundError("there is no " + documents.Describe("merges.txt"));
  ASSIGN_OR_RETURN(const std::string lines, DecodeText(documents.Describe("merges.txt"), *merges));
  // Even a tokenizer with no merges has the line "#version".
  if (absl::StripAsciiWhitespace(lines).empty()) {
    return Invalid("%s is empty", documents.Describe("merges.txt"));
  }
  ASSIGN_OR_RETURN(const auto tokens, FindAddedTokens(documents, settings, vocabulary));
  ASSIGN_OR_RETURN(const bool prefix_space, GetMember<bool>(settings, "add_prefix_space", false));

  Json added = Json::array();
  for (const auto& [text, token] : tokens) added.push_back(token);
  std::sort(added.begin(), added.end(),
            [](const Json& a, const Json& b) { return a["id"] < b["id"]; });
  const Json bytes = {{"type", "ByteLevel"}, {"add_prefix_space", prefix_space}};
  const Json tokenizer = {
      {"added_tokens", std::move(added)},
      {"pre_tokenizer", bytes},
      {"decoder", bytes},
      {"model",
       {{"type", "BPE"}, {"vocab", std::move(vocabulary)}, {"merges", ParseMerges(lines)}}}};
  return tokenizer.dump();
}

}  // namespace bitsift::text
