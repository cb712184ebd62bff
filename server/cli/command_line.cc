// CLI11 reports errors by throwing, and they end here.
#include "server/cli/command_line.h"

#include <algorithm>
#include <optional>
#include <set>
#include <utility>
#include <vector>

#include "base/utf8.h"
#include "server/cli/flags/flag_kinds.h"
#include "server/cli/flags/flag_sources.h"
#include "server/cli/flags/near_miss.h"
#include "server/cli/help/completion.h"
#include "server/cli/help/help.h"

namespace bitsift::cli {
namespace {

// The commands, and which of them was chosen.
class Parser {
 public:
  explicit Parser(const char* program)
      : app_("Serves quantized language models over gRPC and HTTP.", "bitsift") {
    app_.set_help_flag("-h,--help", "Print this page");
    app_.set_version_flag("--version", "bitsift " BITSIFT_VERSION, "Print the version")
        ->group(kGeneralGroup);
    app_.require_subcommand(0, 1);
    // The last of a repeated flag wins, so that a script's defaults can be overridden.
    app_.option_defaults()->multi_option_policy(CLI::MultiOptionPolicy::TakeLast);
    app_.option_defaults()->group(kMainGroup);

    // A command inherits the group that the program has when the command is added.
    app_.group("Run a model");
    AddServeCommand(app_, chosen_, program);
    AddReplyCommands(app_, chosen_);
    app_.group("Manage a server");
    AddClientCommands(app_, chosen_);
    app_.group("Prepare models");
    AddCacheCommands(app_, chosen_);
    AddModelCommands(app_, chosen_);
    AddQuantizeCommand(app_, chosen_);
    app_.group("Measure");
    AddMeasuringCommands(app_, chosen_);
    AddLoadTestCommand(app_, chosen_);
    app_.group("Set up");
    AddCompletionCommand(app_, chosen_);

    app_.footer(
        "`serve` has the OpenAI and Anthropic APIs at http://127.0.0.1:8000/v1, and a page at /.\n"
        "`bitsift COMMAND --help` lists a command's options. One that is not typed comes from its\n"
        "variable, as in BITSIFT_MAX_BATCH=8, or else from --config FILE, as in max-batch = 8.");
  }

  absl::StatusOr<Command> Parse(std::vector<std::string> arguments) {
    if (!arguments.empty() && arguments[0] == kCompleteArgument)
      return PrintingCommand(Complete(app_, std::span(arguments).subspan(1)));
    if (!arguments.empty() && arguments[0] == "help") {
      arguments.erase(arguments.begin());
      arguments.emplace_back("--help");
    }
    try {
      std::ranges::reverse(arguments);  // as CLI11 takes them
      app_.parse(std::move(arguments));
    } catch (const CLI::CallForVersion& version) {
      return PrintingCommand(absl::StrCat(version.what(), "\n"));
    } catch (const CLI::CallForHelp&) {
      if (const auto unknown = UnknownCommand()) return Mistake(*unknown);
      return PrintingCommand(HelpOf(Named()));
    } catch (const CLI::ParseError& error) {
      // An unknown word causes other errors, as when a flag's value is taken for a second model.
      if (const auto unknown = UnknownCommand()) return Mistake(*unknown);
      if (const auto unknown = UnknownOption()) return Mistake(*unknown);
      if (error.get_name() == "ExtrasError" && !Unparsed().empty())
        return Mistake(absl::StrFormat(kNeedsQuotes, Unparsed()[0]));
      return Mistake(error.what(), OriginsOfFlagsIn(error.what()));
    }
    return chosen_ ? chosen_ : PrintingCommand(HelpOf(Named()));
  }

 private:
  // The innermost command that the arguments name, or the program.
  const CLI::App& Named() const {
    const CLI::App* command = &app_;
    while (!command->get_subcommands().empty()) command = command->get_subcommands()[0];
    return *command;
  }

  std::vector<std::string> Unparsed() const {
    std::vector<std::string> words = app_.remaining(/*recurse=*/true);
    std::erase(words, "--");
    return words;
  }

  std::optional<std::string> UnknownOption() const {
    for (const std::string& word : Unparsed()) {
      if (!word.starts_with('-')) continue;
      // The value may be a key.
      const std::string flag = word.substr(0, word.find('='));
      std::set<std::string> names;
      for (const CLI::Option* option : Named().get_options()) {
        if (IsListed(*option)) names.insert(option->get_name());
      }
      if (names.contains(flag)) return flag + " must come after the command";
      return absl::StrCat("unknown option ", flag, DidYouMean(flag, names));
    }
    return std::nullopt;
  }

  std::optional<std::string> UnknownCommand() const {
    std::set<std::string> names;
    for (const CLI::App* command : Named().get_subcommands({})) names.insert(command->get_name());
    const std::vector<std::string> words = Named().remaining();
    if (names.empty() || words.empty() || words[0].starts_with('-')) return std::nullopt;
    return absl::StrCat("unknown command ", words[0], DidYouMean(words[0], names));
  }

  // The flag at fault may be one that the user never typed.
  std::string OriginsOfFlagsIn(const std::string& message) const {
    std::string origins;
    for (const CLI::Option* option : Named().get_options()) {
      const std::string name = (option->get_positional() ? "" : "--") + option->get_single_name();
      if (!OriginOf(*option).empty() && message.find(name) != std::string::npos)
        absl::StrAppend(&origins, OriginOf(*option), "; ");
    }
    return origins;
  }

  absl::Status Mistake(const std::string& message, const std::string& origins = "") const {
    const std::string path = PathOf(Named());
    return Invalid("%s (%ssee `bitsift %s--help`)", Printable(message), Printable(origins),
                   path.empty() ? "" : path + " ");
  }

  CLI::App app_;
  Command chosen_;
};

}  // namespace

Command PrintingCommand(std::string text) {
  return [text = std::move(text)] {
    absl::PrintF("%s", text);
    return absl::OkStatus();
  };
}

absl::StatusOr<Command> ParseCommandLine(int argc, const char* const* argv) {
  return Parser(argv[0]).Parse({argv + 1, argv + argc});
}

}  // namespace bitsift::cli
