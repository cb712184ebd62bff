#include "clients/cpp/loadtest/workload.h"

#include <random>
#include <utility>

#include "clients/cpp/replies.h"

namespace bitsift {

Workload RandomWorkload(v1::GenerateRequest settings, int prompt_tokens, int vocabulary,
                        uint64_t seed) {
  settings.set_ignore_eos(true);
  return [=, random = std::mt19937_64(seed)]() mutable {
    v1::GenerateRequest request = settings;
    v1::Tokens& tokens = *request.mutable_tokens();
    for (int i = 0; i < prompt_tokens; ++i) tokens.add_ids(random() % vocabulary);
    return request;
  };
}

Workload FileWorkload(v1::GenerateRequest settings, std::vector<Prompt> prompts, bool as_chat) {
  return [settings = std::move(settings), prompts = std::move(prompts), as_chat,
          next = size_t{0}]() mutable {
    const Prompt& prompt = prompts[next++ % prompts.size()];
    v1::GenerateRequest request = settings;
    if (prompt.max_tokens) request.set_max_tokens(*prompt.max_tokens);
    if (prompt.text.empty()) {
      for (const auto& [role, content] : prompt.messages) AddMessage(role, content, request);
    } else if (as_chat) {
      AddMessage("user", prompt.text, request);
    } else {
      request.set_prompt(prompt.text);
    }
    return request;
  };
}

}  // namespace bitsift
