// tiktoken.model, which Kimi's models have in place of tokenizer.json. A line is a token's bytes in
// Base64, and its id, which is also its rank in merging.
#include <algorithm>
#include <nlohmann/json.hpp>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "base/status.h"
#include "base/utf8.h"
#include "server/text/tokenizer/bpe/byte_tokens.h"
#include "server/text/tokenizer/files/tokenizer_file.h"

namespace bitsift::text {
namespace {

// The file has no pre-tokenizer. This one is in the code of Kimi's TikTokenTokenizer.
constexpr const char* kKimiRegex =
    R"([\p{Han}]+)"
    R"(|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*)"
    R"([\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?)"
    R"(|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+)"
    R"([\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?)"
    R"(|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";

// Finding a token's merge takes time quadratic in its length.
constexpr size_t kMaxTiktokenBytes = 1024;

using TokenRanks = absl::flat_hash_map<std::string_view, int32_t>;

// The tokens, by rank.
absl::StatusOr<std::vector<std::string>> ParseRankedTokens(const std::string& file) {
  if (file.starts_with("version https://git-lfs")) {
    return Invalid("this is a Git LFS pointer and not the file: run `git lfs pull`");
  }
  ASSIGN_OR_RETURN(const std::string lines, DecodeText("it", file));
  std::vector<std::string> tokens;
  for (const absl::string_view line : absl::StrSplit(lines, '\n', absl::SkipWhitespace())) {
    const std::pair<absl::string_view, absl::string_view> words =
        absl::StrSplit(line, absl::MaxSplits(' ', 1));
    std::string token;
    size_t rank = 0;
    if (!absl::Base64Unescape(words.first, &token) || token.empty() ||
        !absl::SimpleAtoi(words.second, &rank) || rank != tokens.size()) {
      return Invalid("expected a token in Base64 and the rank %d, got \"%s\"", tokens.size(),
                     absl::CHexEscape(line.substr(0, 60)));
    }
    if (token.size() > kMaxTiktokenBytes) {
      return Invalid("expected at most %d bytes in token %d, got %d", kMaxTiktokenBytes, rank,
                     token.size());
    }
    tokens.push_back(std::move(token));
  }
  return tokens;
}

// tiktoken merges whichever two neighbours spell the token of lowest rank. Wherever a token forms,
// it does so from the two parts that its own bytes merge into. Returns the size of the left one, or
// nothing if merging never leads to the token.
std::optional<size_t> FindLastMerge(std::string_view token, const TokenRanks& ranks) {
  struct Part {
    size_t start;
    int32_t rank = INT32_MAX;  // of this part joined with the next
  };
  std::vector<Part> parts;  // and an empty one at the end
  for (size_t start = 0; start <= token.size(); ++start) parts.push_back({start});
  const auto look_up = [&](size_t i) {
    const auto found =
        i + 2 < parts.size()
            ? ranks.find(token.substr(parts[i].start, parts[i + 2].start - parts[i].start))
            : ranks.end();
    parts[i].rank = found == ranks.end() ? INT32_MAX : found->second;
  };
  for (size_t i = 0; i < parts.size(); ++i) look_up(i);
  while (parts.size() > 3) {
    const auto best = std::ranges::min_element(parts, {}, &Part::rank);
    if (best->rank == INT32_MAX) return std::nullopt;
    const size_t merged = best - parts.begin();
    parts.erase(best + 1);
    look_up(merged);
    if (merged > 0) look_up(merged - 1);
  }
  return parts.size() == 3 ? std::optional(parts[1].start) : std::nullopt;
}

absl::StatusOr<Json> MakeTiktokenModel(const std::string& file) {
  ASSIGN_OR_RETURN(const std::vector<std::string> tokens, ParseRankedTokens(file));
  TokenRanks ranks;
  Json vocabulary = Json::object();
  for (int32_t rank = 0; rank < std::ssize(tokens); ++rank) {
    if (!ranks.emplace(tokens[rank], rank).second) return Invalid("token %d is there twice", rank);
    vocabulary[ToByteLevel(tokens[rank])] = rank;
  }
  Json merges = Json::array();
  for (const std::string_view token : tokens) {
    if (const std::optional<size_t> cut = FindLastMerge(token, ranks)) {
      merges.push_back(ToByteLevel(token.substr(0, *cut)) + " " + ToByteLevel(token.substr(*cut)));
    }
  }
  return Json{{"type", "BPE"},
              {"ignore_merges", true},
              {"vocab", std::move(vocabulary)},
              {"merges", std::move(merges)}};
}

// Their ids have gaps, so they join the vocabulary, where a token keeps its id.
absl::StatusOr<Json> AddDescribedTokens(const Json& settings, Json& vocabulary) {
  Json added = Json::array();
  const Json* described = FindMember(settings, "added_tokens_decoder");
  if (described == nullptr) return added;
  const size_t ranked = vocabulary.size();
  for (const auto& [key, token] : described->items()) {
    ASSIGN_OR_RETURN(const std::string text, GetMember<std::string>(token, "content"));
    ASSIGN_OR_RETURN(const bool special, GetMember<bool>(token, "special", false));
    size_t id = 0;
    if (!absl::SimpleAtoi(key, &id) || id < ranked || key != std::to_string(id)) {
      return Invalid("the id of an added token must be at least %d, got \"%.60s\"", ranked, key);
    }
    vocabulary[text] = id;
    added.push_back({{"content", text}, {"special", special}, {"normalized", false}});
  }
  return added;
}

}  // namespace

absl::StatusOr<std::string> ConvertTiktokenFile(const TextDocuments& documents) {
  ASSIGN_OR_RETURN(const Json settings, documents.ParseJson("tokenizer_config.json"));
  const auto rules = GetMember<std::string>(settings, "tokenizer_class").value_or("not named");
  if (rules != "TikTokenTokenizer") {
    return absl::NotFoundError(
        absl::StrFormat("there is no %s, and tiktoken.model stands in only for Kimi's "
                        "TikTokenTokenizer (this one is %.60s)",
                        documents.Describe("tokenizer.json"), rules));
  }
  absl::StatusOr<Json> model = MakeTiktokenModel(documents.files.at("tiktoken.model"));
  RETURN_IF_ERROR(WithContext(model.status(), documents.Describe("tiktoken.model")));
  absl::StatusOr<Json> added = AddDescribedTokens(settings, (*model)["vocab"]);
  RETURN_IF_ERROR(WithContext(added.status(), documents.Describe("tokenizer_config.json")));

  const Json split = {
      {"type", "Split"}, {"behavior", "Isolated"}, {"pattern", {{"Regex", kKimiRegex}}}};
  const Json bytes = {{"type", "ByteLevel"}, {"add_prefix_space", false}, {"use_regex", false}};
  const Json tokenizer = {
      {"added_tokens", *std::move(added)},
      {"pre_tokenizer", {{"type", "Sequence"}, {"pretokenizers", Json::array({split, bytes})}}},
      {"decoder", bytes},
      {"model", *std::move(model)}};
  return tokenizer.dump();
}

}  // namespace bitsift::text
