#include <map>
#include <string>
#include <utility>

#include "absl/strings/numbers.h"
#include "server/cli/commands.h"
#include "server/cli/flags/model_flags.h"

namespace bitsift::cli {
namespace {

// All units are binary: a card that is sold as 24 GB has 24 GiB.
absl::StatusOr<double> ParseMebibytes(const std::string& text) {
  std::map<std::string, double> units;
  for (const auto& [prefix, size] : {std::pair("M", 1.0), {"G", 0x1p10}, {"T", 0x1p20}}) {
    for (const char* suffix : {"", "B", "iB"}) units[absl::StrCat(prefix, suffix)] = size;
  }
  using Unit = CLI::AsNumberWithUnit;
  const Unit to_mebibytes(units, Unit::Options(Unit::CASE_INSENSITIVE | Unit::UNIT_REQUIRED));
  absl::Status refusal =
      Invalid("expected a size from 1MiB to 1024TiB, such as 24GiB, got \"%s\"", text);
  std::string number = text;
  try {
    to_mebibytes(number);
  } catch (const CLI::ValidationError&) {
    return refusal;
  }
  double value = 0;
  if (absl::SimpleAtod(number, &value) && value >= 1 && value <= 0x1p30) return value;
  return refusal;
}

void AddInspectFlags(CLI::App& app, InspectFlags& flags) {
  AddModelFlags(app, flags.model);
  app.parse_complete_callback([&app, &flags] { SettleSpeculation(app, flags.model); });
  AddSpeculationFlags(app, flags.model);
  AddNumber(app, "--context", flags.context, 2, kMaxTokens,
            "Tokens in a sequence (default: the model's)");
  AddNumber(app, "--max-batch", flags.max_batch, 1, kMaxBatch,
            "Sequences of that length that must fit at once (default: any)");
  AddCacheSizeFlags(app, flags);
  AddParsed(app, "--memory", flags.memory_mb, ParseMebibytes,
            "Plan for a device with this much free, such as 24GiB (default: this one)")
      ->type_name("SIZE");
  AddJsonFlag(app, flags.json);
}

}  // namespace

void AddModelCommands(CLI::App& app, Command& chosen) {
  AddCommand(app, chosen, "inspect", "Say whether a model fits in memory, and list its tensors",
             AddInspectFlags, RunInspect);
}

}  // namespace bitsift::cli
