// The kinds of flag that commands share. CLI11 is slow to compile, so few files include this.
#pragma once

#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <charconv>
#include <memory>
#include <string>
#include <type_traits>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "kernels/devices.h"
#include "server/cli/command_line.h"
#include "server/cli/flags/flag_sources.h"
#include "server/serving/models/loading.h"

namespace bitsift::cli {

// Far beyond any use, and small enough that sums and products of flags do not overflow.
inline constexpr int kMaxTokens = 1 << 24;
inline constexpr int kMaxCount = 1 << 20;
inline constexpr int kMaxThreads = 1024;
inline constexpr const char* kModelHelp =
    "A folder, a .gguf file, or owner/name[:QUANT][@revision]";
inline constexpr char kNeedsQuotes[] = "unexpected \"%s\"; text with spaces needs quotes";

// The first and the last heading of a command's help.
inline constexpr const char* kMainGroup = "Options";
inline constexpr const char* kGeneralGroup = "General";

// While it lives, the flags that are added go under this heading of the help. With an empty
// heading they are not shown.
class FlagHeading {
 public:
  FlagHeading(CLI::App& app, const std::string& heading)
      : defaults_(*app.option_defaults()), previous_(defaults_.get_group()) {
    defaults_.group(heading);
  }
  FlagHeading(const FlagHeading&) = delete;
  FlagHeading& operator=(const FlagHeading&) = delete;
  // NOLINTNEXTLINE(bugprone-exception-escape): CLI11 has accepted that heading before.
  ~FlagHeading() { defaults_.group(previous_); }

 private:
  CLI::OptionDefaults& defaults_;
  const std::string previous_;
};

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

// A script's unset variable must not turn a protection off.
inline absl::StatusOr<std::string> ParseNotEmpty(const std::string& text) {
  if (text.empty()) return Invalid("expected a value, got an empty one");
  return text;
}

inline void AddDeviceFlags(CLI::App& app, serving::LoadSettings& flags) {
  const FlagHeading heading(app, "Device");
  app.add_option("--device", flags.device, "Or cuda:N, or reference")
      ->type_name("auto|cpu|cuda")
      ->capture_default_str();
  AddNumber(app, "--threads", flags.threads, 1, kMaxThreads, "CPU threads (default: one a core)");
  AddParsed(app, "--cuda-disable", flags.gpu.fast_paths, FastPathsWithout,
            "Any of dependent-launch, wgmma, graphs and cublaslt")
      ->type_name("PATH,...");
}

void AddWeightBitsFlag(CLI::App& app, auto& weight_bits) {
  AddNumber(app, "--weight-bits", weight_bits, 1, 32, "4 reads only the upper plane of int4+4");
}

inline void AddJsonFlag(CLI::App& app, bool& json) {
  app.add_flag("--json", json, "Print one JSON object");
}

// Adds a subcommand. If the command line names it, parsing sets `chosen` to run it.
template <typename Flags>
void AddCommand(CLI::App& app, Command& chosen, const char* name, const char* help,
                void (*add_flags)(CLI::App&, Flags&), absl::Status (*run)(const Flags&),
                Flags defaults = {}) {
  CLI::App& subcommand = *app.add_subcommand(name, help);
  subcommand.footer("");
  AddConfigFlag(subcommand);
  const auto flags = std::make_shared<Flags>(std::move(defaults));
  add_flags(subcommand, *flags);
  subcommand.callback([&chosen, flags, run] { chosen = [flags, run] { return run(*flags); }; });
}

void AddServeCommand(CLI::App& app, Command& chosen, const char* program);

// The subcommands that fetch and describe models.
void AddModelCommands(CLI::App& app, Command& chosen);

// `pull` and `cache`.
void AddCacheCommands(CLI::App& app, Command& chosen);

void AddMeasuringCommands(CLI::App& app, Command& chosen);

// `chat` and `generate`.
void AddReplyCommands(CLI::App& app, Command& chosen);

// The subcommands that manage a server.
void AddClientCommands(CLI::App& app, Command& chosen);

void AddLoadTestCommand(CLI::App& app, Command& chosen);

void AddQuantizeCommand(CLI::App& app, Command& chosen);

}  // namespace bitsift::cli
