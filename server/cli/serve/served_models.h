// What the flags of `serve` ask of its ModelLoader.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/cli/serve/serve.h"
#include "server/serving/models/model_loader.h"
#include "server/serving/server_state.h"

namespace bitsift::cli {

// From MODEL or NAME=MODEL. A path with "=" in it is still a path.
serving::LoadOrder ToLoadOrder(const std::string& argument);

// The models that the command line names, each with a name of its own.
absl::StatusOr<std::vector<serving::LoadOrder>> ToLoadOrders(const ServeFlags& flags);

// `on_fault` hears of a device that has failed, on any thread, and must not block.
serving::LoaderOptions ToLoaderOptions(const ServeFlags& flags,
                                       std::function<void(const absl::Status&)> on_fault);

// Writes to the server's log. Both arguments must outlive it.
serving::LoaderLog LogOfLoader(const ServeFlags& flags, serving::ServerState& server);

}  // namespace bitsift::cli
