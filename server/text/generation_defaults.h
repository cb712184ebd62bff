#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/sampling/settings.h"
#include "server/text/common/text_documents.h"

namespace bitsift::text {

// What a model's authors ask for where a request is silent. A setting they leave out is empty.
struct GenerationDefaults {
  std::vector<int32_t> eos_ids;  // Any of them ends a reply. Sorted, without repeats.
  bool sample = false;  // greedy unless the file says "do_sample": true, as in transformers
  sampling::SettingValues settings;   // each within its range
  std::optional<int32_t> max_tokens;  // at least 1
  std::vector<std::string> stop;      // as TextStream takes them
  std::vector<std::string> ignored;   // keys that would change replies, and that we do not follow
};

// Reads generation_config.json, or else config.json, which also gives the eos ids if the first has
// none. Neither has to exist.
absl::StatusOr<GenerationDefaults> ReadGenerationDefaults(const TextDocuments& documents);

}  // namespace bitsift::text
