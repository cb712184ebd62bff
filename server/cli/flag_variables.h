// Environment variables that stand for flags.
#pragma once

#include <initializer_list>
#include <string>
#include <vector>

namespace CLI {  // NOLINT(readability-identifier-naming)
class App;
}

namespace bitsift {

// Lets variables set the flags of whichever subcommand `arguments` name. It must precede parsing.
void ReadFlagsFromVariables(CLI::App& app, const std::vector<std::string>& arguments);

// Throws if one of these flags was not given and its variable is set but empty, as when a secret is
// missing. For other flags that means unset.
void RefuseEmptyVariables(const CLI::App& subcommand, std::initializer_list<const char*> flags);

}  // namespace bitsift
