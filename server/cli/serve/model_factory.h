#pragma once

#include <atomic>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "kernels/devices.h"
#include "server/cli/serve/serve.h"
#include "server/serving/models/model_admin.h"
#include "server/serving/server_state.h"

namespace bitsift {

// Makes the models of one server from its flags, within one budget of memory.
class ModelFactory {
 public:
  // `on_fault` hears of a device that has failed, on any thread, and must not block.
  ModelFactory(const ServeFlags& flags, ServerState& server,
               std::function<void(const absl::Status&)> on_fault);

  // Loads and installs the models that the command line names. It must come first.
  absl::Status LoadFirstModels();

  // A ModelLoader, for one thread at a time.
  absl::StatusOr<std::unique_ptr<ServedModel>> LoadLater(const LoadOrder& order,
                                                         const std::atomic<bool>& abandoned);

 private:
  // A model whose files are at hand.
  struct Plan {
    std::string name;
    ModelFlags flags;
    std::filesystem::path path;
    ModelOptions options;
  };

  absl::StatusOr<Plan> MakePlan(const LoadOrder& order, const Progress& progress) const;
  absl::StatusOr<std::unique_ptr<ServedModel>> Load(Plan plan);

  const ServeFlags& flags_;
  ServerState& server_;
  EngineOptions engine_options_;
  std::optional<std::string> chat_template_;
  OpenedDevice device_;  // Its back end is the next model's, if it has one.
  int64_t free_at_start_ = 0;
};

}  // namespace bitsift
