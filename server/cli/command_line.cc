// CLI11 reports errors by throwing, and they end here.
#include "server/cli/command_line.h"

#include <cstdlib>
#include <string>

#include "server/cli/flags/flag_kinds.h"
#include "server/cli/flags/flag_variables.h"

namespace bitsift::cli {
namespace {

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

    AddServeCommand(app_, chosen_, program);
    AddClientCommands(app_, chosen_);
    AddModelCommands(app_, chosen_);
    AddQuantizeCommand(app_, chosen_);
    AddMeasuringCommands(app_, chosen_);
    AddLoadTestCommand(app_, chosen_);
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
