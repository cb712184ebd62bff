#include "server/api/json/json_settings.h"

#include <initializer_list>
#include <nlohmann/json.hpp>
#include <tuple>

#include "absl/strings/numbers.h"
#include "base/status.h"
#include "server/sampling/settings.h"

namespace bitsift::api {
namespace {

constexpr const char* kAnyObjectSchema = R"({"type": "object"})";

// A setting that has several names. Clients that are made for many servers send them all.
template <typename T>
std::optional<T> GetByAnyName(const JsonFields& fields, std::initializer_list<const char*> names) {
  std::optional<T> value;
  const char* first = nullptr;
  for (const char* name : names) {
    const std::optional<T> given = fields.Get<T>(name);
    if (given && first == nullptr) std::tie(value, first) = std::pair(given, name);
    if (given && given != value)
      fields.Fail(name, absl::StrFormat("differs from %s, which is the same setting", first));
  }
  return value;
}

template <typename T>
std::optional<T> GetSetting(const JsonFields& fields, const sampling::SettingInfo& setting) {
  if (setting.json_alias == nullptr) return fields.Get<T>(setting.name);
  return GetByAnyName<T>(fields, {setting.name, setting.json_alias});
}

engine::SamplingOptions ReadSampling(const JsonFields& fields) {
  engine::SamplingOptions options;
  for (const sampling::SettingInfo& setting : sampling::kSettings) {
    if (!setting.is_integer()) {
      options.values[setting] = GetSetting<float>(fields, setting);
    } else if (const std::optional<int64_t> count = GetSetting<int64_t>(fields, setting)) {
      // vLLM's clients turn a count off with -1.
      options.values[setting] = count == -1 ? setting.Get({}) : static_cast<double>(*count);
    }
  }
  options.penalty_window = fields.Get<int64_t>("repeat_last_n");
  const OrderedJson* seed = fields.Find("seed");
  if (seed != nullptr && seed->is_number_unsigned()) {
    options.seed = seed->get<uint64_t>();
  } else if (const std::optional<int64_t> signed_seed = fields.Get<int64_t>("seed");
             signed_seed != -1) {
    options.seed = signed_seed;
  }
  return options;
}

std::vector<LogitBias> ReadBiases(const JsonFields& fields) {
  std::vector<LogitBias> biases;
  // llama.cpp's clients send an empty list for none.
  if (const OrderedJson* given = fields.Find("logit_bias"); given && given->empty()) return biases;
  const std::optional<JsonFields> table = fields.Object("logit_bias");
  if (!table) return biases;
  for (const auto& [key, value] : table->object().get_ref<const OrderedJson::object_t&>()) {
    LogitBias& entry = biases.emplace_back(LogitBias{.bias = table->Get<float>(key).value_or(0)});
    if (!absl::SimpleAtoi(key, &entry.token)) table->Fail(key, "is not a token id");
  }
  return biases;
}

class FormatReader {
 public:
  text::OutputFormat Read(const JsonFields& fields) && {
    ReadVllm(fields, "guided_");
    for (const char* name : {"structured_outputs", "guided_decoding"}) {
      if (const std::optional<JsonFields> group = fields.Object(name)) ReadVllm(*group, "");
    }
    if (const auto schema = fields.JsonText("json_schema"))
      Set(fields, "json_schema", text::MatchingSchema{*schema});
    if (const auto format = fields.Object("response_format")) ReadOpenAi(*format);
    return std::move(format_);
  }

 private:
  void Set(const JsonFields& fields, std::string_view name, text::OutputFormat format) {
    if (!std::holds_alternative<std::monostate>(format_)) fields.Fail(name, "is a second format");
    format_ = std::move(format);
  }

  void ReadVllm(const JsonFields& fields, const std::string& prefix) {
    if (const auto schema = fields.JsonText(prefix + "json"))
      Set(fields, prefix + "json", text::MatchingSchema{*schema});
    if (const auto regex = fields.Get<std::string>(prefix + "regex"))
      Set(fields, prefix + "regex", text::MatchingRegex{*regex});
    if (fields.Find(prefix + "choice") != nullptr) {
      Set(fields, prefix + "choice", text::OneOfTexts{fields.Strings(prefix + "choice")});
    }
    if (fields.Get<bool>(prefix + "json_object").value_or(false)) {
      Set(fields, prefix + "json_object", text::MatchingSchema{kAnyObjectSchema});
    }
  }

  void ReadOpenAi(const JsonFields& format) {
    const std::string type = format.Required("type");
    // llama.cpp's place for the schema, with either type.
    std::optional<std::string> schema = format.JsonText("schema");
    const std::optional<JsonFields> named = format.Object("json_schema");
    const bool strict = named && named->Get<bool>("strict").value_or(false);
    if (named && named->Find("schema") != nullptr) {
      if (schema) format.Fail("schema", "is a second format");
      schema = named->JsonText("schema");
    }
    if (type == "json_object") {
      Set(format, "type", text::MatchingSchema{schema.value_or(kAnyObjectSchema), strict});
    } else if (type == "json_schema") {
      if (!schema) format.Fail("json_schema.schema", "is missing");
      Set(format, "type", text::MatchingSchema{schema.value_or(""), strict});
    } else if (type != "text") {
      format.FailType("type", "text, json_object or json_schema", type);
    } else if (schema) {
      format.FailType("type", "json_schema, since there is a schema", type);
    }
  }

  text::OutputFormat format_;
};

void ReadLength(const JsonFields& fields, engine::Request& request) {
  // OpenAI's newer name overrules its older one.
  const char* openai_name =
      fields.Find("max_completion_tokens") != nullptr ? "max_completion_tokens" : "max_tokens";
  // -1 is llama.cpp's way to set no limit, and its clients send that beside the other names.
  const bool unlimited = fields.Get<int64_t>("n_predict") == -1;
  request.max_tokens = GetByAnyName<int64_t>(
      fields, {openai_name, "max_new_tokens", unlimited ? openai_name : "n_predict"});
  if (request.max_tokens.value_or(unlimited ? -1 : 0) == -1) request.max_tokens = INT64_MAX;
  request.ignore_eos = fields.Get<bool>("ignore_eos").value_or(false);
  request.min_tokens = fields.Get<int64_t>("min_tokens").value_or(0);
}

std::vector<int32_t> ReadIds(const JsonFields& fields, std::string_view name) {
  const OrderedJson* ids = fields.Find(name);
  return ids != nullptr ? fields.Ids(name, *ids) : std::vector<int32_t>();
}

int ReadChoices(const JsonFields& fields) {
  const int64_t choices = GetByAnyName<int64_t>(fields, {"n", "n_cmpl"}).value_or(1);
  if (fields.Get<int64_t>("best_of").value_or(choices) != choices)
    fields.Fail("best_of", "must equal n");
  if (choices >= 1 && choices <= serving::kMaxChoices) return static_cast<int>(choices);
  fields.FailType("n", absl::StrFormat("from 1 to %d", serving::kMaxChoices), choices);
  return 1;
}

}  // namespace

void ReadSettings(const JsonFields& fields, serving::Submission& submission) {
  engine::Request& request = submission.settings;
  ReadLength(fields, request);
  request.sampling = ReadSampling(fields);
  request.stop = fields.Strings("stop");
  std::erase(request.stop, "");  // Forms send one for a field that was left blank.
  request.stop_token_ids = ReadIds(fields, "stop_token_ids");
  request.include_stop = fields.Get<bool>("include_stop_str_in_output").value_or(false);
  request.skip_special_tokens = fields.Get<bool>("skip_special_tokens").value_or(true);
  request.weight_bits = fields.Get<int64_t>("weight_bits");
  request.allowed_token_ids = ReadIds(fields, "allowed_token_ids");
  request.logit_bias = ReadBiases(fields);
  request.format = FormatReader().Read(fields);
  request.priority = fields.Get<int64_t>("priority").value_or(0);
  submission.choices = ReadChoices(fields);
  submission.cache_salt = fields.Get<std::string>("cache_salt").value_or("");
  request.uses_prefix_cache = fields.Get<bool>("cache_prompt").value_or(true) &&
                              !fields.Get<bool>("skip_reading_prefix_cache").value_or(false);
}

std::optional<int64_t> ReadThinkingBudget(const JsonFields& fields) {
  std::optional<int64_t> budget =
      GetByAnyName<int64_t>(fields, {"thinking_token_budget", "thinking_budget",
                                     "thinking_budget_tokens", "reasoning_budget_tokens"});
  if (budget == -1) budget.reset();
  for (const auto& [outer, name] :
       {std::pair("reasoning", "max_tokens"), std::pair("thinking", "budget_tokens")}) {
    const std::optional<JsonFields> holder = fields.Object(outer);
    if (!holder) continue;
    const std::optional<int64_t> inner = holder->Get<int64_t>(name);
    if (!inner || inner == -1) continue;
    if (budget && budget != inner)
      holder->Fail(name, "differs from the request's other budget for thinking");
    budget = inner;
  }
  return budget;
}

const char* NameOf(engine::FinishReason reason) {
  if (reason == engine::FinishReason::kToolCalls) return "tool_calls";
  return reason == engine::FinishReason::kStop ? "stop" : "length";
}

}  // namespace bitsift::api
