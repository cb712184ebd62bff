// The flags of the commands that load a model.
#pragma once

#include "server/cli/flags/flag_kinds.h"

namespace bitsift::cli {

inline constexpr int kMaxBatch = model::ModelOptions::kMaxBatch;

void AddLoadingFlags(CLI::App& app, serving::LoadSettings& flags);

// MODEL, and the loading flags.
void AddModelFlags(CLI::App& app, serving::LoadSettings& flags);

// For `serve`, and for the `inspect` that forecasts it.
void AddCacheSizeFlags(CLI::App& app, auto& flags) {
  CLI::Option* cache = AddNumber(app, "--kv-cache-mb", flags.kv_cache_mb, 1, kMaxTokens,
                                 "The size of the KV cache, in MiB");
  AddNumber(app, "--memory-fraction", flags.memory_fraction, 0.001, 1.0,
            "The share of free memory to use")
      ->excludes(cache);
}

void AddSpeculationFlags(CLI::App& app, serving::LoadSettings& flags);

// For the end of parsing. Asking for drafts turns speculation on where it is off by default.
void SettleSpeculation(const CLI::App& app, serving::LoadSettings& flags);

}  // namespace bitsift::cli
