// What can be asked of the commands and their flags, once they are declared.
#pragma once

#include <CLI/App.hpp>
#include <set>
#include <string>
#include <vector>

namespace bitsift::cli {

// The words that name a command, with `separator` between: "cache list". Empty for the program.
std::string PathOf(const CLI::App& command, const char* separator = " ");

// Every command of the program that `command` is part of, at any depth.
std::vector<const CLI::App*> AllCommands(const CLI::App& command);

// Whether a flag is shown in help and offered by a shell.
bool IsListed(const CLI::Option& option);

bool TakesValue(const CLI::Option& option);

// The keys that set a flag in a config file, of which the first that is there counts. Each is also
// a variable: max-batch is BITSIFT_MAX_BATCH.
std::vector<std::string> KeysOf(const CLI::App& command, const CLI::Option& option);
std::set<std::string> KeysOf(const CLI::App& command);

}  // namespace bitsift::cli
