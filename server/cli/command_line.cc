// The only file that sees CLI11, which is slow to compile, and reports errors by throwing.
#include "server/cli/command_line.h"

#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <charconv>
#include <limits>
#include <memory>
#include <string>
#include <type_traits>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "clients/cpp/commands.h"
#include "server/cli/commands.h"
#include "server/engine/request.h"

namespace bitsift {
namespace {

// Far beyond any use, and small enough that sums and products of flags do not overflow.
constexpr int kMaxTokens = 1 << 24;
constexpr int kMaxCount = 1 << 20;
constexpr int kMaxBatch = ModelOptions::kMaxBatch;
constexpr int kMaxThreads = 1024;

// Adds a flag whose value `parse` turns into a StatusOr of what `target` takes.
template <typename Target, typename Parse>
CLI::Option* AddParsed(CLI::App& app, const std::string& name, Target& target, Parse parse,
                       const std::string& help) {
  const auto store = [name, &target, parse](const std::string& text) {
    const auto value = parse(text);
    if (!value.ok()) throw CLI::ValidationError(name, std::string(value.status().message()));
    target = *value;
  };
  return app.add_option_function<std::string>(name, store, help);
}

// CLI11's own numbers let NaN through a range, and read "010" as 8.
template <typename Target, typename Number>
CLI::Option* AddNumber(CLI::App& app, const std::string& name, Target& target, Number min,
                       Number max, const std::string& help) {
  constexpr bool kWhole = std::is_integral_v<Number>;
  const auto parse = [min, max](const std::string& text) -> absl::StatusOr<Number> {
    Number value = 0;
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
    if (error == std::errc() && *end == '\0' && value >= min && value <= max) return value;
    return Invalid("expected a %s from %s to %s, got \"%s\"", kWhole ? "whole number" : "number",
                   absl::StrCat(min), absl::StrCat(max), text);
  };
  CLI::Option* option = AddParsed(app, name, target, parse, help)->type_name(kWhole ? "N" : "X");
  if constexpr (std::is_arithmetic_v<Target>) {
    // A value that cannot be given stands for a default that the help explains.
    if (target >= min) option->default_str(absl::StrCat(target));
  }
  return option;
}

absl::StatusOr<KvType> ParseKvType(const std::string& text) {
  if (text == "f16") return KvType::kF16;
  if (text == "f32") return KvType::kF32;
  if (text == "int8") return KvType::kInt8;
  if (text == "fp8") return KvType::kFp8;
  return Invalid("expected f16, f32, int8 or fp8, got \"%s\"", text);
}

absl::StatusOr<Activations> ParseActivations(const std::string& text) {
  if (text == "f16") return Activations::k16Bit;
  if (text == "int8") return Activations::kInt8;
  if (text == "fp8") return Activations::kFp8;
  return Invalid("expected f16, int8 or fp8, got \"%s\"", text);
}

absl::StatusOr<bool> ParsePortable(const std::string& text) {
  if (text == "best" || text == "portable") return text == "portable";
  return Invalid("expected best or portable, got \"%s\"", text);
}

// gRPC would take a name with no port to mean port 443.
absl::StatusOr<std::string> ParseServer(const std::string& text) {
  RETURN_IF_ERROR(ListenAddress::Parse(text).status());
  return text;
}

void AddModelFlags(CLI::App& app, ModelFlags& flags) {
  app.add_option("MODEL", flags.model,
                 "A folder, a .gguf file, or owner/name[:QUANT][@revision] on the hub")
      ->required()
      ->type_name("");
  AddParsed(app, "--quantize", flags.weights.quantize, ParseFormat,
            "int4, int8, int4+4, fp8 and more; int4g128 sets the group")
      ->type_name("FORMAT");
  AddParsed(app, "--quantize-head", flags.weights.quantize_head, ParseFormat,
            "For the embedding and head (default: 8 bits)")
      ->type_name("FORMAT");
  app.add_option("--device", flags.device, "auto, cpu, cuda, cuda:N or reference")
      ->type_name("NAME")
      ->capture_default_str();
  AddNumber(app, "--threads", flags.threads, 1, kMaxThreads, "CPU threads (default: one a core)");
  AddParsed(app, "--kv-cache", flags.kv_type, ParseKvType, "f16, f32, int8 or fp8")
      ->type_name("TYPE")
      ->default_str("f16");
  AddParsed(app, "--activations", flags.gpu.activations, ParseActivations,
            "f16, int8 or fp8, for a GPU's large batches")
      ->type_name("TYPE")
      ->default_str("f16");
  AddParsed(app, "--cuda-kernels", flags.gpu.portable, ParsePortable,
            "best, or portable to leave out sm_90's")
      ->type_name("KIND")
      ->default_str("best");
  app.add_flag("--deterministic", flags.gpu.deterministic,
               "Make a GPU's results independent of the batch");
  AddNumber(app, "--stochastic-rounding", flags.weights.rounding_seed, uint64_t{0},
            std::numeric_limits<uint64_t>::max(), "Quantize with random rounding, from this seed");
  AddNumber(app, "--expert-cache-mb", flags.expert_cache_mb, 1, kMaxTokens,
            "Keep experts on the host, and this much on the GPU");
  app.add_flag("--full-head", flags.full_head, "Read all of the head for every token");
  app.add_flag("--random-weights", flags.weights.random, "Make up weights from config.json alone");
}

void AddWeightBitsFlag(CLI::App& app, auto& weight_bits) {
  AddNumber(app, "--weight-bits", weight_bits, 1, 32, "4 reads only the upper plane of int4+4");
}

void AddJsonFlag(CLI::App& app, bool& json) {
  app.add_flag("--json", json, "Print one JSON object");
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

void AddServeFlags(CLI::App& app, ServeFlags& flags) {
  AddModelFlags(app, flags.model);
  AddParsed(app, "--grpc", flags.grpc, ListenAddress::Parse, "Port 0 picks a free one")
      ->type_name("HOST:PORT")
      ->default_str(kDefaultGrpcAddress);
  app.add_option("--name", flags.name, "What clients call the model")->type_name("NAME");
  app.add_option("--chat-template", flags.chat_template,
                 "A Jinja file, in place of the model's own")
      ->type_name("FILE");
  AddNumber(app, "--context", flags.context, 2, kMaxTokens,
            "Tokens in a request (default: the model's)");
  AddNumber(app, "--max-batch", flags.max_batch, 1, kMaxBatch, "Requests that run at once");
  AddNumber(app, "--max-queue", flags.max_queue, 0, kMaxCount, "Requests that may wait");
  CLI::Option* cache = AddNumber(app, "--kv-cache-mb", flags.kv_cache_mb, 1, kMaxTokens,
                                 "The size of the KV cache, in MiB");
  AddNumber(app, "--memory-fraction", flags.memory_fraction, 0.001, 1.0,
            "The share of free memory to use")
      ->excludes(cache);
  AddNumber(app, "--grace-seconds", flags.grace_seconds, 0.0, 86400.0,
            "How long live requests get after SIGTERM");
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

void AddBenchFlags(CLI::App& app, BenchFlags& flags) {
  AddModelFlags(app, flags.model);
  AddNumber(app, "--prompt-tokens", flags.prompt_tokens, 1, kMaxTokens, "Read by each stream");
  AddNumber(app, "--new-tokens", flags.new_tokens, 1, kMaxTokens, "Generated by each stream");
  AddNumber(app, "--streams", flags.streams, 1, kMaxBatch, "Requests that run at once");
  AddNumber(app, "--repeat", flags.repeat, 1, kMaxCount, "Timed runs; the median is reported");
  AddWeightBitsFlag(app, flags.weight_bits);
  AddJsonFlag(app, flags.json);
}

void AddEvalFlags(CLI::App& app, EvalFlags& flags) {
  AddModelFlags(app, flags.model);
  app.add_option("--text", flags.text, "UTF-8 text to score")->required()->type_name("FILE");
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
  Parser() : app_("Serves quantized language models over gRPC.", "bitsift") {
    app_.set_version_flag("--version", "bitsift " BITSIFT_VERSION);
    app_.require_subcommand(0, 1);
    app_.footer("`bitsift SUBCOMMAND --help` lists a subcommand's options.");
    // The last of a repeated flag wins, so that a script's defaults can be overridden.
    app_.option_defaults()->multi_option_policy(CLI::MultiOptionPolicy::TakeLast);
  }

  template <typename Flags>
  void Add(const char* name, const char* help, void (*add_flags)(CLI::App&, Flags&),
           absl::Status (*run)(const Flags&), Flags defaults = {}) {
    CLI::App& subcommand = *app_.add_subcommand(name, help);
    subcommand.footer("");
    const auto flags = std::make_shared<Flags>(std::move(defaults));
    add_flags(subcommand, *flags);
    subcommand.callback([this, flags, run] { chosen_ = [flags, run] { return run(*flags); }; });
  }

  absl::StatusOr<Command> Parse(int argc, const char* const* argv) {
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
    return Invalid("%s (see `bitsift %s--help`)", message,
                   given.empty() ? "" : given[0]->get_name() + " ");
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
  Parser parser;
  parser.Add("serve", "Serve a model over gRPC", AddServeFlags, RunServe, {.program = argv[0]});
  parser.Add("generate", "Ask a server for one reply", AddGenerateFlags, RunGenerate);
  parser.Add("chat", "Hold a conversation with a server", AddReplyFlags, RunChat);
  parser.Add("bench", "Measure a model's speed", AddBenchFlags, RunBench);
  parser.Add("eval", "Measure a model's perplexity on a text", AddEvalFlags, RunEval);
  parser.Add("inspect", "List a model's tensors and their formats", AddInspectFlags, RunInspect);
  return parser.Parse(argc, argv);
}

}  // namespace bitsift
