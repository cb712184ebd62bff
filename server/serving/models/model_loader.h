#pragma once

#include <atomic>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "server/serving/models/loading.h"
#include "server/serving/models/model_registry.h"

namespace bitsift::serving {

// A model to load. What is not set follows the server's LoaderOptions.
struct LoadOrder {
  std::string path;
  std::string name;
  std::optional<std::string> quantize;
  std::optional<int32_t> context;
  std::optional<int32_t> kv_cache_mb;
};

// For all the models of a server.
struct LoaderOptions {
  // With no model. Its draft model is for the first model, and those that replace it.
  LoadSettings settings;
  model::ModelOptions
      model;  // The loader fills in how the device is shared, but for may_be_replaced.
  engine::EngineOptions
      engine;  // Its on_failure also hears of a device that hangs, or fails in a load.
  std::optional<std::string> chat_template;  // a file, in place of each model's own
};

// What a loader has to say. All must be set.
struct LoaderLog {
  hub::HubLog hub;
  NoteTaker note;
  NoteTaker warning;
  // `why_not_gpu` is as in OpenedDevice.
  std::function<void(const ServedModel& model, const std::string& why_not_gpu)> loaded;
};

// Makes the models of one server, on one device and within one budget of memory. Each has a back
// end of its own, so that one can load, and check its kernels, while the others serve.
class ModelLoader {
 public:
  ModelLoader(ModelRegistry& models, LoaderOptions options, LoaderLog log)
      : models_(models), options_(std::move(options)), log_(std::move(log)) {}

  // Opens the device, then loads and installs the models that the server starts with, each leaving
  // memory for those after it. It must be the first call, even with no orders.
  absl::Status LoadFirstModels(std::span<const LoadOrder> orders, const Progress& progress);

  // Loads a model beside those that are served, and does not install it. It gives up once
  // `abandoned` is true. For one thread at a time.
  absl::StatusOr<std::unique_ptr<ServedModel>> LoadLater(const LoadOrder& order,
                                                         const std::atomic<bool>& abandoned);

 private:
  // A model whose files are at hand.
  struct Plan {
    std::string name;
    LoadSettings settings;
    std::filesystem::path path;
    model::ModelOptions options;
    std::optional<std::filesystem::path> draft;
  };

  absl::StatusOr<Plan> MakePlan(const LoadOrder& order, const Progress& progress) const;
  absl::Status LeaveRoomForLaterModels(std::span<Plan> plans) const;
  absl::StatusOr<std::unique_ptr<ServedModel>> Load(Plan plan);

  ModelRegistry& models_;
  const LoaderOptions options_;
  const LoaderLog log_;
  std::optional<std::string> chat_template_;  // the source
  OpenedDevice device_;  // The first model takes its back end, and each later one opens another.
  int64_t free_at_start_ = 0;
  std::optional<std::string> first_name_;
  bool has_first_models_ = false;
};

}  // namespace bitsift::serving
