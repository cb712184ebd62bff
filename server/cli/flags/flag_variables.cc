#include "server/cli/flags/flag_variables.h"

#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "server/cli/flags/flag_kinds.h"
#include "server/cli/flags/near_miss.h"

namespace bitsift::cli {
namespace {

std::string InCapitals(const std::string& name) {
  return absl::AsciiStrToUpper(absl::StrReplaceAll(name, {{"-", "_"}}));
}

std::set<std::string> VariablesOf(const CLI::App& command) {
  std::set<std::string> names = {"BITSIFT_CPU_KERNELS"};
  for (const std::string& key : KeysOf(command)) names.insert(VariableFor(key));
  return names;
}

// The names of those that are set, and that no command reads.
std::set<std::string> OtherVariables(const CLI::App& any_command) {
  std::set<std::string> names;
  for (char** entry = environ; *entry != nullptr; ++entry)
    names.emplace(*entry, std::strcspn(*entry, "="));
  for (const CLI::App* command : AllCommands(any_command)) {
    for (const std::string& known : VariablesOf(*command)) names.erase(known);
  }
  return names;
}

}  // namespace

std::string VariableFor(const std::string& key) { return "BITSIFT_" + InCapitals(key); }

std::optional<std::string> ValueOfVariable(const std::string& key) {
  const char* value = std::getenv(VariableFor(key).c_str());
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

void RefuseMisspeltVariables(const CLI::App& command) {
  // Two slips would make BITSIFT_DEVICE of BITSIFT_SERVICE.
  constexpr size_t kShortName = std::string_view("BITSIFT_DEVICE").size();
  const std::set<std::string> ours = VariablesOf(command);
  for (const std::string& given : OtherVariables(command)) {
    const std::string plain = InCapitals(given);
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

std::vector<std::string> UnknownVariables(const CLI::App& command) {
  std::vector<std::string> names;
  for (const std::string& name : OtherVariables(command)) {
    if (name.starts_with("BITSIFT_")) names.push_back(name);
  }
  return names;
}

void RefuseEmptyVariables(const CLI::App& command, std::initializer_list<const char*> flags) {
  for (const char* flag : flags) {
    const CLI::Option& option = *command.get_option(flag);
    const std::string variable = VariableFor(option.get_single_name());
    const char* value = std::getenv(variable.c_str());
    if (option.empty() && value != nullptr && *value == '\0') {
      throw CLI::ValidationError(flag, "expected a value, and " + variable + " is set but empty");
    }
  }
}

}  // namespace bitsift::cli
