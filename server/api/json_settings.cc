#include "server/api/json_settings.h"

#include <nlohmann/json.hpp>

#include "absl/strings/numbers.h"
#include "base/status.h"

namespace bitsift {
namespace {

constexpr const char* kAnyObjectSchema = R"({"type": "object"})";

// Ignoring one of these would give another reply than the client asked for.
void RefuseUnsupported(const JsonFields& fields) {
  for (const char* name :
       {"audio", "bad_words", "chat_template", "chat_template_kwargs", "continue_final_message",
        "function_call", "functions", "guided_grammar", "include_stop_str_in_output", "lora_name",
        "prompt_logprobs", "stop_token_ids", "suffix", "truncate_prompt_tokens",
        "use_beam_search"}) {
    const OrderedJson* value = fields.Find(name);
    if (value == nullptr) continue;
    const bool blank = value->is_string() ? value->get<std::string_view>().empty() : value->empty();
    if (!blank && *value != false) fields.Fail(name, "is not supported");
  }
  // vLLM's defaults for these are what we always do.
  const bool is_chat = fields.Find("messages") != nullptr;
  for (const auto& [name, usual] : {std::pair("add_generation_prompt", true),
                                    {"add_special_tokens", !is_chat},
                                    {"skip_special_tokens", true}}) {
    if (fields.Get<bool>(name).value_or(usual) != usual) fields.Fail(name, "is not supported");
  }
  if (is_chat && fields.Get<bool>("echo").value_or(false)) fields.Fail("echo", "needs a prompt");
}

SamplingOptions ReadSampling(const JsonFields& fields) {
  SamplingOptions options = {.temperature = fields.Get<float>("temperature"),
                             .top_k = fields.Get<int64_t>("top_k"),
                             .top_p = fields.Get<float>("top_p"),
                             .min_p = fields.Get<float>("min_p"),
                             .repetition_penalty = fields.Get<float>("repetition_penalty"),
                             .presence_penalty = fields.Get<float>("presence_penalty"),
                             .frequency_penalty = fields.Get<float>("frequency_penalty")};
  if (options.top_k == -1) options.top_k = 0;  // vLLM's way to keep all
  const OrderedJson* seed = fields.Find("seed");
  if (seed != nullptr && seed->is_number_unsigned()) {
    options.seed = seed->get<uint64_t>();
  } else {
    options.seed = fields.Get<int64_t>("seed");
  }
  return options;
}

std::vector<LogitBias> ReadBiases(const JsonFields& fields) {
  std::vector<LogitBias> biases;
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
  OutputFormat Read(const JsonFields& fields) && {
    ReadVllm(fields, "guided_");
    for (const char* name : {"structured_outputs", "guided_decoding"}) {
      if (const std::optional<JsonFields> group = fields.Object(name)) ReadVllm(*group, "");
    }
    if (const auto format = fields.Object("response_format")) ReadOpenAi(*format);
    return std::move(format_);
  }

 private:
  void Set(const JsonFields& fields, std::string_view name, OutputFormat format) {
    if (!std::holds_alternative<std::monostate>(format_)) fields.Fail(name, "is a second format");
    format_ = std::move(format);
  }

  void ReadVllm(const JsonFields& fields, const std::string& prefix) {
    if (const auto schema = fields.JsonText(prefix + "json"))
      Set(fields, prefix + "json", MatchingSchema{*schema});
    if (const auto regex = fields.Get<std::string>(prefix + "regex"))
      Set(fields, prefix + "regex", MatchingRegex{*regex});
    if (fields.Find(prefix + "choice") != nullptr) {
      Set(fields, prefix + "choice", OneOfTexts{fields.Strings(prefix + "choice")});
    }
    if (fields.Get<bool>(prefix + "json_object").value_or(false)) {
      Set(fields, prefix + "json_object", MatchingSchema{kAnyObjectSchema});
    }
    for (const std::string& name : {prefix + "grammar", prefix + "structural_tag"}) {
      if (fields.Find(name) != nullptr) fields.Fail(name, "is not supported");
    }
  }

  void ReadOpenAi(const JsonFields& format) {
    const std::string type = format.Required("type");
    if (type == "json_object") {
      Set(format, "type", MatchingSchema{kAnyObjectSchema});
    } else if (type == "json_schema") {
      const std::optional<JsonFields> named = format.Object("json_schema");
      const std::optional<std::string> schema = named ? named->JsonText("schema") : std::nullopt;
      if (!schema) format.Fail("json_schema.schema", "is missing");
      Set(format, "type", MatchingSchema{schema.value_or("")});
    } else if (type != "text") {
      format.FailType("type", "text, json_object or json_schema", type);
    }
  }

  OutputFormat format_;
};

}  // namespace

int ReadSettings(const JsonFields& fields, Request& request) {
  RefuseUnsupported(fields);
  for (const char* name : {"max_tokens", "max_completion_tokens"}) {
    if (const std::optional<int64_t> most = fields.Get<int64_t>(name)) request.max_tokens = most;
  }
  request.sampling = ReadSampling(fields);
  request.stop = fields.Strings("stop");
  std::erase(request.stop, "");  // Forms send one for a field that was left blank.
  request.ignore_eos = fields.Get<bool>("ignore_eos").value_or(false);
  // Load generators set the two alike, to fix a reply's length.
  if (const int64_t least = fields.Get<int64_t>("min_tokens").value_or(0); least != 0) {
    if (least != request.max_tokens) fields.Fail("min_tokens", "must be 0, or equal max_tokens");
    request.ignore_eos = true;
  }
  request.weight_bits = fields.Get<int64_t>("weight_bits");
  if (const OrderedJson* ids = fields.Find("allowed_token_ids")) {
    request.allowed_token_ids = fields.Ids("allowed_token_ids", *ids);
  }
  request.logit_bias = ReadBiases(fields);
  request.format = FormatReader().Read(fields);

  const int64_t choices = fields.Get<int64_t>("n").value_or(1);
  if (fields.Get<int64_t>("best_of").value_or(choices) != choices)
    fields.Fail("best_of", "must equal n");
  if (choices >= 1 && choices <= kMaxChoices) return static_cast<int>(choices);
  fields.FailType("n", absl::StrFormat("from 1 to %d", kMaxChoices), choices);
  return 1;
}

absl::Status SubmitChoices(Engine& engine, Request request, int choices,
                           std::vector<Reply>& replies) {
  for (int choice = 0; choice < choices; ++choice) {
    ASSIGN_OR_RETURN(Reply reply, engine.Submit(request));
    replies.push_back(std::move(reply));
    if (request.sampling.seed) ++*request.sampling.seed;
  }
  return absl::OkStatus();
}

size_t CountLogprobs(const Output& output) {
  const auto count = [](const ScoredTokens& tokens) {
    return tokens.logprobs.size() *
           (tokens.alternatives.empty() ? 1 : 1 + tokens.alternatives[0].size());
  };
  return count(output) + (output.prompt ? count(*output.prompt) : 0);
}

absl::Status CheckHeldLogprobs(size_t count) {
  if (count <= kMaxHeldLogprobs) return absl::OkStatus();
  return Invalid("at most %d log-probabilities may wait to be sent: ask for fewer, or stream them",
                 kMaxHeldLogprobs);
}

const char* NameOf(FinishReason reason) {
  if (reason == FinishReason::kToolCalls) return "tool_calls";
  return reason == FinishReason::kStop ? "stop" : "length";
}

}  // namespace bitsift
