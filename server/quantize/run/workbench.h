// Drives the model's own forward pass a layer, a block or a matrix at a time, for activations that
// live on the host.
#pragma once

#include <map>
#include <memory>
#include <optional>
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
  const model::BlockSpec* changed = nullptr;  // runs in place of the model's, with the same modules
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

  // The model and the pool must outlive it. `per_layer` is for a model that has such an embedding.
  static absl::StatusOr<std::unique_ptr<Workbench>> Create(
      std::unique_ptr<Backend> backend, const model::ModelSpec& spec, int window, ThreadPool& pool,
      std::optional<PerLayerEmbedding> per_layer = {});

  Backend& backend() { return *backend_; }
  const model::ModelSpec& spec() const { return spec_; }
  ThreadPool& pool() { return pool_; }
  int window() const { return limits_.context; }
  int most_tokens() const { return limits_.tokens; }
  absl::Status status() { return backend_->Finish(); }

  absl::StatusOr<DeviceModules> Upload(std::span<const HostModule> modules);

  // `weights` are a layer's. These three leave in the window any cache that later layers read.
  void RunLayer(int layer, const DeviceModules& weights, Window& window);
  void RunBlock(BlockIndex index, const DeviceModules& weights, Window& window);
  // What the block's last matrix multiplies, such as attention's outputs or an MLP's hidden values.
  Matrix WriterInputs(BlockIndex index, const DeviceModules& weights, Window& window);

  // The rest do not attend, so the rows may be any tokens in any order.
  Matrix Read(const model::Projection& reader, const Matrix& residual);
  void AddToResidual(const model::Projection& writer, const Matrix& input, Matrix& residual);
  HostRoutes Route(BlockIndex index, const model::Projection& router, const Matrix& residual);
  // Of an expert, or a shared one. `input` has a second matrix only if it is gated.
  Matrix ExpertHidden(const model::Projection& input, Activation activation, const Matrix& normed);
  Matrix Logits(const DeviceModules& ends, const Matrix& residual);

 private:
  Workbench(std::unique_ptr<Backend> backend, const model::ModelSpec& spec, int window,
            ThreadPool& pool);

  absl::Status Allocate();
  // Starts a list of operations.
  const model::StepInputs& Begin(int64_t tokens);
  // And uploads the residual stream.
  const model::StepInputs& Begin(const Matrix& residual);
  const model::BlockSpec& SpecOf(BlockIndex index) const;
  // Begins a list with only this block.
  void Record(BlockIndex index, const DeviceModules& weights, const Window& window);
  const float* RecordExpertHidden(const model::Projection& input, Activation activation,
                                  const float* normed);
  // What a block reads beside the residual stream: another layer's cache, or per-layer inputs.
  void UploadSideInputs(const model::BlockSpec& block, const Window& window);
  // Fetches the cache that a block has just written, if later layers read it.
  void KeepCache(BlockIndex index, Window& window);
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
  std::map<int, int64_t> shared_cache_bytes_;             // by the layer that writes the cache
  std::optional<PerLayerEmbedding> per_layer_;
  Matrix per_layer_inputs_;  // as Pass has them, with only the current layer's share filled
};

}  // namespace bitsift::quantizer
