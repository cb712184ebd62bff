#include "server/cli/flags/client_flags.h"

#include <algorithm>
#include <string>

#include "absl/strings/str_replace.h"
#include "server/api/transport/listen_address.h"

namespace bitsift::cli {
namespace {

// gRPC would take a name with no port to mean port 443.
absl::StatusOr<std::string> ParseServer(const std::string& text) {
  RETURN_IF_ERROR(api::ListenAddress::Parse(text).status());
  return text;
}

// Where a client on the same machine finds a server that listens at `text`.
absl::StatusOr<std::string> ParseOwnServer(const std::string& text) {
  ASSIGN_OR_RETURN(api::ListenAddress address, api::ListenAddress::Parse(text));
  if (address.port == 0) return kDefaultGrpcAddress;
  // A certificate may list loopback, but never a wildcard address.
  if (address.host == "0.0.0.0") address.host = "127.0.0.1";
  if (address.host == "::") address.host = "::1";
  return address.ToString();
}

void AddHealthFlags(CLI::App& app, HealthFlags& flags) {
  AddServerFlags(app, flags.server, flags.access);
  app.add_flag("--live", flags.live, "Ask whether it is alive, and not whether it is ready");
  AddNumber(app, "--timeout", flags.timeout, 0.001, kWeek, "Seconds to wait for the answer");
  app.footer(
      "It works with a server's own variables or --config: it sends no key, and with --tls-cert "
      "and\n"
      "no --tls-ca it does not verify that server's certificate.");
  const FlagHeading hidden(app, "");
  app.add_option("--http", flags.http);
  app.add_option("--tls-client-ca", flags.tls_client_ca);
  app.parse_complete_callback([&app, &flags] { flags.is_own = app.count("--server") == 0; });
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
  const FlagHeading heading(app, "Connection");
  // Through this flag a client follows its server's variable or key, and --server overwrites it.
  const auto parse_own = [&app](const std::string& text) {
    return ParseOwnServer(app.count("--server") == 0 ? text : kDefaultGrpcAddress);
  };
  AddParsed(app, "--grpc", server, parse_own, "")->group("");
  AddParsed(app, "--server", server, ParseServer, "Its gRPC address")
      ->type_name("HOST:PORT")
      ->default_str(absl::StrCat("BITSIFT_GRPC, or ", kDefaultGrpcAddress));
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
  AddCommand(app, chosen, "health", "Ask whether a server is ready", AddHealthFlags, RunHealth);
  AddCommand(app, chosen, "models", "List a server's models", AddModelsFlags, RunModels);
  AddCommand(app, chosen, "load", "Have a server load or replace a model", AddLoadFlags, RunLoad);
  AddCommand(app, chosen, "unload", "Have a server drop a model", AddUnloadFlags, RunUnload);
}

}  // namespace bitsift::cli
