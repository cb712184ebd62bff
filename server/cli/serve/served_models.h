// What the flags of `serve` ask of its ModelLoader.
#pragma once

#include <functional>
#include <vector>

#include "absl/status/statusor.h"
#include "server/cli/serve/serve.h"
#include "server/serving/models/model_loader.h"
#include "server/serving/server_state.h"

namespace bitsift {

// The models that the command line names, each with a name of its own.
absl::StatusOr<std::vector<LoadOrder>> ToLoadOrders(const ServeFlags& flags);

// `on_fault` hears of a device that has failed, on any thread, and must not block.
LoaderOptions ToLoaderOptions(const ServeFlags& flags,
                              std::function<void(const absl::Status&)> on_fault);

// Writes to the server's log. Both arguments must outlive it.
LoaderLog LogOfLoader(const ServeFlags& flags, ServerState& server);

}  // namespace bitsift
