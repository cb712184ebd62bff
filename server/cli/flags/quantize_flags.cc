#include <limits>

#include "server/cli/flags/flag_kinds.h"
#include "server/cli/quantize.h"

namespace bitsift::cli {
namespace {

absl::StatusOr<quantizer::Container> ParseContainer(const std::string& text) {
  if (text == "compressed-tensors") return quantizer::Container::kCompressedTensors;
  return Invalid("expected compressed-tensors, got \"%s\"", text);
}

void AddFormatFlags(CLI::App& app, quantizer::Recipe& recipe) {
  const FlagHeading heading(app, "Formats");
  // CLI11 stores options in the order in which they are added, and the formats depend on this one.
  AddParsed(app, "--export", recipe.container, ParseContainer,
            "compressed-tensors, for vLLM and transformers")
      ->type_name("FORMAT");
  const auto parse = [&recipe](const std::string& text) {
    return quantizer::ParseFormatFor(recipe.container, text);
  };
  const auto add = [&](const char* name, auto& target, const char* help) {
    return AddParsed(app, name, target, parse, help)->type_name("FORMAT");
  };
  CLI::Option* format = add("--quantize", recipe.format, "One format for the layers' matrices");
  AddNumber(app, "--bits-per-weight", recipe.bits_per_weight, 1.0, 32.0,
            "Or mix formats, to this mean (default: 4.25)")
      ->excludes(format);
  add("--quantize-head", recipe.head_format, "For the embedding and head (default: 8 bits)");
  add("--quantize-embedding", recipe.embedding_format, "For the embedding alone");
  add("--quantize-router", recipe.router_format, "For routers (default: as stored)");
  const auto add_rules = [&recipe](const std::vector<std::string>& texts) {
    for (const std::string& text : texts) {
      const absl::StatusOr<quantizer::Rule> rule = quantizer::ParseRule(text, recipe.container);
      if (!rule.ok()) throw CLI::ValidationError("--rule", std::string(rule.status().message()));
      recipe.rules.push_back(*rule);
    }
  };
  app.add_option_function<std::vector<std::string>>(
         "--rule", add_rules, "Such as down_proj=int8 or layers.0=keep; may be repeated")
      ->type_name("PATTERN=FORMAT")
      ->allow_extra_args(false)
      ->take_all();
}

void AddQuantizeFlags(CLI::App& app, QuantizeFlags& flags) {
  const auto add_path = [&app](const char* name, auto& target, const char* type, const char* help) {
    return AddParsed(app, name, target, ParseNotEmpty, help)->type_name(type);
  };
  quantizer::Recipe& recipe = flags.recipe;
  app.add_option("MODEL", flags.model.model, kModelHelp)->required()->type_name("");
  add_path("--output", flags.output, "DIR", "A new folder for the result")->required();
  add_path("--calibration", flags.calibration, "FILE",
           "Plain text, or JSON records of texts or chats");
  AddNumber(app, "--calibration-tokens", flags.calibration_tokens, 2, kMaxTokens,
            "How much of it to use");
  AddNumber(app, "--window", flags.window, 2, QuantizeFlags::kLongestWindow,
            absl::StrFormat("Tokens in a window (default: up to %d)", QuantizeFlags::kUsualWindow));
  AddNumber(app, "--seed", recipe.seed, uint64_t{0}, std::numeric_limits<uint64_t>::max(),
            "Chooses the passages and the rotation");
  AddParsed(app, "--method", flags.method, quantizer::ParseMethod,
            "Any of round, gptq, awq, smoothquant, rotate and distill, with commas; or none, fp8, "
            "int8_sq, int4_awq or w4a8_awq")
      ->type_name("NAME")
      ->default_str("default");
  AddFormatFlags(app, recipe);
  AddNumber(app, "--damping", recipe.damping, 1e-6, 10.0, "Of GPTQ and distillation");
  AddParsed(app, "--keep-layers", recipe.layers, quantizer::ParseKeptLayers,
            "How many, or a list such as 0-4,7")
      ->type_name("LAYERS");
  AddNumber(app, "--prune", recipe.pruned_share, 0.0, 0.95, "The share of MLP channels to remove");
  app.add_flag("--no-distill", flags.no_distill, "Leave out that stage, even after those two");
  add_path("--eval-text", flags.eval_text, "FILE", "To score on (default: some calibration text)");
  AddNumber(app, "--eval-windows", flags.eval_windows, 0, kMaxCount, "How much to score");
  AddDeviceFlags(app, flags.model);
  AddJsonFlag(app, flags.json);
  flags.model.gpu.deterministic = true;
}

}  // namespace

void AddQuantizeCommand(CLI::App& app, Command& chosen) {
  AddCommand(app, chosen, "quantize", "Make a quantized model, and report what it loses",
             AddQuantizeFlags, RunQuantize);
}

}  // namespace bitsift::cli
