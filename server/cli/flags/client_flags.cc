#include "server/cli/flags/client_flags.h"

#include <algorithm>
#include <limits>
#include <string>

#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "server/api/transport/listen_address.h"

namespace bitsift::cli {
namespace {

absl::StatusOr<std::optional<uint64_t>> ParseSeed(const std::string& text) {
  if (text == "-1") return std::optional<uint64_t>();
  if (uint64_t seed = 0; absl::SimpleAtoi(text, &seed)) return std::optional(seed);
  return Invalid("expected a whole number from -1 to %d, got \"%s\"", UINT64_MAX, text);
}

constexpr int32_t kMaxInt = std::numeric_limits<int32_t>::max();

// gRPC would take a name with no port to mean port 443.
absl::StatusOr<std::string> ParseServer(const std::string& text) {
  RETURN_IF_ERROR(api::ListenAddress::Parse(text).status());
  return text;
}

absl::StatusOr<std::vector<int32_t>> ParseIds(const std::string& text) {
  std::vector<int32_t> ids;
  for (const absl::string_view id : absl::StrSplit(text, ',')) {
    if (!absl::SimpleAtoi(id, &ids.emplace_back()))
      return Invalid("expected token ids with commas between them, got \"%s\"", text);
  }
  return ids;
}

void AddThinkingFlags(CLI::App& app, ReplyFlags& flags) {
  app.add_option("--reasoning-effort", flags.reasoning_effort, "Such as high; none is no thinking")
      ->type_name("WORD");
  AddNumber(app, "--thinking-budget", flags.thinking_budget, 0, kMaxInt,
            "The most tokens of reasoning");
  app.add_option("--template-variables", flags.template_variables, "An object, for the template")
      ->type_name("JSON");
}

void AddReplyFlags(CLI::App& app, ReplyFlags& flags) {
  AddServerFlags(app, flags.server, flags.access);
  AddModelNameFlag(app, flags.model);
  app.add_option("--system", flags.system, "A system message")->type_name("TEXT");
  AddNumber(app, "--max-tokens", flags.max_tokens, 1, kMaxInt, "The longest reply");
  AddNumber(app, "--min-tokens", flags.min_tokens, 0, kMaxInt, "The shortest reply");
  for (const sampling::SettingInfo& setting : sampling::kSettings)
    AddSettingFlag(app, setting, flags);
  AddParsed(app, "--seed", flags.seed, ParseSeed, "Makes sampling repeatable; -1 is none")
      ->type_name("N");
  app.add_option("--stop", flags.stop, "End the reply before this; may be repeated")
      ->type_name("TEXT")
      ->allow_extra_args(false)
      ->take_all();
  AddParsed(app, "--stop-token-ids", flags.stop_token_ids, ParseIds, "End it at these tokens")
      ->type_name("N,...");
  app.add_flag("--ignore-eos", flags.ignore_eos, "Carry on past the end-of-text token");
  AddWeightBitsFlag(app, flags.weight_bits);
  AddThinkingFlags(app, flags);
  app.footer("Sampling settings that are not given are the model's own.");
}

void AddGenerateFlags(CLI::App& app, GenerateFlags& flags) {
  app.add_option("PROMPT", flags.prompt, "A message for a chat model, or a text for another")
      ->required()
      ->type_name("");
  AddReplyFlags(app, flags.reply);
  app.add_flag("--raw", flags.raw, "Continue PROMPT as it is, with no chat template")
      ->excludes("--system", "--reasoning-effort", "--thinking-budget", "--template-variables");
  AddJsonFlag(app, flags.json);
  app.add_flag("--logprobs", flags.logprobs, "Add each token's log-probability")->needs("--json");
}

void AddHealthFlags(CLI::App& app, HealthFlags& flags) {
  AddServerFlags(app, flags.server, flags.access);
  app.add_flag("--live", flags.live, "Ask whether it is alive, and not whether it is ready");
  AddNumber(app, "--timeout", flags.timeout, 0.001, kWeek, "Seconds to wait for the answer");
  app.footer(
      "It works in a server's own environment: without --server it follows BITSIFT_GRPC, it sends\n"
      "no key, and with --tls-cert and no --tls-ca it does not verify that server's certificate.");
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

void AddModelNameFlag(CLI::App& app, std::string& model) {
  app.add_option("--model", model, "Which model, if the server has several")->type_name("NAME");
}

void AddSettingFlag(CLI::App& app, const sampling::SettingInfo& setting, ReplyFlags& flags) {
  constexpr float kMostReal = 1e6;  // reads better in an error than the largest float
  const std::string flag = "--" + absl::StrReplaceAll(setting.name, {{"_", "-"}});
  std::optional<double>& value = flags.sampling[setting.name];
  if (setting.is_integer()) {
    AddNumber(app, flag, value, static_cast<int32_t>(setting.least),
              static_cast<int32_t>(std::min<double>(setting.most, kMaxInt)), setting.help);
  } else {
    AddNumber(app, flag, value, setting.least, std::min(setting.most, kMostReal), setting.help);
  }
}

void AddClientCommands(CLI::App& app, Command& chosen) {
  AddCommand(app, chosen, "generate", "Ask a server for one reply", AddGenerateFlags, RunGenerate);
  AddCommand(app, chosen, "chat", "Hold a conversation with a server", AddReplyFlags, RunChat);
  AddCommand(app, chosen, "health", "Ask whether a server is ready", AddHealthFlags, RunHealth);
  AddCommand(app, chosen, "models", "List a server's models", AddModelsFlags, RunModels);
  AddCommand(app, chosen, "load", "Have a server load or replace a model", AddLoadFlags, RunLoad);
  AddCommand(app, chosen, "unload", "Have a server drop a model", AddUnloadFlags, RunUnload);
}

}  // namespace bitsift::cli
