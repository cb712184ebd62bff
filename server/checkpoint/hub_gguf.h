// GGUF models on the hub, where one repository has a file for each quantization.
#pragma once

#include <filesystem>

#include "absl/status/statusor.h"
#include "server/checkpoint/gguf/file_names.h"
#include "server/checkpoint/hub.h"
#include "server/checkpoint/hub_name.h"
#include "server/checkpoint/hub_settings.h"

namespace bitsift {

// The file that the name's tag picks, or its first shard, once all of it is in the cache. An
// architecture, setting, tokenizer or type of tensor that we cannot run is refused after only the
// headers.
absl::StatusOr<std::filesystem::path> FetchGguf(const HubName& name, const HubSettings& settings,
                                                const ResolveOptions& options);

// What the hub lists if it answers quickly, and otherwise what is cached.
GgufChoices FindGgufChoices(const HubName& name, const HubSettings& settings);

}  // namespace bitsift
