#include "server/cli/flags/cache_flags.h"

#include <limits>

#include "server/cli/cache/cache.h"

namespace bitsift::cli {
namespace {

void AddPullFlags(CLI::App& app, PullFlags& flags) {
  app.add_option("MODEL", flags.model.model, kModelHelp)->required()->type_name("");
  AddQuantizingFlags(app, flags.model);
  AddNumber(app, "--threads", flags.model.threads, 1, kMaxThreads,
            "CPU threads (default: one a core)");
  AddJsonFlag(app, flags.json);
}

void AddCacheListFlags(CLI::App& app, CacheListFlags& flags) { AddJsonFlag(app, flags.json); }

void AddCacheRemoveFlags(CLI::App& app, CacheRemoveFlags& flags) {
  // Under the name MODEL, a server's BITSIFT_MODEL would stand in for a forgotten argument.
  AddParsed(app, "NAME", flags.model, ParseNotEmpty,
            "A model, as `cache list` shows it; @revision or :QUANT picks a part")
      ->required()
      ->type_name("");
  app.add_flag("--keep-download", flags.keep_download, "Remove only its quantized weights");
  AddJsonFlag(app, flags.json);
}

}  // namespace

void AddQuantizingFlags(CLI::App& app, serving::LoadSettings& flags) {
  AddParsed(app, "--quantize", flags.weights.quantize, ParseFormat,
            "int4, int8, int4+4, fp8 and more; int4g128 sets the group")
      ->type_name("FORMAT");
  AddParsed(app, "--quantize-head", flags.weights.quantize_head, ParseFormat,
            "For the embedding and head (default: 8 bits)")
      ->type_name("FORMAT");
  AddNumber(app, "--stochastic-rounding", flags.weights.rounding_seed, uint64_t{0},
            std::numeric_limits<uint64_t>::max(), "Quantize with random rounding, from this seed");
  AddNumber(app, "--weight-cache-mb", flags.weight_cache_mb, 0, kMaxTokens,
            "Disk for keeping quantized weights until the next start; 0 keeps none");
}

void AddCacheCommands(CLI::App& app, Command& chosen) {
  AddCommand(app, chosen, "pull", "Download a model, and perhaps quantize it for its first start",
             AddPullFlags, RunPull);
  CLI::App& cache = *app.add_subcommand("cache", "List or remove downloads and quantized weights");
  cache.footer("");
  AddCommand(cache, chosen, "list", "List what is cached, with its size", AddCacheListFlags,
             RunCacheList);
  AddCommand(cache, chosen, "remove", "Remove a model's download and its quantized weights",
             AddCacheRemoveFlags, RunCacheRemove);
}

}  // namespace bitsift::cli
