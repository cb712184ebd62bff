// Runs the pieces of a layer on a device, a window at a time, for activations that live on the
// host.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "server/model/blocks/layer_pass.h"
#include "server/quantize/run/host_model.h"

namespace bitsift::quantizer {

// Modules on the device, by slot.
struct DeviceModules {
  std::vector<Projection> modules;
  std::vector<std::unique_ptr<Weights>> matrices;
  std::vector<Buffer> vectors;
};

struct HostRoutes {
  std::vector<int32_t> experts;  // [tokens][choices]
  std::vector<float> weights;
};

// As with a back end, a failure of the device shows in the next check of status().
class Workbench {
 public:
  // The most tokens that one product of a MomentSum covers, and the features that it yields.
  static constexpr int64_t kChunkTokens = 960;
  static constexpr int64_t kBandFeatures = 192;

  // The configuration and the pool must outlive it.
  static absl::StatusOr<std::unique_ptr<Workbench>> Create(std::unique_ptr<Backend> backend,
                                                           const ModelConfig& config, int window,
                                                           ThreadPool& pool);

  Backend& backend() { return *backend_; }
  const ModelConfig& config() const { return config_; }
  ThreadPool& pool() { return pool_; }
  int window() const { return plan_.limits.context; }
  int most_tokens() const { return plan_.limits.tokens; }
  absl::Status status() { return backend_->Finish(); }

  absl::StatusOr<DeviceModules> Upload(std::span<const HostModule> modules);

  // Each row of `residual` is a token, and the first is at position 0.
  void RunLayer(int layer, const DeviceModules& weights, Matrix& residual);
  Matrix Attend(int layer, const DeviceModules& weights, const Matrix& residual);

  // These treat each token by itself.
  Matrix Expand(const Projection& mlp_input, const Matrix& residual);
  void AddToResidual(const Projection& projection, const Matrix& input, Matrix& residual);
  HostRoutes Route(const Projection& router, const Matrix& residual);
  void RunExperts(const DeviceModules& weights, Matrix& residual);
  Matrix Logits(const DeviceModules& ends, const Matrix& residual);

 private:
  Workbench(std::unique_ptr<Backend> backend, const ModelConfig& config, ThreadPool& pool)
      : backend_(std::move(backend)), config_(config), pool_(pool) {}

  StepInputs Start(const Matrix& residual);
  Matrix Fetch(const float* from, int64_t rows, int64_t columns);

  std::unique_ptr<Backend> backend_;  // first, as all memory below is its own
  const ModelConfig& config_;
  ThreadPool& pool_;
  MemoryPlan plan_;
  std::optional<LayerPass> pass_;
  Buffer counting_;  // 0, 1, 2, ...
  Buffer zeros_;
  Buffer run_starts_;
  Buffer cache_;
  Buffer mixed_;
  Buffer logits_;
  std::array<int32_t, 2> run_ = {};
};

}  // namespace bitsift::quantizer
