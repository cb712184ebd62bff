#include "server/serving/metrics.h"

#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <map>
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
    {"step_seconds_total", "The time that those took.",
     [](const ModelSample& model) { return model.stats.step_seconds; }},
    {"preemptions_total", "Times that a request gave up its place and its KV pages to another.",
     [](const ModelSample& model) -> double { return model.stats.preemptions; }},
    {"weight_bytes_decoded_total", "Bytes of packed weights that steps have needed.",
     [](const ModelSample& model) -> double { return model.stats.decoded_bytes; }},
};

template <typename Histogram>
struct Distribution {
  const char* name;
  const char* help;
  Histogram engine::ReplyStats::* histogram;
};

constexpr Distribution<engine::Seconds> kLatencies[] = {
    {"queue_time_seconds", "From a request's arrival to its first place in the batch.",
     &engine::ReplyStats::queued},
    {"time_to_first_token_seconds", "From a request's arrival to its first token.",
     &engine::ReplyStats::first_token},
    {"inter_token_latency_seconds", "Between two tokens of a reply.",
     &engine::ReplyStats::between_tokens},
    {"request_duration_seconds", "From a request's arrival to its end, if that is no error.",
     &engine::ReplyStats::whole_request},
};

constexpr Distribution<engine::Lengths> kLengths[] = {
    {"prompt_length_tokens", "Of requests that ended with no error.",
     &engine::ReplyStats::prompt_lengths},
    {"reply_length_tokens", "Of replies that ended with no error.",
     &engine::ReplyStats::reply_lengths},
};

struct KeyNumber {
  const char* name;
  const char* help;
  int64_t KeyLedger::Totals::* value;
};

constexpr KeyNumber kKeyNumbers[] = {
    {"bitsift_key_open_calls", "A named key's calls that have not ended.",
     &KeyLedger::Totals::open_calls},
    {"bitsift_key_prompt_tokens_total", "Prompt tokens of a named key's calls that have ended.",
     &KeyLedger::Totals::prompt_tokens},
    {"bitsift_key_generated_tokens_total", "Tokens generated for those calls.",
     &KeyLedger::Totals::completion_tokens},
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

  template <const auto& kBounds>
  void Add(const std::string& labels, const engine::Histogram<kBounds>& histogram) {
    int64_t count = 0;
    for (size_t i = 0; i < histogram.counts.size(); ++i) {
      const bool bounded = i < kBounds.size();
      const std::string bound = bounded ? absl::StrCat(kBounds[i]) : "+Inf";
      count += histogram.counts[i];
      Add(labels + "," + Label("le", bound), count, "_bucket");
    }
    Add(labels, histogram.sum, "_sum");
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
  const auto add = [&](const auto& one) {
    page.Begin(absl::StrCat("bitsift_", one.name), one.help, "histogram");
    for (const ModelSample& model : models) page.Add(model.label, model.stats.*one.histogram);
  };
  std::ranges::for_each(kLatencies, add);
  std::ranges::for_each(kLengths, add);
  page.Begin("bitsift_replies_total", "Replies that have ended.");
  for (const ModelSample& model : models) {
    for (size_t i = 0; i < engine::kEndings.size(); ++i)
      page.Add(model.label + "," + Label("finish_reason", engine::kEndings[i]),
               model.stats.endings[i]);
  }
}

void AddKeys(const KeyLedger& ledger, const KeyHolder& reader, Page& page) {
  std::map<std::string, KeyLedger::Totals> keys = ledger.totals();
  if (!reader.name.empty() && !reader.is_admin)
    std::erase_if(keys, [&reader](const auto& key) { return key.first != reader.name; });
  for (const KeyNumber& number : kKeyNumbers) {
    page.Begin(number.name, number.help);
    for (const auto& [name, totals] : keys) page.Add(Label("key", name), totals.*number.value);
  }
  page.Begin("bitsift_key_requests_total", "A named key's calls that have ended.");
  for (const auto& [name, totals] : keys) {
    for (const auto& [code, count] : totals.endings)
      page.Add(Label("key", name) + "," + Label("code", absl::StatusCodeToString(code)), count);
  }
}

int64_t ResidentBytes() {
  int64_t mapped = 0;
  int64_t resident = 0;
  std::ifstream("/proc/self/statm") >> mapped >> resident;
  return resident * sysconf(_SC_PAGESIZE);
}

}  // namespace

std::string RenderMetrics(const ServerState& server, const KeyHolder& reader) {
  Page page;
  page.Begin("bitsift_build_info", "Always 1. Its labels describe the program.");
  page.Add(Label("version", BITSIFT_VERSION) + "," + Label("cuda", BITSIFT_HAS_CUDA), 1);
  AddModels(server.models, page);
  AddKeys(server.key_ledger, reader, page);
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
  page.Begin("bitsift_log_lines_dropped_total",
             "Log lines lost to a slow reader or a failed write.");
  page.Add("", server.log.dropped_lines());
  page.Begin("bitsift_evicted_connections_total", "Idle connections closed to make room.");
  page.Add("", server.evicted_connections);
  page.Begin("bitsift_last_reload_successful", "0 while the last SIGHUP left the old keys in use.");
  page.Add("", server.last_reload_worked ? 1 : 0);
  page.Begin("process_resident_memory_bytes", "Resident memory.");
  page.Add("", ResidentBytes());
  return page.text();
}

}  // namespace bitsift::serving
