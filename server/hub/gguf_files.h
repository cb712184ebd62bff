// GGUF models on the hub, where one repository has a file for each quantization.
#pragma once

#include <memory>
#include <string>

#include "server/hub/cache.h"
#include "server/hub/client.h"
#include "server/hub/model.h"

namespace bitsift {

// The file that `tag` picks, with all its shards, whatever is wanted. An architecture, setting,
// tokenizer or type of tensor that we cannot run is refused after only the headers.
// `client` and `cache` must outlive the result.
std::unique_ptr<HubModel> MakeGgufHubModel(HubClient& client, const HubCache& cache,
                                           const std::string& tag);

}  // namespace bitsift
