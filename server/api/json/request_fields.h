// Every field of OpenAI's, vLLM's and llama.cpp's requests, and what is done with it. A field that
// would change the reply is followed or refused, and never dropped.
#pragma once

#include <span>
#include <string_view>

#include "absl/status/status.h"
#include "base/json.h"
#include "server/serving/calls/call_log.h"

namespace bitsift::api {

enum class JsonApi { kCompletions, kChat, kKserve };

struct FieldRule {
  enum class Treatment {
    kFollowed,
    kRefused,  // unless its value changes nothing
    kLabel,    // No value of it changes the reply.
  };
  // Bits, by JsonApi.
  static constexpr unsigned kEveryApi = 7;

  // Between spaces. A name is a path, such as "messages[].role".
  std::string_view names;
  Treatment treatment = Treatment::kFollowed;
  unsigned apis = kEveryApi;  // The others refuse a field that these follow.
  // A JSON list of the values that change nothing. So do null, an empty text, list or object, and
  // false where true is not listed. If there is no list, only null does.
  std::string_view idle_values = "[]";
  // Whether the rest of a request gives the field something to do, if that is not always so.
  bool (*applies)(const OrderedJson& request) = nullptr;
};

std::span<const FieldRule> FieldRules();

// Refuses a field that the API does not follow, by name, and logs those that it does not know.
absl::Status CheckFields(const OrderedJson& request, JsonApi api, serving::CallLog& log);

}  // namespace bitsift::api
