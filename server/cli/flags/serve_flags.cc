#include "server/cli/flags/serve_flags.h"

#include <string>

#include "server/cli/flags/flag_variables.h"
#include "server/cli/flags/model_flags.h"

namespace bitsift::cli {
namespace {

absl::StatusOr<HttpFlag> ParseHttp(const std::string& text) {
  if (text == "off") return HttpFlag{.address = std::nullopt, .given = true};
  ASSIGN_OR_RETURN(const api::ListenAddress address, api::ListenAddress::Parse(text));
  return HttpFlag{.address = address, .given = true};
}

absl::StatusOr<bool> ParseOnOrOff(const std::string& text) {
  if (text == "on" || text == "off") return text == "on";
  return Invalid("expected on or off, got \"%s\"", text);
}

absl::StatusOr<bool> ParseIsJson(const std::string& text) {
  if (text == "text" || text == "json") return text == "json";
  return Invalid("expected text or json, got \"%s\"", text);
}

absl::StatusOr<LogLevel> ParseLogLevel(const std::string& text) {
  if (text == "info") return LogLevel::kInfo;
  if (text == "warning") return LogLevel::kWarning;
  if (text == "error") return LogLevel::kError;
  return Invalid("expected info, warning or error, got \"%s\"", text);
}

void AddPortFlags(CLI::App& app, ServeFlags& flags) {
  const FlagHeading ports(app, "Ports");
  const auto add = [&app](const char* name, auto& target, const char* type, const char* help) {
    AddParsed(app, name, target, ParseNotEmpty, help)->type_name(type);
  };
  AddParsed(app, "--grpc", flags.grpc, api::ListenAddress::Parse,
            "For gRPC; port 0 picks a free one")
      ->type_name("HOST:PORT")
      ->default_str(kDefaultGrpcAddress);
  AddParsed(app, "--http", flags.http, ParseHttp, "For the page, the HTTP APIs and metrics; or off")
      ->type_name("HOST:PORT")
      ->default_str(kDefaultHttpAddress);
  AddParsed(app, "--compression", flags.compression, ParseOnOrOff, "Accept compressed requests")
      ->type_name("on|off")
      ->default_str("on");
  const FlagHeading heading(app, "Security");
  SecurityFlags& security = flags.security;
  add("--tls-cert", security.tls_certificate, "FILE", "Serve both ports with TLS");
  add("--tls-key", security.tls_key, "FILE", "The certificate's private key");
  add("--tls-client-ca", security.tls_client_authorities, "FILE",
      "Require client certificates from this authority");
  add("--api-key", security.user.keys, "KEY,...", "Require one of these bearer keys");
  add("--api-keys-file", security.user.file, "FILE", "The same, with a key on each line");
  AddParsed(app, "--allow-origin", security.origins, serving::ParseOrigins,
            "Let web pages from these origins call; or *")
      ->type_name("ORIGIN,...")
      ->join(',');
  AddParsed(app, "--allow-host", security.hosts, serving::ParseHosts,
            "Answer HTTP under these names, beside localhost; or *")
      ->type_name("NAME,...")
      ->join(',');
  add("--admin-dir", flags.admin_folder, "DIR", "Let clients load models from here");
  add("--admin-key", security.admin.keys, "KEY,...", "The keys that may do that");
  add("--admin-keys-file", security.admin.file, "FILE", "The same, with a key on each line");
}

void AddOperatingFlags(CLI::App& app, ServeFlags& flags) {
  constexpr double kDay = 86400;
  const FlagHeading limits(app, "Limits");
  AddNumber(app, "--max-batch", flags.max_batch, 1, kMaxBatch,
            "Requests that a model runs at once");
  AddNumber(app, "--max-queue", flags.max_queue, 0, kMaxCount,
            "Requests that may wait for a model");
  AddNumber(app, "--max-streams", flags.max_streams, 1, kMaxCount, "Calls that may be open");
  AddNumber(app, "--stream-interval-ms", flags.stream_interval_ms, 0, 1000,
            "Least time between two messages of a reply; faster tokens share one");
  AddNumber(app, "--stream-keep-alive-seconds", flags.stream_keep_alive_seconds, 0.0, kDay,
            "How long an HTTP stream may be silent before it gets a comment; 0 is for ever");
  AddNumber(app, "--max-unread-kb", flags.max_unread_kb, 1, kMaxCount,
            "Output held for a slow reader, in KiB");
  AddNumber(app, "--step-timeout-seconds", flags.step_timeout_seconds, 1.0, kDay,
            "How long a GPU's step may take before it counts as hung");
  const FlagHeading heading(app, "Stopping and logging");
  AddNumber(app, "--drain-delay-seconds", flags.drain_delay_seconds, 0.0, kDay,
            "How long new requests are taken after SIGTERM");
  AddNumber(app, "--grace-seconds", flags.grace_seconds, 0.0, kDay,
            "How long live requests get after that");
  AddParsed(app, "--log-format", flags.log.json, ParseIsJson, "text or json")
      ->type_name("FORMAT")
      ->default_str("text");
  AddParsed(app, "--log-level", flags.log.level, ParseLogLevel, "info, warning or error")
      ->type_name("LEVEL")
      ->default_str("info");
}

void AddServeFlags(CLI::App& app, ServeFlags& flags) {
  app.add_option("MODEL", flags.models, absl::StrCat(kModelHelp, "; NAME=MODEL names it"))
      ->take_all()
      ->type_name("");
  app.parse_complete_callback([&app, &flags] {
    RefuseEmptyVariables(app, {"--api-key", "--api-keys-file", "--admin-key", "--admin-keys-file",
                               "--tls-cert", "--tls-key", "--tls-client-ca"});
    flags.unknown_variables = UnknownVariables(app);
    if (flags.models.empty() && flags.admin_folder.empty()) throw CLI::RequiredError("MODEL");
    if (flags.models.empty() && !flags.model.draft.empty())
      throw CLI::ValidationError("--draft", "it is for the first MODEL, and there is none");
    SettleSpeculation(app, flags.model);
    if (flags.models.size() != 1 && !flags.name.empty()) {
      throw CLI::ValidationError("--name", "it is for one model; give several as NAME=MODEL");
    }
  });
  app.add_option("--name", flags.name, "What clients call the model")->type_name("NAME");
  AddServedModelFlags(app, flags);
  AddPortFlags(app, flags);
  AddOperatingFlags(app, flags);
  app.footer(
      "The HTTP port has a page at /, the OpenAI and Anthropic APIs at /v1, and /livez, /readyz "
      "and\n"
      "/metrics. The gRPC port has bitsift's own API and KServe's.");
}

}  // namespace

void AddServedModelFlags(CLI::App& app, ServeFlags& flags) {
  app.add_option("--chat-template", flags.chat_template,
                 "A Jinja file, in place of the model's own")
      ->type_name("FILE");
  AddNumber(app, "--context", flags.context, 2, kMaxTokens,
            "Tokens in a request (default: the model's)");
  AddCacheSizeFlags(app, flags);
  AddLoadingFlags(app, flags.model);
  AddSpeculationFlags(app, flags.model);
}

void AddServeCommand(CLI::App& app, Command& chosen, const char* program) {
  AddCommand(app, chosen, "serve", "Serve models over gRPC and HTTP, with a page to chat in",
             AddServeFlags, RunServe, {.program = program});
}

}  // namespace bitsift::cli
