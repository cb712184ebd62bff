// The flags of `chat` and `generate`.
#include <algorithm>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "server/cli/flags/client_flags.h"
#include "server/cli/flags/model_flags.h"
#include "server/cli/flags/serve_flags.h"
#include "server/cli/serve/local_model.h"

namespace bitsift::cli {
namespace {

// A client's flags, and those of a model to load in place of calling a server.
template <typename ClientFlags>
struct WithModelFlags {
  ClientFlags client;
  std::optional<std::string> model;
  ServeFlags loading;
};

absl::StatusOr<std::optional<uint64_t>> ParseSeed(const std::string& text) {
  if (text == "-1") return std::optional<uint64_t>();
  if (uint64_t seed = 0; absl::SimpleAtoi(text, &seed)) return std::optional(seed);
  return Invalid("expected a whole number from -1 to %d, got \"%s\"", UINT64_MAX, text);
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
  const FlagHeading heading(app, "Reasoning");
  app.add_option("--reasoning-effort", flags.reasoning_effort, "Such as high; none is no thinking")
      ->type_name("WORD");
  AddNumber(app, "--thinking-budget", flags.thinking_budget, 0, kMaxInt,
            "The most tokens of reasoning");
  app.add_option("--template-variables", flags.template_variables, "An object, for the template")
      ->type_name("JSON");
}

void AddSamplingFlags(CLI::App& app, ReplyFlags& flags) {
  const FlagHeading heading(app, "Sampling (the model's own settings by default)");
  for (const sampling::SettingInfo& setting : sampling::kSettings)
    AddSettingFlag(app, setting, flags);
  AddParsed(app, "--seed", flags.seed, ParseSeed, "Makes sampling repeatable; -1 is none")
      ->type_name("N");
}

void AddReplyFlags(CLI::App& app, ReplyFlags& flags) {
  app.add_option("--system", flags.system, "A system message")->type_name("TEXT");
  AddNumber(app, "--max-tokens", flags.max_tokens, 1, kMaxInt, "The longest reply");
  AddNumber(app, "--min-tokens", flags.min_tokens, 0, kMaxInt, "The shortest reply");
  AddNumber(app, "--priority", flags.priority, -kMaxInt, kMaxInt,
            "Among your own requests, the lowest goes first");
  app.add_option("--stop", flags.stop, "End the reply before this; may be repeated")
      ->type_name("TEXT")
      ->allow_extra_args(false)
      ->take_all();
  AddParsed(app, "--stop-token-ids", flags.stop_token_ids, ParseIds, "End it at these tokens")
      ->type_name("N,...");
  app.add_flag("--ignore-eos", flags.ignore_eos, "Carry on past the end-of-text token");
  AddWeightBitsFlag(app, flags.weight_bits);
  AddSamplingFlags(app, flags);
  AddThinkingFlags(app, flags);
  AddServerFlags(app, flags.server, flags.access);
  const FlagHeading heading(app, "Connection");
  AddModelNameFlag(app, flags.model);
}

void AddLocalModelFlags(CLI::App& app, std::optional<std::string>& path, ServeFlags& flags) {
  CLI::Option* model =
      AddParsed(app, "MODEL", path, ParseNotEmpty,
                absl::StrCat(kModelHelp, ", to load here. Without it, a server is asked"))
          ->excludes("--server", "--model");
  const size_t earlier = app.get_options().size();
  const FlagHeading heading(app, "With MODEL");
  AddServedModelFlags(app, flags);
  const std::vector<CLI::Option*> options = app.get_options();
  for (size_t i = earlier; i < options.size(); ++i) options[i]->needs(model);
}

void AddChatFlags(CLI::App& app, WithModelFlags<ReplyFlags>& flags) {
  AddReplyFlags(app, flags.client);
  AddLocalModelFlags(app, flags.model, flags.loading);
  app.parse_complete_callback([&app, &flags] { SettleSpeculation(app, flags.loading.model); });
}

bool LooksLikeModel(const std::string& argument) {
  std::error_code error;
  return argument.find('/') != std::string::npos || std::filesystem::exists(argument, error);
}

// In `generate a/b --quantize int8`, the lone argument is no prompt.
void RefuseModelAsPrompt(const CLI::App& app, const std::string& prompt) {
  const CLI::Option* model = app.get_option("MODEL");
  const auto needs_model = [model](const CLI::Option* option) {
    return !option->empty() && std::ranges::count(option->get_needs(), model) > 0;
  };
  if (model->empty() && LooksLikeModel(prompt) &&
      std::ranges::any_of(app.get_options(), needs_model))
    throw CLI::RequiredError("PROMPT");
}

// In `generate why not`, the first word is no model.
void RefuseUnquotedPrompt(const CLI::App& app, const WithModelFlags<GenerateFlags>& flags) {
  if (!flags.model || !OriginOf(*app.get_option("MODEL")).empty()) return;
  if (LooksLikeModel(*flags.model)) return;
  throw CLI::ValidationError(absl::StrFormat(kNeedsQuotes, flags.client.prompt) +
                             ", and a MODEL before it must be a path or owner/name");
}

void AddGenerateFlags(CLI::App& app, WithModelFlags<GenerateFlags>& all) {
  GenerateFlags& flags = all.client;
  AddReplyFlags(app, flags.reply);
  AddLocalModelFlags(app, all.model, all.loading);
  app.add_option("PROMPT", flags.prompt, "A message for a chat model, or a text for another")
      ->required()
      ->each([&app](const std::string& prompt) { RefuseModelAsPrompt(app, prompt); });
  app.add_flag("--raw", flags.raw, "Continue PROMPT as it is, with no chat template")
      ->excludes("--system", "--reasoning-effort", "--thinking-budget", "--template-variables");
  AddJsonFlag(app, flags.json);
  app.add_flag("--logprobs", flags.logprobs, "Add each token's log-probability")->needs("--json");
  app.parse_complete_callback([&app, &all] {
    RefuseUnquotedPrompt(app, all);
    SettleSpeculation(app, all.loading.model);
  });
}

template <typename ClientFlags>
absl::Status RunWithModel(const WithModelFlags<ClientFlags>& flags,
                          absl::Status (*run)(const ClientFlags&, const Client*)) {
  if (!flags.model) return run(flags.client, /*local=*/nullptr);
  return WithLocalModel(*flags.model, flags.loading,
                        [&](const Client& local) { return run(flags.client, &local); });
}

absl::Status RunChatCommand(const WithModelFlags<ReplyFlags>& flags) {
  absl::Status status = RunWithModel(flags, RunChat);
  if (flags.model || !absl::IsUnavailable(status)) return status;
  return absl::UnavailableError(
      absl::StrCat(status.message(), " (`bitsift chat MODEL` needs no server)"));
}

absl::Status RunGenerateCommand(const WithModelFlags<GenerateFlags>& flags) {
  return RunWithModel(flags, RunGenerate);
}

}  // namespace

void AddReplyCommands(CLI::App& app, Command& chosen) {
  AddCommand(app, chosen, "chat", "Hold a conversation with a model, or with a server",
             AddChatFlags, RunChatCommand);
  AddCommand(app, chosen, "generate", "Ask a model, or a server, for one reply", AddGenerateFlags,
             RunGenerateCommand);
}

}  // namespace bitsift::cli
