// The flags of the commands that talk to a server.
#include <cstdlib>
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

void AddServerFlags(CLI::App& app, std::string& server, AccessFlags& access) {
  AddParsed(app, "--server", server, ParseServer, "")->type_name("HOST:PORT")->default_str(server);
  app.add_option("--api-key", access.api_key, "One of the server's keys")->type_name("KEY");
  app.add_flag("--tls", access.tls, "Use TLS, and trust the system's authorities");
  app.add_option("--tls-ca", access.tls_ca, "Use TLS, and trust only these certificates")
      ->type_name("FILE");
  app.add_option("--tls-cert", access.tls_cert, "Use TLS, and show this client certificate")
      ->type_name("FILE");
  app.add_option("--tls-key", access.tls_key, "The private key of --tls-cert")->type_name("FILE");
}

void AddReplyFlags(CLI::App& app, ReplyFlags& flags) {
  constexpr float kMaxPenalty = SamplingOptions::kMaxPenalty;
  constexpr int32_t kMaxInt = std::numeric_limits<int32_t>::max();
  AddServerFlags(app, flags.server, flags.access);
  app.add_option("--model", flags.model, "Which model, if the server has several")
      ->type_name("NAME");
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

void AddHealthFlags(CLI::App& app, HealthFlags& flags) {
  // A container's health check follows its server to another port.
  if (const char* own = std::getenv("BITSIFT_GRPC"); own != nullptr && ParseServer(own).ok()) {
    flags.server = own;
  }
  AddServerFlags(app, flags.server, flags.access);
  app.add_flag("--live", flags.live, "Ask whether it is alive, and not whether it is ready");
  AddNumber(app, "--timeout", flags.timeout, 0.001, 3600.0, "Seconds to wait for the answer");
  app.footer(
      "No key is sent. With --tls-cert and no --tls-ca, the certificate of a server on this\n"
      "machine is not verified, so that the check works in the server's own environment.");
}

void AddModelsFlags(CLI::App& app, ModelsFlags& flags) {
  AddServerFlags(app, flags.server, flags.access);
  AddJsonFlag(app, flags.json);
}

void AddLoadFlags(CLI::App& app, LoadFlags& flags) {
  app.add_option("PATH", flags.path, "A folder or a .gguf file, within the server's --admin-dir")
      ->required()
      ->type_name("");
  AddServerFlags(app, flags.server, flags.access);
  app.add_option("--name", flags.name, "What clients call it (default: the last part of PATH)")
      ->type_name("NAME");
  // CLI11 would take an empty value, which keeps the weights as they are stored, for no value.
  const auto as_given = [](const std::string& text) { return absl::StatusOr<std::string>(text); };
  AddParsed(app, "--quantize", flags.quantize, as_given,
            "As in `serve`; '' keeps the stored format")
      ->type_name("FORMAT");
  AddNumber(app, "--context", flags.context, 2, kMaxTokens, "Tokens in a request");
  AddNumber(app, "--kv-cache-mb", flags.kv_cache_mb, 1, kMaxTokens,
            "The size of the KV cache, in MiB");
  AddJsonFlag(app, flags.json);
  app.footer("Settings that are not given are the server's own.");
}

void AddUnloadFlags(CLI::App& app, UnloadFlags& flags) {
  app.add_option("NAME", flags.name, "As `bitsift models` lists it")->required()->type_name("");
  AddServerFlags(app, flags.server, flags.access);
}

}  // namespace

void AddClientCommands(CLI::App& app, Command& chosen) {
  AddCommand(app, chosen, "generate", "Ask a server for one reply", AddGenerateFlags, RunGenerate);
  AddCommand(app, chosen, "chat", "Hold a conversation with a server", AddReplyFlags, RunChat);
  AddCommand(app, chosen, "health", "Ask whether a server is ready", AddHealthFlags, RunHealth);
  AddCommand(app, chosen, "models", "List a server's models", AddModelsFlags, RunModels);
  AddCommand(app, chosen, "load", "Have a server load or replace a model", AddLoadFlags, RunLoad);
  AddCommand(app, chosen, "unload", "Have a server drop a model", AddUnloadFlags, RunUnload);
}

}  // namespace bitsift
