// Models on the hub as transformers saves them: a config.json, a tokenizer and safetensors.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "server/hub/cache.h"
#include "server/hub/client.h"
#include "server/hub/model.h"

namespace bitsift {

// `client` and `cache` must outlive the result.
std::unique_ptr<HubModel> MakeSafetensorsHubModel(HubClient& client, const HubCache& cache);

// Every file but the weights that such a model may need.
std::vector<std::string> SettingsAndTextFiles();

}  // namespace bitsift
