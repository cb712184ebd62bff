#pragma once

#include <string>

#include "server/cli/flags/command_tree.h"

namespace bitsift::cli {

// The page that --help prints, for a command or for the program.
std::string HelpOf(const CLI::App& command);

}  // namespace bitsift::cli
