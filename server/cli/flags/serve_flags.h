#pragma once

#include "server/cli/flags/flag_kinds.h"
#include "server/cli/serve/serve.h"

namespace bitsift::cli {

// The flags of `serve` that say how to load a model, which `chat` and `generate` take too.
void AddServedModelFlags(CLI::App& app, ServeFlags& flags);

}  // namespace bitsift::cli
