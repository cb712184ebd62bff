#include "server/serving/metrics.h"

#include <unistd.h>

#include <fstream>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"

namespace bitsift::serving {
namespace {

struct ModelSample {
  std::string label;
  engine::EngineStats stats;
  int64_t device_bytes = 0;
};

struct Number {
  const char* name;  // A counter's ends in _total.
  const char* help;
  double (*value)(const ModelSample&);
};

constexpr Number kNumbers[] = {
    {"requests_running", "Requests in the batch.",
     [](const ModelSample& model) -> double { return model.stats.running; }},
    {"requests_waiting", "Requests in the queue.",
     [](const ModelSample& model) -> double { return model.stats.waiting; }},
    {"kv_cache_usage_ratio", "The share of the KV cache that requests hold.",
     [](const ModelSample& model) {
       return 1.0 * model.stats.used_pages / model.stats.total_pages;
     }},
    {"kv_cache_evictable_ratio", "The share of the KV cache that only the prefix cache holds.",
     [](const ModelSample& model) {
       return 1.0 * model.stats.cached_pages / model.stats.total_pages;
     }},
    {"model_memory_bytes", "Device memory planned for weights, KV cache and scratch.",
     [](const ModelSample& model) -> double { return model.device_bytes; }},
    {"prompt_tokens_total", "Tokens in the prompts of requests that have ended.",
     [](const ModelSample& model) -> double { return model.stats.prompt_tokens; }},
    {"prefix_cache_hit_tokens_total", "Prompt tokens that came from the prefix cache.",
     [](const ModelSample& model) -> double { return model.stats.cached_tokens; }},
    {"generated_tokens_total", "Tokens generated.",
     [](const ModelSample& model) -> double { return model.stats.completion_tokens; }},
    {"draft_tokens_total", "Guesses that steps have verified, for requests that have ended.",
     [](const ModelSample& model) -> double { return model.stats.draft_tokens; }},
    {"accepted_draft_tokens_total", "Those guesses that were right.",
     [](const ModelSample& model) -> double { return model.stats.accepted_draft_tokens; }},
    {"steps_total", "Forward passes.",
     [](const ModelSample& model) -> double { return model.stats.steps; }},
    {"preemptions_total", "Times that a request gave up its KV pages to an older one.",
     [](const ModelSample& model) -> double { return model.stats.preemptions; }},
    {"weight_bytes_decoded_total", "Bytes of packed weights that steps have needed.",
     [](const ModelSample& model) -> double { return model.stats.decoded_bytes; }},
};

struct Latency {
  const char* name;
  const char* help;
  engine::Durations engine::ReplyStats::* histogram;
};

constexpr Latency kLatencies[] = {
    {"time_to_first_token_seconds", "From a request's arrival to its first token.",
     &engine::ReplyStats::first_token},
    {"inter_token_latency_seconds", "Between two tokens of a reply.",
     &engine::ReplyStats::between_tokens},
    {"request_duration_seconds", "From a request's arrival to its end, if that is no error.",
     &engine::ReplyStats::whole_request},
};

std::string Label(const char* name, const std::string& value) {
  return absl::StrCat(name, "=\"",
                      absl::StrReplaceAll(value, {{"\\", "\\\\"}, {"\"", "\\\""}, {"\n", "\\n"}}),
                      "\"");
}

class Page {
 public:
  void Begin(const std::string& name, const char* help, const char* type = nullptr) {
    name_ = name;
    if (type == nullptr) type = name.ends_with("_total") ? "counter" : "gauge";
    absl::StrAppendFormat(&text_, "# HELP %s %s\n# TYPE %s %s\n", name, help, name, type);
  }

  void Add(const std::string& labels, double value, const char* suffix = "") {
    absl::StrAppendFormat(&text_, "%s%s%s %.15g\n", name_, suffix,
                          labels.empty() ? "" : "{" + labels + "}", value);
  }

  void Add(const std::string& labels, const engine::Durations& histogram) {
    int64_t count = 0;
    for (size_t i = 0; i < histogram.counts.size(); ++i) {
      const bool bounded = i < engine::Durations::kUpperBounds.size();
      const std::string bound = bounded ? absl::StrCat(engine::Durations::kUpperBounds[i]) : "+Inf";
      count += histogram.counts[i];
      Add(labels + "," + Label("le", bound), count, "_bucket");
    }
    Add(labels, histogram.seconds, "_sum");
    Add(labels, count, "_count");
  }

  const std::string& text() const { return text_; }

 private:
  std::string name_;
  std::string text_;
};

void AddModels(const ModelRegistry& registry, Page& page) {
  std::vector<ModelSample> models;
  for (const ModelRegistry::Lease& model : registry.List()) {
    models.push_back(
        {Label("model", model->name()), model->engine().stats(), model->info().device_bytes});
  }
  for (const Number& number : kNumbers) {
    page.Begin(absl::StrCat("bitsift_", number.name), number.help);
    for (const ModelSample& model : models) page.Add(model.label, number.value(model));
  }
  for (const Latency& latency : kLatencies) {
    page.Begin(absl::StrCat("bitsift_", latency.name), latency.help, "histogram");
    for (const ModelSample& model : models) page.Add(model.label, model.stats.*latency.histogram);
  }
}

int64_t ResidentBytes() {
  int64_t mapped = 0;
  int64_t resident = 0;
  std::ifstream("/proc/self/statm") >> mapped >> resident;
  return resident * sysconf(_SC_PAGESIZE);
}

}  // namespace

std::string RenderMetrics(const ServerState& server) {
  Page page;
  AddModels(server.models, page);
  page.Begin("bitsift_requests_total", "Calls that have ended.");
  for (const auto& [kind, count] : server.call_log.counts()) {
    const auto& [model, method, code] = kind;
    page.Add(absl::StrCat(Label("model", model), ",", Label("method", method), ",",
                          Label("code", absl::StatusCodeToString(code))),
             count);
  }
  page.Begin("bitsift_open_calls", "Calls that have not ended, those of slow readers included.");
  page.Add("", server.live_calls.count());
  page.Begin("bitsift_retired_memory_bytes",
             "Device memory of models that are still finishing requests.");
  page.Add("", server.models.memory().retired);
  page.Begin("bitsift_log_lines_dropped_total", "Log lines lost because their reader was behind.");
  page.Add("", server.log.dropped_lines());
  page.Begin("process_resident_memory_bytes", "Resident memory.");
  page.Add("", ResidentBytes());
  return page.text();
}

}  // namespace bitsift::serving
