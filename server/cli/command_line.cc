// CLI11 reports errors by throwing, and they end here.
#include "server/cli/command_line.h"

#include <cstdlib>
#include <limits>
#include <string>

#include "server/cli/commands.h"
#include "server/cli/flags/flag_kinds.h"
#include "server/cli/flags/flag_variables.h"
#include "server/cli/serve/serve.h"

namespace bitsift::cli {
namespace {

constexpr int kMaxBatch = model::ModelOptions::kMaxBatch;

absl::StatusOr<KvType> ParseKvType(const std::string& text) {
  if (text == "f16") return KvType::kF16;
  if (text == "f32") return KvType::kF32;
  if (text == "int8") return KvType::kInt8;
  if (text == "fp8") return KvType::kFp8;
  return Invalid("expected f16, f32, int8 or fp8, got \"%s\"", text);
}

absl::StatusOr<GemmType> ParseActivations(const std::string& text) {
  if (text == "f16") return GemmType::k16Bit;
  if (text == "int8") return GemmType::kInt8;
  if (text == "fp8") return GemmType::kFp8;
  return Invalid("expected f16, int8 or fp8, got \"%s\"", text);
}

absl::StatusOr<bool> ParsePortable(const std::string& text) {
  if (text == "best" || text == "portable") return text == "portable";
  return Invalid("expected best or portable, got \"%s\"", text);
}

absl::StatusOr<model::Speculation> ParseSpeculation(const std::string& text) {
  if (text == "auto") return model::Speculation::kAuto;
  if (text == "off") return model::Speculation::kOff;
  if (text == "ngram") return model::Speculation::kNgram;
  if (text == "mtp") return model::Speculation::kMtp;
  return Invalid("expected auto, off, ngram or mtp, got \"%s\"", text);
}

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

void AddLoadingFlags(CLI::App& app, serving::LoadSettings& flags) {
  AddParsed(app, "--quantize", flags.weights.quantize, ParseFormat,
            "int4, int8, int4+4, fp8 and more; int4g128 sets the group")
      ->type_name("FORMAT");
  AddParsed(app, "--quantize-head", flags.weights.quantize_head, ParseFormat,
            "For the embedding and head (default: 8 bits)")
      ->type_name("FORMAT");
  AddDeviceFlags(app, flags);
  AddParsed(app, "--kv-cache", flags.kv_type, ParseKvType, "f16, f32, int8 or fp8")
      ->type_name("TYPE")
      ->default_str("f16");
  AddParsed(app, "--activations", flags.gpu.activations, ParseActivations,
            "f16, int8 or fp8, for a GPU's large batches")
      ->type_name("TYPE")
      ->default_str("f16");
  AddParsed(app, "--cuda-kernels", flags.gpu.portable, ParsePortable,
            "best, or portable for no wgmma or dependent launch")
      ->type_name("KIND")
      ->default_str("best");
  AddNumber(app, "--cuda-tune-seconds", flags.gpu.tune_seconds, 0.0, 3600.0,
            "The most time for choosing a GPU's kernels by timing them; 0 takes the built-in ones");
  app.add_flag("--deterministic", flags.gpu.deterministic,
               "Make a GPU's results independent of the batch");
  AddNumber(app, "--stochastic-rounding", flags.weights.rounding_seed, uint64_t{0},
            std::numeric_limits<uint64_t>::max(), "Quantize with random rounding, from this seed");
  AddNumber(app, "--expert-cache-mb", flags.expert_cache_mb, 1, kMaxTokens,
            "Keep experts on the host, and this much on the GPU");
  app.add_flag("--full-head", flags.full_head, "Read all of the head for every token");
  app.add_flag("--random-weights", flags.weights.random, "Make up weights from config.json alone");
}

void AddModelFlags(CLI::App& app, serving::LoadSettings& flags) {
  app.add_option("MODEL", flags.model, kModelHelp)->required()->type_name("");
  AddLoadingFlags(app, flags);
}

void AddSpeculationFlags(CLI::App& app, serving::LoadSettings& flags) {
  constexpr int kMostDraftTokens = 31;
  AddParsed(app, "--speculate", flags.speculation, ParseSpeculation,
            "Guess tokens ahead, which changes none: auto, off, ngram or mtp")
      ->type_name("MODE")
      ->default_str(flags.speculation == model::Speculation::kAuto ? "auto" : "off");
  AddParsed(app, "--draft", flags.draft, ParseNotEmpty,
            "A small model with the same tokenizer, to guess with")
      ->type_name("MODEL");
  AddNumber(app, "--draft-tokens", flags.draft_tokens, 1, kMostDraftTokens,
            "Always guess up to this many (default: as many as pay)");
}

// Asking for drafts turns speculation on where it is off by default.
void SettleSpeculation(const CLI::App& app, serving::LoadSettings& flags) {
  if (flags.draft.empty() && flags.draft_tokens == 0) return;
  if (app.count("--speculate") == 0) flags.speculation = model::Speculation::kAuto;
  // So that one flag turns it off, whatever the environment says.
  if (flags.speculation == model::Speculation::kOff) flags.draft.clear();
  if (!flags.draft.empty() && flags.speculation != model::Speculation::kAuto)
    throw CLI::ValidationError("--draft", "it goes only with --speculate auto");
}

void AddPortFlags(CLI::App& app, ServeFlags& flags) {
  const auto add = [&app](const char* name, auto& target, const char* type, const char* help) {
    AddParsed(app, name, target, ParseNotEmpty, help)->type_name(type);
  };
  AddParsed(app, "--grpc", flags.grpc, api::ListenAddress::Parse, "Port 0 picks a free one")
      ->type_name("HOST:PORT")
      ->default_str(kDefaultGrpcAddress);
  AddParsed(app, "--http", flags.http, ParseHttp, "For the OpenAI API, probes and metrics; or off")
      ->type_name("HOST:PORT")
      ->default_str(kDefaultHttpAddress);
  AddParsed(app, "--compression", flags.compression, ParseOnOrOff, "Accept compressed requests")
      ->type_name("on|off")
      ->default_str("on");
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
  AddLoadingFlags(app, flags.model);
  AddSpeculationFlags(app, flags.model);
  app.add_option("--name", flags.name, "What clients call the model")->type_name("NAME");
  app.add_option("--chat-template", flags.chat_template,
                 "A Jinja file, in place of the model's own")
      ->type_name("FILE");
  AddNumber(app, "--context", flags.context, 2, kMaxTokens,
            "Tokens in a request (default: the model's)");
  CLI::Option* cache = AddNumber(app, "--kv-cache-mb", flags.kv_cache_mb, 1, kMaxTokens,
                                 "The size of the KV cache, in MiB");
  AddNumber(app, "--memory-fraction", flags.memory_fraction, 0.001, 1.0,
            "The share of free memory to use")
      ->excludes(cache);
  AddPortFlags(app, flags);
  AddOperatingFlags(app, flags);
}

void AddBenchFlags(CLI::App& app, BenchFlags& flags) {
  AddModelFlags(app, flags.model);
  AddSpeculationFlags(app, flags.model);
  app.parse_complete_callback([&app, &flags] { SettleSpeculation(app, flags.model); });
  app.add_option("--text", flags.text, "Take the prompts from this file (default: random tokens)")
      ->type_name("FILE");
  AddNumber(app, "--prompt-tokens", flags.prompt_tokens, 1, kMaxTokens, "Read by each stream");
  AddNumber(app, "--new-tokens", flags.new_tokens, 1, kMaxTokens, "Generated by each stream");
  AddNumber(app, "--streams", flags.streams, 1, kMaxBatch, "Requests that run at once");
  AddNumber(app, "--repeat", flags.repeat, 1, kMaxCount, "Timed runs; the median is reported");
  app.add_flag("--decode-only", flags.decode_only, "Read the prompts once, and time only decoding");
  AddWeightBitsFlag(app, flags.weight_bits);
  AddJsonFlag(app, flags.json);
}

void AddEvalFlags(CLI::App& app, EvalFlags& flags) {
  AddModelFlags(app, flags.model);
  app.add_option("--text", flags.text, "Plain text or JSON records, to score")
      ->required()
      ->type_name("FILE");
  AddNumber(app, "--context", flags.context, 2, kMaxTokens,
            absl::StrFormat("Tokens in a window (default: up to %d)", EvalFlags::kUsualContext));
  AddNumber(app, "--windows", flags.windows, 1, kMaxTokens, "Score only the first N windows");
  app.add_option("--baseline", flags.baseline, "Compare with this model, unquantized")
      ->type_name("MODEL");
  AddWeightBitsFlag(app, flags.weight_bits);
  app.add_flag("--check-head", flags.check_head,
               "Compare the selective head's picks with the whole head's")
      ->excludes("--baseline");
  AddJsonFlag(app, flags.json);
}

void AddInspectFlags(CLI::App& app, InspectFlags& flags) {
  AddModelFlags(app, flags.model);
  AddJsonFlag(app, flags.json);
}

// The subcommands, and which of them was chosen.
class Parser {
 public:
  explicit Parser(const char* program)
      : app_("Serves quantized language models over gRPC.", "bitsift") {
    app_.set_version_flag("--version", "bitsift " BITSIFT_VERSION);
    app_.require_subcommand(0, 1);
    app_.footer(
        "`bitsift SUBCOMMAND --help` lists a subcommand's options. Each is also a variable:\n"
        "BITSIFT_MAX_BATCH=8 is --max-batch 8.");
    // The last of a repeated flag wins, so that a script's defaults can be overridden.
    app_.option_defaults()->multi_option_policy(CLI::MultiOptionPolicy::TakeLast);

    AddCommand(app_, chosen_, "serve", "Serve models over gRPC", AddServeFlags, RunServe,
               {.program = program});
    AddClientCommands(app_, chosen_);
    AddQuantizeCommand(app_, chosen_);
    AddCommand(app_, chosen_, "bench", "Measure a model's speed", AddBenchFlags, RunBench);
    AddCommand(app_, chosen_, "eval", "Measure a model's perplexity on a text", AddEvalFlags,
               RunEval);
    AddCommand(app_, chosen_, "inspect", "List a model's tensors and their formats",
               AddInspectFlags, RunInspect);
  }

  absl::StatusOr<Command> Parse(int argc, const char* const* argv) {
    ReadFlagsFromVariables(app_, {argv, argv + argc});
    try {
      app_.parse(argc, argv);
    } catch (const CLI::CallForVersion& version) {
      return Print(absl::StrCat(version.what(), "\n"));
    } catch (const CLI::CallForHelp&) {
      return Print(app_.help());
    } catch (const CLI::ExtrasError&) {
      // Its own message lists them backwards.
      const std::string first = app_.remaining(true).at(0);
      if (first.starts_with('-')) return Mistake("unknown option " + first);
      if (app_.get_subcommands().empty()) return Mistake("unknown command " + first);
      return Mistake(absl::StrFormat("unexpected \"%s\"; text with spaces needs quotes", first));
    } catch (const CLI::ParseError& error) {
      return Mistake(error.what());
    }
    return chosen_ ? chosen_ : Print(app_.help());
  }

 private:
  absl::Status Mistake(const std::string& message) const {
    const std::vector<CLI::App*> given = app_.get_subcommands();
    if (given.empty()) return Invalid("%s (see `bitsift --help`)", message);
    // The flag at fault may be one that the user never typed.
    std::string variables;
    for (const CLI::Option* option : given[0]->get_options()) {
      const char* value = std::getenv(option->get_envname().c_str());
      if (value != nullptr && message.find(option->get_name()) != std::string::npos) {
        absl::StrAppend(&variables, option->get_envname(), " is set; ");
      }
    }
    return Invalid("%s (%ssee `bitsift %s --help`)", message, variables, given[0]->get_name());
  }

  static Command Print(const std::string& text) {
    return [text] {
      absl::PrintF("%s", text);
      return absl::OkStatus();
    };
  }

  CLI::App app_;
  Command chosen_;
};

}  // namespace

absl::StatusOr<Command> ParseCommandLine(int argc, const char* const* argv) {
  return Parser(argv[0]).Parse(argc, argv);
}

}  // namespace bitsift::cli
