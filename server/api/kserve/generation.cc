#include "server/api/kserve/generation.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "base/refusal.h"
#include "base/status.h"
#include "server/api/json/json_settings.h"
#include "server/api/json/request_fields.h"
#include "server/api/kserve/tensors.h"

namespace bitsift::kserve {
namespace {

std::optional<bool> Flag(const Inputs& inputs, std::string_view name) {
  const auto found = inputs.find(name);
  if (found == inputs.end()) return std::nullopt;
  return found->second.front() != 0;
}

OrderedJson ValueOf(const inference::InferParameter& parameter) {
  if (parameter.has_bool_param()) return parameter.bool_param();
  if (parameter.has_int64_param()) return parameter.int64_param();
  if (parameter.has_uint64_param()) return parameter.uint64_param();
  if (parameter.has_double_param()) return parameter.double_param();
  return parameter.string_param();
}

// Clients send numbers, and even objects, as strings: KServe's has no parameter for a float.
void ReadValuesInStrings(OrderedJson& settings) {
  for (auto& [name, value] : settings.get_ref<OrderedJson::object_t&>()) {
    if (!value.is_string() || name == "stop" || name == "guided_regex" || name == "cache_salt")
      continue;
    std::string text = value.get<std::string>();
    if (text == "True" || text == "False") absl::AsciiStrToLower(&text);
    const auto wrapped = ParseOrderedJsonObject(absl::StrCat("{\"\":", text, "}"));
    if (wrapped.ok() && wrapped->size() == 1) value = wrapped->front();
  }
}

// The request's parameters, and over them its sampling_parameters.
absl::StatusOr<OrderedJson> SettingsOf(const inference::ModelInferRequest& message,
                                       const Inputs& inputs) {
  if (message.parameters().size() > kMaxOrderedMembers) {
    return Invalid("a request must have at most %d parameters", kMaxOrderedMembers);
  }
  OrderedJson settings = OrderedJson::object();
  for (const auto& [name, parameter] : message.parameters()) settings[name] = ValueOf(parameter);
  if (const auto text = inputs.find("sampling_parameters"); text != inputs.end()) {
    absl::StatusOr<OrderedJson> parsed = ParseOrderedJsonObject(text->second);
    RETURN_IF_ERROR(WithContext(parsed.status(), "sampling_parameters"));
    for (auto& [name, value] : parsed->get_ref<OrderedJson::object_t&>()) {
      if (!value.is_null()) settings[name] = std::move(value);
    }
  }
  ReadValuesInStrings(settings);
  return settings;
}

std::vector<std::string> ChooseOutputs(const inference::ModelInferRequest& message,
                                       const Inputs& inputs, const JsonFields& settings) {
  std::vector<std::string> names = {"text_output"};
  if (settings.Find("logprobs") != nullptr && !inputs.contains("return_logprobs"))
    names.emplace_back("logprobs");
  for (const auto& [name, value] : inputs) {
    constexpr std::string_view kPrefix = "return_";
    if (name.starts_with(kPrefix) && *Flag(inputs, name))
      names.emplace_back(name.substr(kPrefix.size()));
  }
  if (message.outputs().empty()) return names;
  std::erase_if(names, [&](const std::string& name) {
    return std::ranges::none_of(message.outputs(),
                                [&](const auto& asked) { return asked.name() == name; });
  });
  return names;
}

}  // namespace

absl::StatusOr<size_t> Generation::Read(const inference::ModelInferRequest& message,
                                        absl::Time deadline, CallLog& log) {
  id_ = message.id();
  model_ = message.model_name();
  RETURN_IF_ERROR(CheckVersion(message.model_version()));
  ASSIGN_OR_RETURN(const Inputs inputs, WithReason(ReadInputs(message), reason::kMalformedRequest));
  ASSIGN_OR_RETURN(const OrderedJson settings,
                   WithReason(SettingsOf(message, inputs), reason::kMalformedRequest));
  RETURN_IF_ERROR(CheckFields(settings, JsonApi::kKserve, log));
  absl::Status status;
  const JsonFields fields(settings, status);

  const bool asks_stream =
      Flag(inputs, "stream").value_or(fields.Get<bool>("stream").value_or(false));
  const bool excludes_input = Flag(inputs, "exclude_input_in_output").value_or(asks_stream);
  if (asks_stream && !excludes_input)
    return Invalid("exclude_input_in_output cannot be false in a stream");
  streams_ = asks_stream && can_stream_;
  if (!excludes_input) echoed_prompt_ = inputs.at("text_input");
  outputs_ = ChooseOutputs(message, inputs, fields);

  submission_.inputs = {std::string(inputs.at("text_input"))};
  Request& request = submission_.settings;
  request.most_by_default = kDefaultCompletionTokens;
  request.logprobs = std::ranges::count(outputs_, "logprobs") +
                         std::ranges::count(outputs_, "cumulative_logprob") >
                     0;
  const int64_t alternatives = fields.Get<int64_t>("logprobs").value_or(0);
  request.alternatives = request.logprobs ? alternatives : 0;
  const int64_t timeout = fields.Get<int64_t>("timeout").value_or(0);
  if (timeout < 0) fields.FailType("timeout", "at least 0", timeout);
  request.deadline =
      timeout > 0 ? std::min(deadline, record_.start + absl::Microseconds(timeout)) : deadline;
  ReadSettings(fields, submission_);
  RETURN_IF_ERROR(status);
  choices_.resize(submission_.choices);
  return submission_.Cost(message.ByteSizeLong());
}

absl::StatusOr<std::vector<Reply>> Generation::Submit(const ModelRegistry& models) {
  ASSIGN_OR_RETURN(const ModelRegistry::Lease model, models.Find(model_));
  record_.model = model->name();
  ASSIGN_OR_RETURN(std::vector<Reply> replies,
                   bitsift::Submit(model->engine(), record_.caller, std::move(submission_)));
  tokenizer_ = model->text()->tokenizer();  // It has one, as the engine took a text.
  unfinished_ = choices_.size();
  return replies;
}

void Generation::Add(int choice, Output& part) {
  if (!part.token_ids.empty() && !record_.first_token) record_.first_token = absl::Now();
  if (part.finished) {
    --unfinished_;
    if (!record_.usage) record_.usage = Usage{part.usage.prompt_tokens, part.usage.cached_tokens};
    record_.usage->completion_tokens += part.usage.completion_tokens;
  }
  status_.Update(part.status);
  status_.Update(CheckHeldLogprobs(held_logprobs_ += CountLogprobs(part)));
  if (!status_.ok()) return;
  for (const float logprob : part.logprobs) choices_[choice].cumulative_logprob += logprob;
  prompt_tokens_ = part.usage.prompt_tokens;
  choices_[choice].unsent.Append(part);
}

inference::ModelInferResponse Generation::TakeResponse() {
  inference::ModelInferResponse response;
  response.set_model_name(record_.model);
  response.set_model_version(kVersion);
  response.set_id(id_);
  // Triton's C++ client takes a response without it for the last.
  if (can_stream_)
    (*response.mutable_parameters())["triton_final_response"].set_bool_param(finished());
  if (!status_.ok()) return response;
  for (const std::string& name : outputs_) {
    std::vector<std::string> elements;
    elements.reserve(choices_.size());
    for (const Choice& choice : choices_) elements.push_back(OutputOf(name, choice));
    if (name == "num_input_tokens") elements.resize(1);
    AddOutput(response, name, elements);
  }
  for (Choice& choice : choices_) choice.unsent.Clear();
  held_logprobs_ = 0;
  return response;
}

std::string Generation::OutputOf(const std::string& name, const Choice& choice) const {
  const Output& output = choice.unsent;
  if (name == "text_output") return echoed_prompt_ + output.text;
  if (name == "finish_reason") return output.finished ? NameOf(output.finish_reason) : "None";
  if (name == "cumulative_logprob") return Element<float>(choice.cumulative_logprob);
  if (name == "logprobs") return LogprobsOf(output);
  return Element<uint32_t>(name == "num_input_tokens" ? prompt_tokens_ : output.token_ids.size());
}

// For each position, an object by token id. The rank of a token outside the likeliest is not known.
std::string Generation::LogprobsOf(const Output& output) const {
  OrderedJson positions = OrderedJson::array();
  for (size_t i = 0; i < output.logprobs.size(); ++i) {
    OrderedJson& position = positions.emplace_back();
    const auto add = [&](TokenLogprob one, const OrderedJson& rank) {
      position[std::to_string(one.token)] = {
          {"logprob", one.logprob},
          {"rank", rank},
          {"decoded_token", output.BytesAt(i, one.token, *tokenizer_)}};
    };
    add({output.token_ids[i], output.logprobs[i]}, nullptr);
    if (output.alternatives.empty()) continue;
    int rank = 0;
    for (const TokenLogprob other : output.alternatives[i]) add(other, ++rank);
  }
  return ToJsonText(positions);
}

}  // namespace bitsift::kserve
