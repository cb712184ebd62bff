#include "clients/cpp/loadtest/plan.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <random>
#include <utility>

#include "base/json.h"
#include "base/status.h"
#include "clients/cpp/connect.h"
#include "clients/cpp/loadtest/grpc_transport.h"
#include "clients/cpp/loadtest/openai/discovery.h"
#include "clients/cpp/loadtest/openai/http_transport.h"
#include "clients/cpp/replies.h"

namespace bitsift {
namespace {

static_assert(LoadTestFlags::kMaxConcurrency <= LoadTransport::kMaxOpen);

absl::StatusOr<std::vector<records::Record>> ReadPrompts(const std::optional<std::string>& path) {
  if (!path) return std::vector<records::Record>();
  ASSIGN_OR_RETURN(records::RecordFile file,
                   records::ReadRecords(*path, records::RecordUse::kPrompts));
  for (const std::string& note : file.notes) absl::FPrintF(stderr, "note: %s\n", note);
  return std::move(file.records);
}

absl::Status CheckModelTakes(const std::vector<records::Record>& prompts, const v1::Model& model) {
  const auto chat =
      std::ranges::find_if(prompts, [](const records::Record& one) { return one.text.empty(); });
  if (chat == prompts.end() || model.has_chat_template()) return absl::OkStatus();
  return absl::FailedPreconditionError(
      absl::StrFormat("%s is a chat, but the model has no usable chat template: give texts instead",
                      chat->place.ToString()));
}

absl::Status CheckRandomPromptsFit(const LoadTestFlags& flags, int context) {
  if (flags.turns == LoadTestFlags::kAllTurns) return Invalid("--turns all needs --prompts FILE");
  const int64_t turns = std::max(flags.turns, 1);
  const int64_t tokens = flags.system_tokens + turns * (flags.prompt_tokens + flags.new_tokens);
  if (context == 0 || tokens <= context) return absl::OkStatus();
  return Invalid("--prompt-tokens %d and --new-tokens %d%s do not fit the model's context of %d",
                 flags.prompt_tokens, flags.new_tokens,
                 flags.turns > 0 ? absl::StrFormat(", which make chats of %d tokens,", tokens) : "",
                 context);
}

OfferedLoad LoadOf(const LoadTestFlags& flags, int64_t prompts, uint64_t seed) {
  OfferedLoad load = {.concurrency = flags.rate > 0 || flags.sweep ? 0 : flags.concurrency,
                      .rate = flags.rate,
                      .requests = flags.requests,
                      .duration = flags.duration,
                      .timeout = flags.timeout,
                      .think_time = flags.think_time,
                      .seed = seed};
  if (flags.requests > 0 || flags.duration > 0) return load;
  if (flags.prompts && !flags.sweep) {
    load.requests = prompts;
  } else {
    load.duration = LoadTestFlags::kUsualSeconds;
  }
  return load;
}

// Lone requests. Not every server takes token ids over HTTP, and few say how many there are.
Workload RandomPrompts(const LoadTestFlags& flags, const v1::Model& model,
                       const v1::GenerateRequest& settings, int tokens, uint64_t seed) {
  if (flags.url) return RandomWordWorkload(settings, {.words = tokens, .raw = flags.raw}, seed);
  return RandomTokenWorkload(settings, tokens, std::max(1, model.vocabulary_size()), seed);
}

// Random prompts, as the file's would then be cached. Short replies, as each step is like the last.
Workload WarmupOf(const LoadTestFlags& flags, const v1::Model& model, v1::GenerateRequest settings,
                  uint64_t seed) {
  constexpr int kNewTokens = 16;
  settings.set_max_tokens(std::min(flags.new_tokens, kNewTokens));
  // Words may take more tokens than planned, and a chat template adds some.
  const int context = model.context_length();
  const int room = context == 0 ? flags.prompt_tokens : flags.url ? context / 8 + 1 : context - 1;
  return RandomPrompts(flags, model, settings, std::min(flags.prompt_tokens, room), seed);
}

std::string DescribeWorkload(const LoadTestFlags& flags, size_t prompts) {
  if (flags.prompts) {
    const bool is_cut = flags.turns > 0 && flags.turns != LoadTestFlags::kAllTurns;
    return absl::StrFormat("%d %s from %s%s", prompts, flags.turns > 0 ? "chats" : "prompts",
                           *flags.prompts,
                           is_cut ? absl::StrFormat(", up to turn %d", flags.turns) : "");
  }
  if (flags.turns == 0) {
    return absl::StrFormat("%d random %s and %d new%s", flags.prompt_tokens,
                           flags.url ? "words" : "prompt tokens", flags.new_tokens,
                           flags.url ? " tokens" : "");
  }
  return absl::StrFormat("%d turns of %d random words and %d new tokens%s", flags.turns,
                         flags.prompt_tokens, flags.new_tokens,
                         flags.system_tokens > 0
                             ? absl::StrFormat(" after %d shared words", flags.system_tokens)
                             : "");
}

// All of the plan but its transport, and the server's name.
absl::StatusOr<LoadPlan> PlanRequests(const LoadTestFlags& flags, const v1::Model& model,
                                      std::vector<records::Record> prompts) {
  if (flags.turns > 0 && !model.has_chat_template()) {
    return absl::FailedPreconditionError("--turns needs a model with a usable chat template");
  }
  RETURN_IF_ERROR(flags.prompts ? WithContext(CheckModelTakes(prompts, model), *flags.prompts)
                                : CheckRandomPromptsFit(flags, model.context_length()));
  ASSIGN_OR_RETURN(v1::GenerateRequest settings, MakeRequest(flags.reply));
  settings.set_model(model.name());
  settings.set_max_tokens(flags.new_tokens);

  // With a fixed default, a second run would find the first one's prompts in the prefix cache.
  const uint64_t seed = flags.seed.value_or(std::random_device()());
  std::mt19937_64 seeds(seed);
  LoadPlan plan;
  plan.subject = {.model = model.name(),
                  .format = model.format(),
                  .device = model.device(),
                  .workload = DescribeWorkload(flags, prompts.size()),
                  .seed = seed,
                  .replays_chats = flags.turns > 0};
  plan.load = LoadOf(flags, std::ssize(prompts), seeds());
  plan.warmup = WarmupOf(flags, model, settings, seeds());
  if (flags.prompts) {
    plan.workload =
        FileWorkload(settings, std::move(prompts),
                     {.as_chat = model.has_chat_template() && !flags.raw, .turns = flags.turns});
  } else if (flags.turns > 0) {
    plan.workload = RandomWordWorkload(
        settings,
        {.turns = flags.turns, .words = flags.prompt_tokens, .system_words = flags.system_tokens},
        seeds());
  } else {
    plan.workload = RandomPrompts(flags, model, settings, flags.prompt_tokens, seeds());
  }
  return plan;
}

absl::StatusOr<LoadPlan> PlanOverGrpc(const LoadTestFlags& flags, const ClientOptions& access,
                                      std::vector<records::Record> prompts) {
  ASSIGN_OR_RETURN(const Client client, Connect(flags.reply.server, flags.reply.access));
  ASSIGN_OR_RETURN(const v1::Model model, FindModel(client, flags.reply));
  ASSIGN_OR_RETURN(LoadPlan plan, PlanRequests(flags, model, std::move(prompts)));
  plan.subject.server = flags.reply.server;
  const int concurrency = plan.load.concurrency;
  plan.transport = OpenGrpcTransport(
      flags.reply.server, access,
      concurrency > 0 ? std::min(flags.connections, concurrency) : flags.connections);
  return plan;
}

absl::StatusOr<LoadPlan> PlanOverHttp(const LoadTestFlags& flags, const ClientOptions& access,
                                      std::vector<records::Record> prompts) {
  RETURN_IF_ERROR(WithContext(ParseOrderedJsonObject(flags.extra_body).status(), "--extra-body"));
  ASSIGN_OR_RETURN(const ApiEndpoint endpoint, ApiEndpoint::Parse(*flags.url, access));
  ASSIGN_OR_RETURN(const v1::Model model, DiscoverModel(endpoint, flags.reply.model));
  ASSIGN_OR_RETURN(LoadPlan plan, PlanRequests(flags, model, std::move(prompts)));
  plan.subject.server = endpoint.name();

  // A warm-up's request, cut down so that only its fields can be at fault.
  v1::GenerateRequest trial = plan.warmup().request();
  if (trial.has_chat()) {
    trial.mutable_chat()->mutable_messages(0)->set_content("Hello");
  } else {
    trial.set_prompt("Hello");
  }
  ASSIGN_OR_RETURN(
      const RequestDialect dialect,
      DiscoverDialect(endpoint, {.extra_body = flags.extra_body}, trial, flags.timeout));
  if (!dialect.extensions) {
    absl::FPrintF(stderr,
                  "note: the server takes only OpenAI's own fields, so replies may end early\n");
  }
  ASSIGN_OR_RETURN(plan.transport, OpenHttpTransport(endpoint, dialect));
  if (plan.load.concurrency > plan.transport->MaxOpen()) {
    return Invalid("--concurrency %d takes as many sockets, but `ulimit -Hn` leaves room for %d",
                   plan.load.concurrency, plan.transport->MaxOpen());
  }
  return plan;
}

}  // namespace

absl::StatusOr<LoadPlan> PlanLoadTest(const LoadTestFlags& flags) {
  ASSIGN_OR_RETURN(std::vector<records::Record> prompts, ReadPrompts(flags.prompts));
  ASSIGN_OR_RETURN(const ClientOptions access, ReadAccess(flags.reply.access));
  return (flags.url ? PlanOverHttp : PlanOverGrpc)(flags, access, std::move(prompts));
}

}  // namespace bitsift
