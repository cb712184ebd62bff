#pragma once

#include <atomic>
#include <filesystem>
#include <functional>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "base/worker_pool.h"
#include "server/serving/models/model_loader.h"
#include "server/serving/server_state.h"

namespace bitsift::serving {

// As ModelLoader::LoadLater.
using LoadFunction = std::function<absl::StatusOr<std::unique_ptr<ServedModel>>(
    const LoadOrder& order, const std::atomic<bool>& abandoned)>;

// Changes the models of a running server, one change at a time, on a thread of its own.
// Thread-safe.
class ModelAdmin {
 public:
  static constexpr int kMaxWaitingChanges = 16;

  struct Loaded {
    ModelRegistry::Lease model;
    bool replaced = false;
  };

  // Models come only from within `folder`, which must be canonical.
  ModelAdmin(ServerState& server, std::filesystem::path folder, LoadFunction loader);
  // Abandons. The server's models must be draining, or it may wait long for a retired one.
  ~ModelAdmin() { Abandon(); }

  // Unless these fail, they call `done` exactly once. The order's path is relative to the folder.
  absl::Status Load(LoadOrder order, std::function<void(const absl::StatusOr<Loaded>&)> done);
  absl::Status Unload(std::string name, std::function<void(const absl::Status&)> done);

  // Makes the load that is under way, and all later changes, fail with UNAVAILABLE.
  void Abandon() { abandoned_ = true; }

 private:
  absl::Status Enqueue(std::function<void()> change);
  absl::Status CheckRunning() const;
  absl::StatusOr<std::filesystem::path> Locate(const std::filesystem::path& path) const;
  absl::StatusOr<Loaded> LoadNow(const LoadOrder& order);

  ServerState& server_;
  const std::filesystem::path folder_;
  const LoadFunction loader_;
  std::atomic<bool> abandoned_ = false;
  std::atomic<int> waiting_ = 0;
  // Last, so that they stop before what their tasks use.
  WorkerPool reaper_{1};  // waits for retired models, which a long reply can keep for minutes
  WorkerPool worker_{1};
};

}  // namespace bitsift::serving
