#include "server/cli/flags/model_flags.h"

#include <string>

#include "server/cli/flags/cache_flags.h"

namespace bitsift::cli {
namespace {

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

}  // namespace

void AddLoadingFlags(CLI::App& app, serving::LoadSettings& flags) {
  const FlagHeading weights(app, "Weights");
  AddQuantizingFlags(app, flags);
  app.add_flag("--full-head", flags.full_head, "Read all of the head for every token");
  app.add_flag("--random-weights", flags.weights.random, "Make up weights from config.json alone");

  const FlagHeading device(app, "Device");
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
  AddNumber(app, "--expert-cache-mb", flags.expert_cache_mb, 1, kMaxTokens,
            "Keep experts on the host, and this much on the GPU");
}

void AddModelFlags(CLI::App& app, serving::LoadSettings& flags) {
  app.add_option("MODEL", flags.model, kModelHelp)->required()->type_name("");
  AddLoadingFlags(app, flags);
}

void AddSpeculationFlags(CLI::App& app, serving::LoadSettings& flags) {
  constexpr int kMostDraftTokens = 31;
  const FlagHeading heading(app, "Speculation");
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

void SettleSpeculation(const CLI::App& app, serving::LoadSettings& flags) {
  if (flags.draft.empty() && flags.draft_tokens == 0) return;
  if (app.count("--speculate") == 0) flags.speculation = model::Speculation::kAuto;
  // So that one flag turns it off, whatever the environment says.
  if (flags.speculation == model::Speculation::kOff) flags.draft.clear();
  if (!flags.draft.empty() && flags.speculation != model::Speculation::kAuto)
    throw CLI::ValidationError("--draft", "it goes only with --speculate auto");
}

}  // namespace bitsift::cli
