// The flags of the commands that talk to a server.
#include <limits>
#include <string>

#include "clients/cpp/commands.h"
#include "server/api/listen_address.h"
#include "server/cli/flag_kinds.h"
#include "server/engine/request.h"

namespace bitsift {
namespace {

// gRPC would take a name with no port to mean port 443.
absl::StatusOr<std::string> ParseServer(const std::string& text) {
  RETURN_IF_ERROR(ListenAddress::Parse(text).status());
  return text;
}

void AddReplyFlags(CLI::App& app, ReplyFlags& flags) {
  constexpr float kMaxPenalty = SamplingOptions::kMaxPenalty;
  constexpr int32_t kMaxInt = std::numeric_limits<int32_t>::max();
  AddParsed(app, "--server", flags.server, ParseServer, "")
      ->type_name("HOST:PORT")
      ->default_str(flags.server);
  app.add_option("--model", flags.model, "Refuse to use any other model")->type_name("NAME");
  app.add_option("--system", flags.system, "A system message")->type_name("TEXT");
  AddNumber(app, "--max-tokens", flags.max_tokens, 1, kMaxInt, "The longest reply");
  AddNumber(app, "--temperature", flags.temperature, 0.0F, 1e6F, "0 takes the likeliest token");
  AddNumber(app, "--top-p", flags.top_p, 0.0F, 1.0F, "Keep this much of the probability");
  AddNumber(app, "--top-k", flags.top_k, 0, kMaxInt, "Keep this many tokens; 0 keeps all");
  AddNumber(app, "--min-p", flags.min_p, 0.0F, 1.0F, "Drop tokens below this share of the best");
  AddNumber(app, "--repetition-penalty", flags.repetition_penalty, 1 / kMaxPenalty, kMaxPenalty,
            "Scales down tokens already seen; 1 is off");
  AddNumber(app, "--presence-penalty", flags.presence_penalty, -kMaxPenalty, kMaxPenalty,
            "Taken once from tokens in the reply");
  AddNumber(app, "--frequency-penalty", flags.frequency_penalty, -kMaxPenalty, kMaxPenalty,
            "Taken for each time a token is in the reply");
  AddNumber(app, "--seed", flags.seed, uint64_t{0}, std::numeric_limits<uint64_t>::max(),
            "Makes sampling repeatable");
  app.add_option("--stop", flags.stop, "End the reply before this; may be repeated")
      ->type_name("TEXT")
      ->allow_extra_args(false)
      ->take_all();
  app.add_flag("--ignore-eos", flags.ignore_eos, "Carry on past the end-of-text token");
  AddWeightBitsFlag(app, flags.weight_bits);
  app.footer("Sampling settings that are not given are the model's own.");
}

void AddGenerateFlags(CLI::App& app, GenerateFlags& flags) {
  app.add_option("PROMPT", flags.prompt, "A message for a chat model, or a text for another")
      ->required()
      ->type_name("");
  AddReplyFlags(app, flags.reply);
  app.add_flag("--raw", flags.raw, "Continue PROMPT as it is, with no chat template")
      ->excludes("--system");
  AddJsonFlag(app, flags.json);
  app.add_flag("--logprobs", flags.logprobs, "Add each token's log-probability")->needs("--json");
}

}  // namespace

void AddClientCommands(CLI::App& app, Command& chosen) {
  AddCommand(app, chosen, "generate", "Ask a server for one reply", AddGenerateFlags, RunGenerate);
  AddCommand(app, chosen, "chat", "Hold a conversation with a server", AddReplyFlags, RunChat);
}

}  // namespace bitsift
