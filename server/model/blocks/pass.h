// The forward pass as blocks see it: a residual stream, scratch memory, and a list of operations.
#pragma once

#include <span>
#include <type_traits>
#include <vector>

#include "server/model/blocks/scratch.h"
#include "server/model/spec/modules.h"

namespace bitsift::model {

// The tokens of one step.
struct PassInputs {
  int tokens = 0;
  int coarse_tokens = 0;                  // as in LinearOp
  int input_bits = 8;                     // as in LinearOp
  const int32_t* short_tokens = nullptr;  // as in AttentionOp
};

// Records the operations of a step, for its caller to run. Until Allocate, all the device pointers
// that it hands out are null.
class Pass {
 public:
  // The model must outlive it.
  Pass(const ModelSpec& model, int most_tokens, int context);

  // What Allocate takes. The largest step must have been recorded.
  int64_t DeviceBytes() const;
  absl::Status Allocate(Backend& backend, int threads);

  // Starts an empty list of operations.
  void Begin(const PassInputs& inputs);
  std::span<const Op> ops() const { return ops_; }

  // The operations up to the last that changes a sequence's state. A step that wants no output
  // needs no others.
  std::span<const Op> state_ops() const { return ops().first(state_op_count_); }

  // Goes on with only some of the tokens. `indexes` are theirs, ascending.
  void Narrow(const int32_t* indexes, int tokens, int coarse_tokens);

  // Around each layer, and after each of its blocks.
  void BeginLayer(Wiring wiring) { wiring_ = wiring; }
  void EndBlock();
  void EndLayer();

  // The rest is for blocks.

  const ModelSpec& model() const { return *model_; }
  Wiring wiring() const { return wiring_; }  // of the layer
  const PassInputs& inputs() const { return inputs_; }
  float* residual() const { return As<float>(residual_); }  // [tokens][hidden size]
  // 0 for every token, to index a table of one row.
  const int32_t* zeros() const { return As<int32_t>(zeros_); }

  // [tokens][layers][EmbeddingSpec::per_layer_size], for the whole pass.
  float* per_layer_inputs() const { return As<float>(per_layer_inputs_); }
  // For rows of at most the hidden size, or kMaxHeadSize.
  Norm UnweightedNorm() const { return {NormKind::kRms, model_->norm.epsilon, As<float>(ones_)}; }

  // [tokens][width], until the block ends. Its address does not depend on the number of tokens.
  template <typename T>
  T* Temporary(int64_t width) {
    // Apart, because a GPU's self-check skips some operations, and the next must still find indexes
    // that are in range.
    if constexpr (std::is_same_v<T, float>) {
      return activations_.Take(most_tokens_ * width);
    } else {
      return indexes_.Take(most_tokens_ * width);
    }
  }

  // Norms the residual stream and multiplies it, into a temporary.
  float* Read(const Projection& projection, Activation activation = Activation::kNone,
              bool gated = false);

  // Norms and multiplies the values of an earlier operation, into a temporary.
  float* Multiply(const Projection& projection, const float* input);

  // Multiplies `input`, and adds the result to the residual stream.
  void Write(const Projection& projection, const float* input);

  // The same for the result of the Read just before, which nothing else may read.
  void WriteLastRead(const Projection& projection);

  // What Read and Write start from: a GEMM for all the tokens, at their precisions, with no output.
  LinearOp LinearOf(const Projection& projection, const float* input) const;

  void Add(const Op& op) { ops_.push_back(op); }
  void AddStateful(const Op& op);

  // Sets the RoPE tables of `op`, for ModelSpec::ropes[index].
  void SetRope(int index, AttentionOp& op) const;

  // The table of a RoPE that has only one.
  const float* RopeTableOf(int index) const { return As<float>(ropes_[index].usual); }

  // For the quantizer, which fits a matrix to its inputs.
  struct Tap {
    std::span<const Op> ops;  // that make `values`
    const float* values = nullptr;
  };
  Tap last_write_input() const { return {ops().first(tap_op_count_), tap_}; }

 private:
  struct RopeTables {
    Buffer usual;
    Buffer for_short_runs;  // only with LongRoPE, in a context that has long sequences too
  };

  // In a parallel layer, writes wait until every block has read the stream.
  bool DefersWrites() const { return wiring_ == Wiring::kParallel; }
  int64_t OnesCount() const;
  int64_t PerLayerFloats() const;

  const ModelSpec* model_;
  int most_tokens_;
  int context_;
  Buffer residual_;
  Buffer per_layer_inputs_;
  Buffer zeros_;
  Buffer ones_;
  std::vector<RopeTables> ropes_;
  ScratchArena<float> activations_;
  ScratchArena<int32_t> indexes_;

  PassInputs inputs_;
  std::vector<Op> ops_;
  size_t state_op_count_ = 0;
  Wiring wiring_ = Wiring::kPreNorm;
  std::vector<Op> deferred_;
  size_t tap_op_count_ = 0;
  const float* tap_ = nullptr;
};

}  // namespace bitsift::model
