#pragma once

#include <functional>
#include <string>

#include "absl/status/statusor.h"

namespace bitsift::cli {

using Command = std::function<absl::Status()>;

// Prints `text` on standard output.
Command PrintingCommand(std::string text);

// The command that the arguments ask for, which may be to print the help or the version. Errors
// name the flag.
absl::StatusOr<Command> ParseCommandLine(int argc, const char* const* argv);

}  // namespace bitsift::cli
