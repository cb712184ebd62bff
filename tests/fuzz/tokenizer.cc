// The files that describe a model's text. An input is a text, with a section for each file.

#include "server/text/tokenizer/tokenizer.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/utf8.h"
#include "server/text/model_text.h"
#include "server/text/tokenizer/components/pattern.h"
#include "tests/fuzz/properties.h"
#include "tests/fuzz/target.h"

namespace bitsift::fuzz {
namespace {

bool CheckPattern(const std::string& expression, const std::string& text) {
  const absl::StatusOr<text::TextPattern> pattern = text::TextPattern::Regex(expression);
  if (!Accepted(pattern) || FindInvalidUtf8(text)) return false;
  std::optional<size_t> last_end;
  return Accepted(pattern->ForEachMatch(text, [&](text::ByteRange match) {
    REQUIRE(last_end <= match.begin && last_end < match.end);
    REQUIRE(match.begin <= match.end && match.end <= text.size());
    REQUIRE((text[match.begin] & 0xC0) != 0x80 && (text[match.end] & 0xC0) != 0x80);
    last_end = match.end;
    return absl::OkStatus();
  }));
}

bool TryTokenizer(std::string_view input) {
  text::TextDocuments documents = {.files = SplitSections(input)};
  const std::string text = documents.files[""];
  if (const std::string* expression = documents.Find("pattern")) {
    return CheckPattern(*expression, text);
  }
  const absl::StatusOr<text::ModelText> model = text::ModelText::Parse(documents);
  if (!Accepted(model)) return false;
  const std::vector<int32_t> ids = CheckModelText(*model, text);

  for (auto& [name, contents] : documents.files) contents = AsOnWindows(contents);
  const absl::StatusOr<text::ModelText> again = text::ModelText::Parse(documents);
  REQUIRE(again.ok() && again->defaults().eos_ids == model->defaults().eos_ids);
  REQUIRE(again->tokenizer().Encode(text).value_or(std::vector<int32_t>()) == ids);
  return true;
}

// Edits should fall on the settings, and not on hundreds of tokens that are all alike.
Json WithFewTokens(Json file) {
  Json& model = file["model"];
  Json tokens = Json::object();
  for (const auto& [token, id] : model["vocab"].items()) {
    if (IsSampleToken(token)) tokens[token] = id;
  }
  Json merges = Json::array();
  for (const Json& merge : model["merges"]) {
    std::string joined = merge.is_string()
                             ? merge.get<std::string>()
                             : merge[0].get<std::string>() + merge[1].get<std::string>();
    std::erase(joined, ' ');
    if (tokens.contains(joined)) merges.push_back(merge);
  }
  Json& added = file["added_tokens"];
  for (const Json& token : added) tokens[token["content"].get<std::string>()] = token["id"];
  if (added.size() > 4) added.erase(added.begin() + 2, added.end() - 2);
  model["vocab"] = tokens;
  model["merges"] = merges;
  return file;
}

std::vector<std::string> TokenizerExamples() {
  const std::string text = std::string(kSampleText);
  std::vector<std::string> examples;
  for (const std::string& folder : ListFixtures("text")) {
    Sections files = ReadFixture(folder);
    if (!files.contains("tokenizer.json")) continue;
    std::erase_if(files, [](const auto& file) { return file.first.ends_with(".jinja"); });
    files["tokenizer.json"] = WithFewTokens(Json::parse(files["tokenizer.json"])).dump();
    files[""] = text;
    examples.push_back(JoinSections(files));
  }
  examples.push_back(JoinSections({
      {"", text},
      {"vocab.json", R"({"<|endoftext|>": 0, "t": 1, "h": 2, "e": 3, "th": 4, "the": 5})"},
      {"merges.txt", "#version: 0.2\nt h\nth e\n"},
      {"added_tokens.json", R"({"<s>": 6, "</s>": 7})"},
      {"special_tokens_map.json", R"({"eos_token": {"content": "</s>"}, "bos_token": "<s>"})"},
      {"tokenizer_config.json", R"({"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": true,
          "added_tokens_decoder": {"6": {"content": "<s>", "lstrip": true, "special": true}},
          "extra_special_tokens": {"image_token": "<i>"}, "chat_template": [
          {"name": "default", "template": "{% for m in messages %}{{ m.content }}</s>{% endfor %}"},
          {"name": "tool_use", "template": "{{ tools }}"}]})"},
      {"generation_config.json", R"({"do_sample": true, "temperature": 0.6, "top_p": 0.9,
          "top_k": 20, "min_p": 0.1, "repetition_penalty": 1.1, "suppress_tokens": [1]})"},
  }));
  examples.push_back(JoinSections({
      {"", text},
      {"vocab.json", R"({"t": 0, "h": 1, "th": 2})"},
      {"merges.txt", "t h"},
      {"config.json", R"({"model_type": "gpt2", "eos_token_id": [2, 1], "num_beams": 2})"},
      {"chat_template.json", R"({"chat_template": "{{ messages }}"})"},
      {"additional_chat_templates/tool_use.jinja", "{{ tools }}\n"},
  }));
  examples.push_back(JoinSections({
      {"", text},
      {"tiktoken.model", "dA== 0\naA== 1\nZQ== 2\nIA== 3\ndGhl 4\ndGg= 5\nIHRoZQ== 6\n"},
      {"tokenizer_config.json", R"({"tokenizer_class": "TikTokenTokenizer", "eos_token": "</s>",
          "added_tokens_decoder": {"7": {"content": "</s>", "special": true},
          "9": {"content": "<s>"}}})"},
  }));
  for (const char* pattern : {R"((?i:'s|'t)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|\s*[\r\n]+)",
                              R"(\s+(?!\S)|(?<=e)|^[\x{4e00}-\x{9fa5}]*$)",
                              R"(\p{Han}+|[\p{L}&&[^\p{Han}e]]+|(?:\r?\n)+)"}) {
    examples.push_back(JoinSections({{"", text}, {"pattern", pattern}}));
  }
  return examples;
}

}  // namespace

const Target kTokenizer = {"tokenizer", TryTokenizer, TokenizerExamples, R"dictionary(
    NFC NFD NFKC NFKD Prepend Replace ByteLevel Split Digits Metaspace TemplateProcessing Fuse Strip
    ByteFallback Sequence Removed Isolated MergedWithPrevious MergedWithNext Contiguous Regex String
    never first always invert split lstrip rstrip single_word normalized special ignore_merges
    fuse_unk unk_token byte_fallback dropout add_bos_token eos_token_id chat_template <0x41> <0xC3>
    \\s* (?=e) (?<!t) \Q \E \c \G \X \R \K (*ACCEPT) (*SKIP) (*CRLF) (?x) (?R) [^ ] | * + ? {2,} &&
    )dictionary"};

}  // namespace bitsift::fuzz
