#include <limits>
#include <string>

#include "absl/strings/numbers.h"
#include "clients/cpp/loadtest/loadtest.h"
#include "server/cli/flags/client_flags.h"

namespace bitsift::cli {
namespace {

absl::StatusOr<int> ParsePercentile(const std::string& text) {
  if (text == "50" || text == "90" || text == "99") return std::stoi(text);
  return Invalid("expected 50, 90 or 99, got \"%s\"", text);
}

void AddSweepFlags(CLI::App& app, LoadTestFlags& flags) {
  const FlagHeading heading(app, "Sweeps");
  constexpr double kLeastMs = 0.001;
  constexpr double kMostMs = 1e8;
  CLI::Option* sweep =
      app.add_flag("--sweep", flags.sweep, "Find the highest rate within a latency target")
          ->excludes("--concurrency")
          ->excludes("--requests");
  LatencyTarget& target = flags.target;
  for (CLI::Option* option :
       {AddNumber(app, "--target-ttft-ms", target.ttft_ms, kLeastMs, kMostMs,
                  "Time to the first token"),
        AddNumber(app, "--target-itl-ms", target.itl_ms, kLeastMs, kMostMs, "Time between tokens"),
        AddNumber(app, "--target-total-ms", target.total_ms, kLeastMs, kMostMs, "Time to the end"),
        AddParsed(app, "--percentile", target.percentile, ParsePercentile,
                  "Of the targets: 50, 90 or 99")
            ->type_name("N")
            ->default_str("99"),
        AddNumber(app, "--steps", flags.steps, 1, 64, "The most rates to try"),
        app.add_option("--html", flags.html, "Draw latency against throughput")
            ->type_name("FILE")}) {
    option->needs(sweep);
  }
}

absl::StatusOr<int> ParseTurns(const std::string& text) {
  constexpr int kMost = 10'000;
  if (text == "all") return LoadTestFlags::kAllTurns;
  if (int turns = 0; absl::SimpleAtoi(text, &turns) && turns >= 1 && turns <= kMost) return turns;
  return Invalid("expected all, or a whole number from 1 to %d, got \"%s\"", kMost, text);
}

void AddTargetFlags(CLI::App& app, LoadTestFlags& flags) {
  const FlagHeading heading(app, "Connection");
  AddServerFlags(app, flags.reply.server, flags.reply.access);
  AddParsed(app, "--url", flags.url, ParseNotEmpty, "Test this OpenAI-compatible server instead")
      ->type_name("URL")
      ->excludes("--server");
  AddModelNameFlag(app, flags.reply.model);
}

void AddOfferedLoadFlags(CLI::App& app, LoadTestFlags& flags) {
  const FlagHeading heading(app, "Load");
  AddNumber(app, "--concurrency", flags.concurrency, 1, LoadTestFlags::kMaxConcurrency,
            "Keep this many requests open");
  AddNumber(app, "--rate", flags.rate, 0.001, kMaxRate,
            "Poisson arrivals a second; a sweep's first")
      ->excludes("--concurrency");
  AddNumber(app, "--requests", flags.requests, 1, 1 << 30, "Send this many");
  AddNumber(app, "--duration", flags.duration, 0.001, kWeek, "Send for this many seconds");
  AddNumber(app, "--warmup", flags.warmup, 0, kMaxCount, "Requests before those that count");
  AddNumber(app, "--timeout", flags.timeout, 0.001, kWeek, "Seconds that a request may take");
  AddNumber(app, "--connections", flags.connections, 1, 256, "Spread gRPC calls over this many")
      ->excludes("--url");
  AddNumber(app, "--seed", flags.seed, uint64_t{0}, std::numeric_limits<uint64_t>::max(),
            "Of the prompts and arrivals (default: a new one)");
}

void AddWorkloadFlags(CLI::App& app, LoadTestFlags& flags) {
  const FlagHeading heading(app, "Requests");
  AddNumber(app, "--prompt-tokens", flags.prompt_tokens, 1, kMaxTokens, "In each random prompt");
  AddNumber(app, "--new-tokens", flags.new_tokens, 1, kMaxTokens, "In each reply");
  app.add_option("--prompts", flags.prompts, "A prompt on each line, or JSON records")
      ->type_name("FILE")
      ->excludes("--prompt-tokens");
  app.add_flag("--raw", flags.raw, "Send texts with no chat template");
  app.add_flag("--ignore-eos", flags.reply.ignore_eos, "Make replies to the file full-length too");
  AddSettingFlag(app, sampling::SettingNamed("temperature"), flags.reply);
  AddWeightBitsFlag(app, flags.reply.weight_bits);
  app.add_option("--extra-body", flags.extra_body, "More fields for each request; null drops one")
      ->type_name("JSON")
      ->needs("--url");
}

void AddTurnFlags(CLI::App& app, LoadTestFlags& flags) {
  const FlagHeading heading(app, "Chats of several turns");
  AddParsed(app, "--turns", flags.turns, ParseTurns,
            "Replay chats for this many turns; the load then counts chats")
      ->type_name("N|all")
      ->excludes("--raw");
  AddNumber(app, "--think-time", flags.think_time, 0.0, kWeek, "Seconds between turns")
      ->needs("--turns");
  AddNumber(app, "--system-tokens", flags.system_tokens, 0, kMaxTokens,
            "In a system message that random chats share")
      ->needs("--turns")
      ->excludes("--prompts");
}

void AddLoadTestFlags(CLI::App& app, LoadTestFlags& flags) {
  AddJsonFlag(app, flags.json);
  AddTargetFlags(app, flags);
  AddOfferedLoadFlags(app, flags);
  AddWorkloadFlags(app, flags);
  AddTurnFlags(app, flags);
  AddSweepFlags(app, flags);
  app.footer(
      "Without --requests or --duration it sends for 10 s, or each of --prompts once.\n"
      "With --url, the variable of --api-key is BITSIFT_URL_API_KEY.");
}

}  // namespace

void AddLoadTestCommand(CLI::App& app, Command& chosen) {
  AddCommand(app, chosen, "loadtest", "Measure a server under load", AddLoadTestFlags, RunLoadTest);
}

}  // namespace bitsift::cli
