// Drives the model's own forward pass a layer, a block or a matrix at a time, for activations that
// live on the host.
#pragma once

#include <memory>
#include <vector>

#include "server/model/run/prompt_runner.h"
#include "server/quantize/run/host_model.h"

namespace bitsift::quantizer {

// HostModules on the device, in the same order.
struct DeviceModules {
  std::vector<model::Projection> modules;
  std::vector<std::unique_ptr<Weights>> matrices;
  std::vector<Buffer> vectors;
};

struct BlockIndex {
  int layer = 0;
  int block = 0;
};

struct HostRoutes {
  std::vector<int32_t> experts;  // [tokens][choices]
  std::vector<float> weights;
};

// As with a back end, a failure of the device shows in the next check of status().
class Workbench {
 public:
  // The most tokens that one GEMM of a MomentSum covers, and the features that it yields.
  static constexpr int64_t kChunkTokens = 960;
  static constexpr int64_t kBandFeatures = 192;

  // The model and the pool must outlive it.
  static absl::StatusOr<std::unique_ptr<Workbench>> Create(std::unique_ptr<Backend> backend,
                                                           const model::ModelSpec& spec, int window,
                                                           ThreadPool& pool);

  Backend& backend() { return *backend_; }
  const model::ModelSpec& spec() const { return spec_; }
  ThreadPool& pool() { return pool_; }
  int window() const { return limits_.context; }
  int most_tokens() const { return limits_.tokens; }
  absl::Status status() { return backend_->Finish(); }

  absl::StatusOr<DeviceModules> Upload(std::span<const HostModule> modules);

  // Each row of `residual` is a token, and the first is at position 0. `weights` are a layer's.
  void RunLayer(int layer, const DeviceModules& weights, Matrix& residual);
  void RunBlock(BlockIndex index, const DeviceModules& weights, Matrix& residual);

  // What the block's last matrix multiplies: attention's outputs, or an MLP's hidden values.
  Matrix WriterInputs(BlockIndex index, const DeviceModules& weights, const Matrix& residual);

  // The rest do not attend, so the rows may be any tokens in any order.
  void AddToResidual(const model::Projection& writer, const Matrix& input, Matrix& residual);
  HostRoutes Route(const model::MixtureSpec& mixture, const model::Projection& router,
                   const Matrix& residual);
  Matrix ExpertHidden(const model::MixtureSpec& mixture, const model::Projection& gate_and_up,
                      const Matrix& normed);
  Matrix Logits(const DeviceModules& ends, const Matrix& residual);

 private:
  Workbench(std::unique_ptr<Backend> backend, const model::ModelSpec& spec, int window,
            ThreadPool& pool);

  absl::Status Allocate();
  // Uploads the residual stream, and starts a list of operations.
  const model::StepInputs& Begin(const Matrix& residual);
  void Record(BlockIndex index, const DeviceModules& weights);
  // Runs the list, and fetches one of its results.
  Matrix Finish(const float* result, int64_t rows, int64_t columns);
  Matrix Fetch(const float* from, int64_t rows, int64_t columns);
  model::Pass& pass() { return runner_.forward().pass(); }

  std::unique_ptr<Backend> backend_;  // first, as all memory below is its own
  const model::ModelSpec& spec_;
  ThreadPool& pool_;
  model::ForwardLimits limits_;
  model::PromptRunner runner_;
  std::vector<std::vector<model::BlockModules>> blocks_;  // of each layer
};

}  // namespace bitsift::quantizer
