// Environment variables that stand for flags.
#pragma once

#include <initializer_list>
#include <string>
#include <vector>

namespace CLI {  // NOLINT(readability-identifier-naming)
class App;
}

namespace bitsift::cli {

// Lets variables set the flags of whichever subcommand `arguments` name. It must precede parsing,
// which then throws if a variable is a near miss of one of that subcommand's.
void ReadFlagsFromVariables(CLI::App& app, const std::vector<std::string>& arguments);

// The variables that are set, start with BITSIFT_, and mean nothing to any subcommand.
std::vector<std::string> UnknownVariables(const CLI::App& subcommand);

// Throws if one of these flags was not given and its variable is set but empty, as when a secret is
// missing. For other flags that means unset.
void RefuseEmptyVariables(const CLI::App& subcommand, std::initializer_list<const char*> flags);

}  // namespace bitsift::cli
