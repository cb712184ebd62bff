#include "server/cli/flag_variables.h"

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <optional>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "server/cli/flag_kinds.h"

namespace bitsift {
namespace {

std::optional<std::string> ValueOfVariable(const std::string& name) {
  const char* value = std::getenv(name.c_str());
  return value != nullptr ? std::optional<std::string>(value) : std::nullopt;
}

// Empty for what no variable can set. The exceptions are for clients in a server's container.
std::string VariableFor(const std::string& command, const std::string& flag) {
  if (flag == "MODEL") return "BITSIFT_MODEL";
  if (flag == "--model") return "BITSIFT_MODEL_NAME";
  if (command == "load" && flag == "--name") return "BITSIFT_LOAD_NAME";
  const bool administers = command == "load" || command == "unload";
  if (administers && flag == "--api-key" && ValueOfVariable("BITSIFT_ADMIN_KEY"))
    return "BITSIFT_ADMIN_KEY";
  if (flag == "--help" || !flag.starts_with("--")) return "";
  return "BITSIFT_" + absl::AsciiStrToUpper(absl::StrReplaceAll(flag.substr(2), {{"-", "_"}}));
}

// CLI11 would count such a variable as given, in the rules on which flags go together.
bool IsOverruled(const CLI::Option& option, const std::string& value,
                 const std::vector<std::string>& arguments) {
  bool on = true;
  if (option.get_expected_min() == 0 && absl::SimpleAtob(value, &on) && !on) return true;
  return std::ranges::any_of(option.get_excludes(), [&](const CLI::Option* rival) {
    return std::ranges::any_of(arguments, [&](const std::string& argument) {
      return argument.substr(0, argument.find('=')) == rival->get_name();
    });
  });
}

// Help says once how variables are named, and not beside every flag.
class HelpWithoutVariables : public CLI::Formatter {
 public:
  std::string make_option_opts(const CLI::Option* option) const override {
    return absl::StrReplaceAll(Formatter::make_option_opts(option),
                               {{" (Env:" + option->get_envname() + ")", ""}});
  }
};

}  // namespace

void ReadFlagsFromVariables(CLI::App& app, const std::vector<std::string>& arguments) {
  for (CLI::App* command : app.get_subcommands({})) {
    command->formatter(std::make_shared<HelpWithoutVariables>());
    // Any sooner, CLI11 would also check the variables of the subcommands that were not named.
    command->preparse_callback([command, arguments](size_t /*remaining*/) {
      for (CLI::Option* option : command->get_options()) {
        const std::string variable = VariableFor(command->get_name(), option->get_name());
        const std::optional<std::string> value = ValueOfVariable(variable);
        if (value && !IsOverruled(*option, *value, arguments)) option->envname(variable);
      }
    });
  }
}

void RefuseEmptyVariables(const CLI::App& subcommand, std::initializer_list<const char*> flags) {
  for (const char* flag : flags) {
    const CLI::Option& option = *subcommand.get_option(flag);
    if (option.empty() && ValueOfVariable(option.get_envname()) == "") {
      throw CLI::ValidationError(flag, "expected a value, got an empty one");
    }
  }
}

}  // namespace bitsift
