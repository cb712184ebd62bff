#include "server/api/json/request_fields.h"

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/json_fields.h"
#include "base/refusal.h"
#include "base/status.h"
#include "server/api/json/json_settings.h"
#include "server/sampling/settings.h"

namespace bitsift::api {
namespace {

using enum FieldRule::Treatment;

constexpr unsigned BitOf(JsonApi api) { return 1U << static_cast<unsigned>(api); }
constexpr unsigned kInCompletions = BitOf(JsonApi::kCompletions);
constexpr unsigned kInChat = BitOf(JsonApi::kChat);
constexpr unsigned kInKserve = BitOf(JsonApi::kKserve);
constexpr unsigned kInOpenAi = kInCompletions | kInChat;

bool ShowsSpecialTokens(const OrderedJson& request) {
  const auto found = request.find("skip_special_tokens");
  return found != request.end() && *found == false;
}

bool HasThinkingBudget(const OrderedJson& request) {
  absl::Status left_to_the_reader;
  return ReadThinkingBudget(JsonFields(request, left_to_the_reader)).has_value();
}

constexpr FieldRule Refused(std::string_view names, std::string_view idle_values = "[]",
                            bool (*applies)(const OrderedJson&) = nullptr) {
  return {names, kRefused, FieldRule::kEveryApi, idle_values, applies};
}

// With the sampling settings, which FieldRules adds, this is the table in
// docs/users/request-fields.md. A test compares the two.
constexpr FieldRule kFieldRules[] = {
    {"allowed_token_ids best_of cache_prompt cache_salt ignore_eos include_stop_str_in_output "
     "logit_bias logprobs max_completion_tokens max_new_tokens max_tokens min_tokens n n_cmpl "
     "n_predict priority repeat_last_n seed skip_reading_prefix_cache skip_special_tokens stop "
     "stop_token_ids stream weight_bits"},
    {"guided_choice guided_decoding guided_json guided_json_object guided_regex json_schema "
     "response_format response_format.json_schema response_format.json_schema.schema "
     "response_format.json_schema.strict "
     "response_format.schema response_format.type structured_outputs structured_outputs.choice "
     "structured_outputs.json structured_outputs.json_object structured_outputs.regex"},
    {"model stream_options stream_options.continuous_usage_stats stream_options.include_usage",
     kFollowed, kInOpenAi},
    {"echo prompt", kFollowed, kInCompletions},
    {"messages messages[].content messages[].content[].refusal messages[].content[].text "
     "messages[].content[].type messages[].role messages[].tool_call_id messages[].tool_calls "
     "messages[].tool_calls[].function messages[].tool_calls[].function.arguments "
     "messages[].tool_calls[].function.name messages[].tool_calls[].id "
     "messages[].tool_calls[].type tools tools[].function tools[].function.description "
     "tools[].function.name tools[].function.parameters tools[].function.strict tools[].type",
     kFollowed, kInChat},
    {"chat_template_kwargs continue_final_message messages[].content[].thinking "
     "messages[].reasoning messages[].reasoning_content messages[].thinking reasoning "
     "reasoning.effort reasoning.enabled reasoning.max_tokens reasoning_effort",
     kFollowed, kInChat},
    {"enable_thinking thinking thinking.budget_tokens thinking.type", kFollowed, kInChat},
    {"reasoning_budget_tokens thinking_budget thinking_budget_tokens thinking_token_budget",
     kFollowed, kInChat, "[-1]"},
    {"add_generation_prompt", kFollowed, kInChat, "[true]"},
    {"tool_choice", kFollowed, kInChat, R"(["auto", "none"])"},
    {"parallel_tool_calls", kFollowed, kInChat, "[true, false]"},
    {"top_logprobs", kFollowed, kInChat, "[0]"},
    {"timeout", kFollowed, kInKserve, "[0]"},

    Refused(
        "audio bad_words chat_template documents "
        "ec_transfer_params extra_args functions grammar guided_grammar "
        "guided_whitespace_pattern image_data kv_transfer_params logits_processors "
        "logprob_token_ids lora lora_name messages[].audio messages[].function_call "
        "messages[].images messages[].prefix "
        "messages[].refusal messages[].tools moderation prompt_embeds prompt_logprob_token_ids "
        "prompt_logprobs reasoning.exclude repetition_detection structural_tag "
        "structured_outputs.disable_additional_properties "
        "structured_outputs.disable_any_whitespace structured_outputs.grammar "
        "structured_outputs.structural_tag structured_outputs.whitespace_pattern suffix "
        "trace_decode_token_ids truncate_prompt_tokens use_beam_search vllm_xargs watermarking"),
    // llama.cpp's, for its own parsers of chats.
    Refused("chat_format chat_parser generation_prompt grammar_lazy grammar_triggers "
            "preserved_tokens reasoning_control"),
    // Fields that ask for more in the response.
    Refused("post_sampling_probs response_fields return_progress return_prompt_text "
            "return_token_ids return_token_offsets return_tokens return_tokens_as_token_ids "
            "return_weight_versions stream_options.include_obfuscation timings_per_token verbose"),
    Refused("samplers web_search_options", ""),
    Refused("dry_multiplier dynatemp_range mirostat n_indent n_probs xtc_probability", "[0]"),
    Refused("tfs_z typical_p", "[1]"),
    Refused("min_keep", "[0, 1]"),
    Refused("adaptive_target", "[-1]"),
    Refused("t_max_predict_ms top_n_sigma", "[-1, 0]"),
    Refused("detokenize include_reasoning messages[].content[].closed parse_tool_calls", "[true]"),
    Refused("add_special_tokens", "[true]"),
    Refused("function_call", R"(["auto", "none"])"),
    Refused("modalities", R"([["text"]])"),
    Refused("reasoning_format", R"(["auto", "deepseek"])"),
    Refused("verbosity", R"(["medium"])"),
    Refused("spaces_between_special_tokens", "[true]", ShowsSpecialTokens),
    Refused("reasoning_budget_end_tag reasoning_budget_end_tags reasoning_budget_message "
            "reasoning_budget_start_tag",
            "[]", HasThinkingBudget),

    {"messages[].annotations messages[].cache_control messages[].name messages[].parsed metadata "
     "prompt_cache_key prompt_cache_options prompt_cache_retention request_id "
     "response_format.json_schema.description response_format.json_schema.name "
     "safety_identifier sequence_end sequence_id sequence_start "
     "service_tier session_id store user",
     kLabel},
    {"messages[].content[].cache_control messages[].content[].signature "
     "messages[].tool_calls[].function.parsed_arguments "
     "messages[].tool_calls[].index tools[].cache_control",
     kLabel},
    // Hints on how to compute or to send the same reply.
    {"backend_sampling binary_data_output flat_logprobs guided_decoding_backend id_slot "
     "n_cache_reuse output_kind prediction sse_ping_interval stream_interval "
     "structured_outputs.backend triton_enable_empty_final_response",
     kLabel},
    // Parameters of features that are never on.
    {"adaptive_decay dry_allowed_length dry_base dry_penalty_last_n dry_sequence_breakers "
     "dynatemp_exponent early_stopping grammar_type length_penalty media_io_kwargs mirostat_eta "
     "mirostat_tau mm_payload mm_processor_kwargs n_discard n_keep prompt_logprob_start "
     "return_mm_kwargs routed_experts_prompt_start truncation_side xtc_threshold",
     kLabel},
};

using RulesByName = std::map<std::string, const FieldRule*, std::less<>>;

const RulesByName& IndexOfRules() {
  static const RulesByName* const kIndex = [] {
    auto* index = new RulesByName;
    for (const FieldRule& rule : FieldRules()) {
      for (const absl::string_view name : absl::StrSplit(std::string(rule.names), ' ')) {
        index->emplace(name, &rule);
      }
    }
    return index;
  }();
  return *kIndex;
}

bool HasRulesUnder(const std::string& prefix) {
  const auto next = IndexOfRules().lower_bound(prefix);
  return next != IndexOfRules().end() && next->first.starts_with(prefix);
}

class FieldChecker {
 public:
  FieldChecker(const OrderedJson& request, JsonApi api, serving::CallLog& log)
      : request_(request), api_(api), log_(log) {}

  // `prefix` is the object's path, with its dot.
  absl::Status CheckMembers(const OrderedJson& object, const std::string& prefix) const {
    // The field's own reader says what is wrong with another type.
    if (!object.is_object()) return absl::OkStatus();
    for (const auto& [name, value] : object.get_ref<const OrderedJson::object_t&>()) {
      if (!value.is_null()) RETURN_IF_ERROR(Check(prefix + name, name, value));
    }
    return absl::OkStatus();
  }

 private:
  absl::Status Check(const std::string& path, const std::string& name,
                     const OrderedJson& value) const {
    const auto found = IndexOfRules().find(path);
    // A name such as "stream_options.include_usage" is no member of stream_options.
    if (found == IndexOfRules().end() || name.find('.') != std::string::npos) {
      log_.AddUnknownField(path);
      return absl::OkStatus();
    }
    const FieldRule& rule = *found->second;
    if (rule.treatment == kLabel) return absl::OkStatus();
    if (rule.treatment == kFollowed && (rule.apis & BitOf(api_)) != 0)
      return CheckParts(path, value);
    return WithReason(CheckIsIdle(path, rule, value), reason::kUnsupportedParameter, path);
  }

  absl::Status CheckParts(const std::string& path, const OrderedJson& value) const {
    // vLLM's older name for the same object.
    if (path == "guided_decoding") return CheckMembers(value, "structured_outputs.");
    if (HasRulesUnder(path + ".")) return CheckMembers(value, path + ".");
    if (!value.is_array() || !HasRulesUnder(path + "[].")) return absl::OkStatus();
    for (const OrderedJson& item : value) RETURN_IF_ERROR(CheckMembers(item, path + "[]."));
    return absl::OkStatus();
  }

  absl::Status CheckIsIdle(const std::string& path, const FieldRule& rule,
                           const OrderedJson& value) const {
    if (rule.applies != nullptr && !rule.applies(request_)) return absl::OkStatus();
    const std::string refusal =
        absl::StrFormat("%s is not supported%s", path,
                        rule.treatment == kFollowed ? " in this kind of request" : "");
    if (rule.idle_values.empty()) return absl::InvalidArgumentError(refusal);
    // A chat's template writes its own special tokens, and a prompt gets the tokenizer's.
    const bool is_reversed = path == "add_special_tokens" && api_ == JsonApi::kChat;
    const OrderedJson idle = OrderedJson::parse(is_reversed ? "[false]" : rule.idle_values);
    const auto lists = [&idle](const OrderedJson& one) {
      return std::find(idle.begin(), idle.end(), one) != idle.end();
    };
    const bool is_blank = value.empty() || value == "";  // NOLINT(readability-container-size-empty)
    if (is_blank || lists(value) || (value == false && !lists(true))) return absl::OkStatus();
    if (idle.empty()) return absl::InvalidArgumentError(refusal);
    const auto show = [](std::string* text, const OrderedJson& one) { *text += ToJsonText(one); };
    return Invalid("%s, except as %s", refusal, absl::StrJoin(idle, " or ", show));
  }

  const OrderedJson& request_;
  JsonApi api_;
  serving::CallLog& log_;
};

}  // namespace

std::span<const FieldRule> FieldRules() {
  static const std::vector<FieldRule>* const kRules = [] {
    auto* rules = new std::vector<FieldRule>(std::begin(kFieldRules), std::end(kFieldRules));
    for (const sampling::SettingInfo& setting : sampling::kSettings) {
      rules->push_back({setting.name});
      if (setting.json_alias != nullptr) rules->push_back({setting.json_alias});
    }
    return rules;
  }();
  return *kRules;
}

absl::Status CheckFields(const OrderedJson& request, JsonApi api, serving::CallLog& log) {
  return FieldChecker(request, api, log).CheckMembers(request, "");
}

}  // namespace bitsift::api
