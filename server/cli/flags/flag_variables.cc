#include "server/cli/flags/flag_variables.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <optional>
#include <set>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "server/cli/flags/flag_kinds.h"

namespace bitsift::cli {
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

std::set<std::string> VariablesOf(const CLI::App& command) {
  std::set<std::string> names = {"BITSIFT_CPU_KERNELS"};
  for (const CLI::Option* option : command.get_options()) {
    names.insert(VariableFor(command.get_name(), option->get_name()));
  }
  names.erase("");
  return names;
}

// The names of those that are set, and that no subcommand reads.
std::set<std::string> OtherVariables(const CLI::App& subcommand) {
  std::set<std::string> names;
  for (char** entry = environ; *entry != nullptr; ++entry)
    names.emplace(*entry, std::strcspn(*entry, "="));
  for (const CLI::App* command : subcommand.get_parent()->get_subcommands({})) {
    for (const std::string& known : VariablesOf(*command)) names.erase(known);
  }
  return names;
}

// Whether this many slips make one word of the other: a letter added, dropped or changed, or two
// that are swapped.
bool IsWithinSlips(std::string_view a, std::string_view b, int slips) {
  const size_t alike = std::ranges::mismatch(a, b).in1 - a.begin();
  a.remove_prefix(alike);
  b.remove_prefix(alike);
  if (a.empty() || b.empty()) return std::cmp_less_equal(a.size() + b.size(), slips);
  if (slips == 0) return false;
  const auto after = [&](size_t in_a, size_t in_b) {
    return IsWithinSlips(a.substr(in_a), b.substr(in_b), slips - 1);
  };
  const bool swapped = a.size() > 1 && b.size() > 1 && a[0] == b[1] && a[1] == b[0];
  return after(1, 0) || after(0, 1) || after(1, 1) || (swapped && after(2, 2));
}

void RefuseNearMisses(const CLI::App& command) {
  // Two slips would make BITSIFT_DEVICE of BITSIFT_SERVICE.
  constexpr size_t kShortName = std::string_view("BITSIFT_DEVICE").size();
  const std::set<std::string> ours = VariablesOf(command);
  for (const std::string& given : OtherVariables(command)) {
    const std::string plain = absl::AsciiStrToUpper(absl::StrReplaceAll(given, {{"-", "_"}}));
    for (const int slips : {0, 1, 2}) {
      for (const std::string& meant : ours) {
        if ((slips == 2 && meant.size() <= kShortName) || !IsWithinSlips(plain, meant, slips))
          continue;
        throw CLI::ValidationError(
            absl::StrFormat("there is no variable %s: did you mean %s?", given, meant));
      }
    }
  }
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
      const auto asks_help = [](const std::string& word) {
        return word == "--help" || word == "-h";
      };
      if (std::ranges::none_of(arguments, asks_help)) RefuseNearMisses(*command);
      for (CLI::Option* option : command->get_options()) {
        const std::string variable = VariableFor(command->get_name(), option->get_name());
        const std::optional<std::string> value = ValueOfVariable(variable);
        if (value && !IsOverruled(*option, *value, arguments)) option->envname(variable);
      }
    });
  }
}

std::vector<std::string> UnknownVariables(const CLI::App& subcommand) {
  std::vector<std::string> names;
  for (const std::string& name : OtherVariables(subcommand)) {
    if (name.starts_with("BITSIFT_")) names.push_back(name);
  }
  return names;
}

void RefuseEmptyVariables(const CLI::App& subcommand, std::initializer_list<const char*> flags) {
  for (const char* flag : flags) {
    const CLI::Option& option = *subcommand.get_option(flag);
    if (option.empty() && ValueOfVariable(option.get_envname()) == "") {
      throw CLI::ValidationError(flag, "expected a value, got an empty one");
    }
  }
}

}  // namespace bitsift::cli
