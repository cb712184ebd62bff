// Environment variables that stand for flags.
#pragma once

#include <initializer_list>
#include <optional>
#include <string>
#include <vector>

#include "server/cli/flags/command_tree.h"

namespace bitsift::cli {

// BITSIFT_MAX_BATCH for max-batch.
std::string VariableFor(const std::string& key);

// Nothing if the key's variable is unset or empty.
std::optional<std::string> ValueOfVariable(const std::string& key);

// Throws if a variable that no command reads is a near miss of one of this command's.
void RefuseMisspeltVariables(const CLI::App& command);

// The variables that are set, start with BITSIFT_, and mean nothing to any command.
std::vector<std::string> UnknownVariables(const CLI::App& command);

// Throws if one of these flags was not given and its variable is set but empty, as when a secret is
// missing. For other flags that means unset.
void RefuseEmptyVariables(const CLI::App& command, std::initializer_list<const char*> flags);

}  // namespace bitsift::cli
