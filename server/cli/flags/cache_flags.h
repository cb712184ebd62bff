#pragma once

#include "server/cli/flags/flag_kinds.h"

namespace bitsift::cli {

// The flags that decide what goes into the weight cache, which `pull` shares with every load.
void AddQuantizingFlags(CLI::App& app, serving::LoadSettings& flags);

}  // namespace bitsift::cli
