#pragma once

#include <atomic>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "base/progress.h"
#include "kernels/backend.h"
#include "server/model/run/step.h"

namespace bitsift::weight_cache {
class WeightCache;
}  // namespace bitsift::weight_cache

namespace bitsift::model {

struct WeightOptions {
  // The format of the layers' matrices; without one they stay as the checkpoint has them.
  std::optional<QuantFormat> quantize;
  // The format of the embedding and the head. By default 8 bits if `quantize` is quantized.
  std::optional<QuantFormat> quantize_head;
  // Makes seeded packed weights, and reads nothing but config.json.
  bool random = false;
  // If set, weights are rounded stochastically, from this seed, and not to nearest.
  std::optional<uint64_t> rounding_seed;
  // If not 0, the tokens that there are. Any further rows of the embedding and the head are
  // padding.
  int vocabulary = 0;
  weight_cache::WeightCache* cache = nullptr;  // if set, what is quantized goes through it
};

// How a model shares its device's memory with other models.
struct MemorySharing {
  int64_t free_at_start = 0;  // before any model was loaded; 0 takes what is free now
  int64_t taken = 0;          // by the models that are loaded, whether they have touched it or not
  int64_t replaced = 0;       // of that, by the model that this one replaces
  // By models that are about to be freed. A plan counts on that memory, and fails with
  // RESOURCE_EXHAUSTED if it would need it now.
  int64_t retiring = 0;
  // The models to be loaded after this one. Each gets as much KV cache, if none is asked for.
  int later_models = 0;
  int64_t later_weight_bytes = 0;
  // Leaves room for a replacement of this size, with as much KV cache, unless each of the two would
  // then have less than one context.
  bool may_be_replaced = false;
};

// Where drafts come from. Text that a format forces is one with all but kOff.
enum class Speculation {
  kOff,
  kAuto,  // n-grams, and the draft model, or else any MTP head that can be loaded
  kNgram,
  kMtp,  // which the model must have
};

// A small model with the same vocabulary. It shares its target's device and memory plan.
struct DraftModel {
  std::filesystem::path path;
  WeightOptions weights;
};

struct ModelOptions {
  static constexpr int kMaxBatch = 1024;

  WeightOptions weights;
  KvType kv_type = KvType::kF16;
  int threads = 1;             // for converting weights
  int context = 0;             // 0: the model's own, or as much as the KV cache holds
  int max_batch = 64;          // sequences in a step
  int step_tokens = 0;         // tokens in a step; 0 picks for the device
  int64_t kv_cache_bytes = 0;  // 0: what `memory_fraction` leaves
  // The share of the device's free memory that the model may take; 0 picks for the device.
  double memory_fraction = 0;
  // If not 0, experts reside on the host, and a GPU caches them in this much of its own memory.
  int64_t expert_cache_bytes = 0;
  bool full_head = false;  // never scans the head, and makes no copy of it
  Speculation speculation = Speculation::kOff;
  std::optional<DraftModel> draft;  // only with Speculation::kAuto
  MemorySharing sharing;
  Progress progress;
  const std::atomic<bool>* abandoned = nullptr;  // once it is true, loading fails with CANCELLED
  // Only tests do without a GPU's self-check. Kernels and graphs are then made on first use.
  bool self_check = true;
  // If set, it hears on another thread of a GPU's step that outlasts `step_timeout`, in the
  // self-check or later. It must not block.
  std::function<void(const absl::Status&)> on_hang;
  absl::Duration step_timeout = absl::InfiniteDuration();
};

struct ModelInfo {
  std::string architecture;  // model_type in config.json
  std::string format;  // of the layers' matrices, the most used first: "int4g32", "Q4_K, Q6_K"
  DeviceInfo device;
  int64_t parameters = 0;
  int trained_context = 0;
  int64_t weight_bytes = 0;  // with any copy of the head
  int64_t kv_cache_bytes = 0;
  int64_t scratch_bytes = 0;  // activations, logits and the back end's own
  int64_t device_bytes = 0;   // those three, less the weights that stay on the host
  int64_t table_bytes = 0;    // of per-layer embeddings, which a GPU reads from the host
  int experts = 0;            // in all layers
  int64_t expert_bytes = 0;   // their share of `weight_bytes`
  int cached_experts = 0;     // the most that fit the expert cache, if there is one
  bool selective_head = false;
  // For people: what draft_runner() is, and the bytes of its weights. The bytes above include it,
  // but `parameters` and what is said of experts are the model's alone.
  std::string drafter;
  int64_t drafter_bytes = 0;
  // For the log: what the checkpoint holds and goes unused, and fast paths that were turned off.
  std::vector<std::string> notes;
  std::optional<absl::Duration> self_check_time;  // if a GPU has passed one
  int graphs = 0;                                 // that the self-check captured, with a drafter's
  int timed_cases = 0;                            // as in SelfCheckReport
};

// A model on a device, with all the memory that it will ever use.
class Model : public StepRunner {
 public:
  virtual const ModelInfo& info() const = 0;

  // The most samples that a step may have for ReadLogits to work.
  virtual int logit_rows() const = 0;

  // Copies out the logits of the last step, [samples][vocabulary], once it has been collected.
  // The step's samples must all have asked for log-probabilities, at one precision, over all
  // tokens.
  virtual absl::Status ReadLogits(std::span<float> logits) = 0;
};

struct ModelOrder {
  std::filesystem::path path;  // a folder with config.json and safetensors, or a GGUF file
  ModelOptions options;
};

// Loads models that share `backend`: its queue, its threads and its scratch memory. One thread at a
// time may use any of them. Each plans with the memory that is free when its turn comes, so one
// that could take it all needs a `sharing`.
//
// They load together because a load invalidates a GPU's graphs, and may turn off its fast paths.
absl::StatusOr<std::vector<std::unique_ptr<Model>>> LoadModels(std::span<const ModelOrder> orders,
                                                               std::unique_ptr<Backend> backend);

// Loads a model that has `backend` to itself.
absl::StatusOr<std::unique_ptr<Model>> LoadModel(const std::filesystem::path& path,
                                                 std::unique_ptr<Backend> backend,
                                                 const ModelOptions& options);

// Fails if LoadModel would refuse the folder's config.json; needs no other file.
absl::Status CheckModelConfig(const std::filesystem::path& folder);

struct TensorSummary {
  std::string name;
  std::vector<int64_t> shape;
  std::string stored;  // its type in the checkpoint
  std::string format;  // its format once loaded
  int64_t parameters = 0;
  int64_t bytes = 0;      // once loaded
  bool imported = false;  // it is stored quantized, and stays so
};

struct ModelSummary {
  std::string architecture;
  int layers = 0;
  int trained_context = 0;
  int vocabulary = 0;
  std::vector<TensorSummary> tensors;
  int64_t head_copy_bytes = 0;  // besides the tensors, unless ModelOptions::full_head
};

// What LoadModel would load, with the same checks of names and shapes, converting nothing.
absl::StatusOr<ModelSummary> InspectModel(const std::filesystem::path& folder,
                                          const WeightOptions& options);

}  // namespace bitsift::model
