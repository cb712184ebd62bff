#pragma once

#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "clients/cpp/client.h"
#include "server/cli/serve/serve.h"

namespace bitsift::cli {

// Loads `model` as `serve` would with these flags, and gives `use` a client of it. The calls stay
// inside the process: no socket is opened. If the device fails, the process ends.
absl::Status WithLocalModel(const std::string& model, ServeFlags flags,
                            absl::FunctionRef<absl::Status(const Client&)> use);

}  // namespace bitsift::cli
