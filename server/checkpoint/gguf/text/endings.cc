#include "server/checkpoint/gguf/text/endings.h"

#include <algorithm>
#include <array>

namespace bitsift {
namespace {

constexpr auto kEndings = std::to_array<std::string_view>({
    // Of a text.
    "<|endoftext|>",
    "<|end_of_text|>",
    "</s>",
    "<eos>",
    "[EOS]",
    "<\uFF5Cend\u2581of\u2581sentence\uFF5C>",
    // Of a turn.
    "<|eot_id|>",
    "<|eot|>",
    "<|im_end|>",
    "<|ifm|im_end|>",
    "<|end|>",
    "<end_of_turn>",
    "<end_of_utterance>",
    "<turn|>",
    "<EOT>",
    "_<EOT>",
    "[EOT]",
    "[e~[",
    "<|return|>",
    "<|flush|>",
    // Of a message that calls a tool.
    "<|eom_id|>",
    "<|call|>",
    "<|calls|>",
    "<|tool_response>",
    // Of a file, in models of code: padding, or the start of another repository or file.
    "<|fim_pad|>",
    "<fim-pad>",
    "<fim_pad>",
    "<PAD>",
    "[PAD]",
    "<|fim_repo|>",
    "<|repo_name|>",
    "<fim-repo>",
    "<REPO>",
    "<reponame>",
    "<|file_sep|>",
    "<|plamo:file_separator|>",
});

// In the Harmony format and its like, <|end|> only parts the messages of one reply.
bool EndPartsMessages(const GgufVocabulary& vocabulary) {
  const auto has = [&](std::string_view text) {
    return std::ranges::find(vocabulary.tokens, text) != vocabulary.tokens.end();
  };
  return (has("<|call|>") || has("<|calls|>")) && (has("<|return|>") || has("<|flush|>"));
}

}  // namespace

std::vector<int64_t> FindEndings(const GgufVocabulary& vocabulary, std::vector<int64_t> named,
                                 std::string_view chat_template) {
  std::vector<int64_t> ids = std::move(named);
  for (int64_t id = 0; id < std::ssize(vocabulary.tokens); ++id) {
    const std::string_view token = vocabulary.tokens[id];
    // To Gemma and Qwen it is HTML's tag, at which llama.cpp wrongly stops.
    const bool is_html = token == "</s>" && vocabulary.kinds[id] != GgufVocabulary::kControl &&
                         chat_template.find(token) == std::string_view::npos;
    if (!is_html && std::ranges::find(kEndings, token) != kEndings.end()) ids.push_back(id);
  }
  if (EndPartsMessages(vocabulary)) {
    std::erase_if(ids, [&](int64_t id) { return vocabulary.tokens[id] == "<|end|>"; });
  }
  std::ranges::sort(ids);
  ids.erase(std::unique(ids.begin(), ids.end()), ids.end());
  return ids;
}

}  // namespace bitsift
