// Models that also take images or sound. Only their text model is loaded.
#pragma once

#include <span>
#include <string_view>

#include "absl/status/statusor.h"
#include "base/json.h"
#include "server/model/spec/model_spec.h"

namespace bitsift::model {

struct Wrapper {
  std::string_view model_type;
  std::string_view text_type;  // where "text_config" names none
  bool usually_tied = false;
  std::string_view unsupported;  // a member of "text_config" that must be absent or null
};

std::span<const Wrapper> Wrappers();

// The settings of the text model, with its "model_type".
absl::StatusOr<Json> TextConfigOf(const Json& config, const Wrapper& wrapper);

// Makes the spec of a text model that of the same model inside a wrapper's checkpoint.
absl::Status Wrap(const Json& config, const Wrapper& wrapper, ModelSpec& model);

}  // namespace bitsift::model
