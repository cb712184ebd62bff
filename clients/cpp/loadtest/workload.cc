#include "clients/cpp/loadtest/workload.h"

#include <random>
#include <string>
#include <utility>

#include "absl/strings/str_split.h"

namespace bitsift {
namespace {

std::string RandomWords(int count, std::mt19937_64& random) {
  static const std::vector<std::string> words = absl::StrSplit(
      "time year people way day man thing woman life child world school state family student group "
      "country problem hand part place case week company system program question work number night "
      "point home water room mother area money story fact month lot right study book eye job word "
      "business issue side kind head house service friend father power hour game line end member "
      "law car city name team minute idea body back face level office door health person art war "
      "history party result change morning reason research girl moment air teacher force good new "
      "first last long great little own other old big high small large next early young few public "
      "same able have say get make go know take see come think look want give use find tell ask "
      "seem feel try leave call keep let begin help talk turn start show hear play run move live "
      "bring write sit stand lose pay meet learn lead watch follow stop speak read grow open walk",
      ' ');
  std::string text;
  for (int i = 0; i < count; ++i)
    text.append(i > 0 ? " " : "").append(words[random() % words.size()]);
  return text;
}

// The reply before the question is only a place for the server's.
void AddLaterQuestion(std::string question, text::Chat& script) {
  script.messages.push_back({"assistant"});
  script.messages.push_back({"user", std::move(question)});
}

}  // namespace

Workload RandomTokenWorkload(v1::GenerateRequest settings, int prompt_tokens, int vocabulary,
                             uint64_t seed) {
  settings.set_ignore_eos(true);
  return [=, random = std::mt19937_64(seed)]() mutable {
    v1::GenerateRequest request = settings;
    v1::Tokens& tokens = *request.mutable_tokens();
    for (int i = 0; i < prompt_tokens; ++i) tokens.add_ids(random() % vocabulary);
    return Conversation(std::move(request));
  };
}

Workload RandomWordWorkload(v1::GenerateRequest settings, RandomChatShape shape, uint64_t seed) {
  settings.set_ignore_eos(true);
  std::mt19937_64 random(seed);
  text::Chat opening;
  if (shape.system_words > 0) {
    opening.messages.push_back({"system", RandomWords(shape.system_words, random)});
  }
  return [=]() mutable {
    v1::GenerateRequest request = settings;
    if (shape.raw) {
      request.set_prompt(RandomWords(shape.words, random));
      return Conversation(std::move(request));
    }
    text::Chat script = opening;
    script.messages.push_back({"user", RandomWords(shape.words, random)});
    for (int i = 1; i < shape.turns; ++i)
      AddLaterQuestion(RandomWords(shape.words, random), script);
    return Conversation::Replay(std::move(request), std::move(script), shape.turns);
  };
}

Workload FileWorkload(v1::GenerateRequest settings, std::vector<records::Record> prompts,
                      FileUse use) {
  return [settings = std::move(settings), prompts = std::move(prompts), use,
          next = size_t{0}]() mutable {
    const records::Record& prompt = prompts[next++ % prompts.size()];
    v1::GenerateRequest request = settings;
    if (prompt.max_tokens) request.set_max_tokens(*prompt.max_tokens);
    if (!use.as_chat && !prompt.text.empty()) {
      request.set_prompt(prompt.text);
      return Conversation(std::move(request));
    }
    text::Chat script = prompt.chat;
    if (!prompt.is_chat()) script.messages.push_back({"user", prompt.text});
    if (use.turns == 0) return Conversation::Whole(std::move(request), script);
    for (const std::string& question : prompt.later_questions) AddLaterQuestion(question, script);
    return Conversation::Replay(std::move(request), std::move(script), use.turns);
  };
}

}  // namespace bitsift
