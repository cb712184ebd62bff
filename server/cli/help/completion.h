// Completion in a shell. The scripts know no command or flag: they ask the program at each Tab.
#pragma once

#include <span>
#include <string>

#include "server/cli/command_line.h"
#include "server/cli/flags/command_tree.h"

namespace bitsift::cli {

// The first argument with which the scripts call the program.
inline constexpr const char* kCompleteArgument = "__complete";

void AddCompletionCommand(CLI::App& app, Command& chosen);

// The answer to a script. `words` follow the program's name, and the last is the one being typed.
// The first line is "files", "folders" or "words", and each other has a word, a tab and its
// meaning. It tries values on the flags, so `app` is then of no use for parsing.
std::string Complete(CLI::App& app, std::span<const std::string> words);

}  // namespace bitsift::cli
