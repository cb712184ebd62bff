// Gives a flag that was not typed the value of its variable, or else that of a config file.
#pragma once

#include <string>

#include "server/cli/flags/command_tree.h"

namespace bitsift::cli {

// Adds --config, whose callback does the filling in. It must be the command's first flag, because
// CLI11 runs callbacks in the order in which their flags were added.
void AddConfigFlag(CLI::App& command);

// After parsing: where a flag got its value, as in "BITSIFT_JSON is set". Empty if it was typed or
// has none.
std::string OriginOf(const CLI::Option& option);

}  // namespace bitsift::cli
