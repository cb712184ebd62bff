// The flags of the commands that load a model.
#pragma once

#include "server/cli/flags/flag_kinds.h"

namespace bitsift::cli {

inline constexpr int kMaxBatch = model::ModelOptions::kMaxBatch;

void AddLoadingFlags(CLI::App& app, serving::LoadSettings& flags);

// MODEL, and the loading flags.
void AddModelFlags(CLI::App& app, serving::LoadSettings& flags);

void AddSpeculationFlags(CLI::App& app, serving::LoadSettings& flags);

// For the end of parsing. Asking for drafts turns speculation on where it is off by default.
void SettleSpeculation(const CLI::App& app, serving::LoadSettings& flags);

}  // namespace bitsift::cli
