// Gets what tells the size of a GGUF model on the hub, and downloads none of its weights.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string_view>

#include "absl/status/statusor.h"
#include "server/hub/hub.h"

namespace bitsift::hub {

struct HeaderFiles {
  std::filesystem::path path;
  // Set if the model is not in the cache. Its files are then temporary stand-ins, which have the
  // real ones' headers and sizes, and last as long as this does.
  std::shared_ptr<void> stand_ins;
};

// Nothing unless `model` is a Hugging Face name with a :tag.
absl::StatusOr<std::optional<HeaderFiles>> FetchGgufHeaders(std::string_view model,
                                                            const HubLog& log);

}  // namespace bitsift::hub
