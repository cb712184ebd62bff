// The checks of the operations that read no packed weights, against the reference back end.

#include <algorithm>
#include <numeric>

#include "kernels/cuda/checks/checks.h"
#include "kernels/cuda/checks/comparison.h"
#include "kernels/reference/reference_backend.h"

namespace bitsift::gpu {
namespace {

// Attention on one back end, for two sequences with a cache of their own. The first has the even
// pages, and the second the odd ones.
class AttentionTrial {
 public:
  using Runs = std::array<int, 2>;  // the next tokens of each sequence

  // The arrays of `layer` that never change must be the back end's.
  static absl::StatusOr<AttentionTrial> Create(Backend& backend, const AttentionOp& layer,
                                               int context) {
    AttentionTrial trial(backend, layer, CeilDiv(context, kPageTokens));
    ASSIGN_OR_RETURN(trial.cache_,
                     backend.Allocate(2 * trial.pages_ * backend.KvPageBytes(layer.shape)));
    return trial;
  }

  absl::StatusOr<std::vector<float>> Step(const Runs& runs, const std::vector<float>& qkv) {
    std::vector<Buffer> buffers;
    AttentionOp op = layer_;
    ASSIGN_OR_RETURN(op.batch, PutBatch(runs, buffers));
    const std::vector<float> unwritten(
        int64_t{op.batch.tokens} * op.shape.heads * op.shape.head_size, NAN);
    ASSIGN_OR_RETURN(const Buffer input, CopyToDevice(*backend_, qkv));
    ASSIGN_OR_RETURN(const Buffer output, CopyToDevice(*backend_, unwritten));
    op.qkv = As<float>(input);
    op.cache = cache_.get();
    op.output = As<float>(output);
    backend_->Run(op);
    return CopyToHost(*backend_, op.output, std::ssize(unwritten));
  }

 private:
  AttentionTrial(Backend& backend, const AttentionOp& layer, int64_t pages)
      : backend_(&backend), layer_(layer), pages_(pages) {}

  absl::StatusOr<Batch> PutBatch(const Runs& runs, std::vector<Buffer>& buffers) {
    Batch batch;
    std::vector<int32_t> positions;
    std::vector<int32_t> sequences;
    std::vector<int32_t> run_starts = {0};
    std::vector<int32_t> page_starts;
    std::vector<int32_t> pages;
    for (int sequence = 0; sequence < 2 && runs[sequence] > 0; ++sequence) {
      for (int i = 0; i < runs[sequence]; ++i) {
        positions.push_back(lengths_[sequence]++);
        sequences.push_back(sequence);
      }
      run_starts.push_back(batch.tokens += runs[sequence]);
      page_starts.push_back(static_cast<int32_t>(pages.size()));
      for (int page = 0; page < pages_; ++page) pages.push_back(2 * page + sequence);
      ++batch.sequences;
      batch.longest_run = std::max(batch.longest_run, runs[sequence]);
      batch.longest_context = std::max(batch.longest_context, lengths_[sequence]);
    }
    for (const auto& [device, host] : {std::pair{&batch.positions, &positions},
                                       {&batch.token_sequences, &sequences},
                                       {&batch.run_starts, &run_starts},
                                       {&batch.page_starts, &page_starts},
                                       {&batch.pages, &pages}}) {
      ASSIGN_OR_RETURN(buffers.emplace_back(), CopyToDevice(*backend_, *host));
      *device = As<int32_t>(buffers.back());
    }
    return batch;
  }

  Backend* backend_;
  AttentionOp layer_;
  int64_t pages_;  // of a sequence
  Buffer cache_;
  Runs lengths_ = {};
};

// Both the prefill and the decode kernel split a context that is longer than kUnsplitContext.
constexpr int kUnsplitContext = 128;
constexpr int kTrialContext = 160;

// A short prompt, the rest of it, a decode step beside another prompt, and a decode step of both.
// No step is larger than `most`, the batch of the checked operation, for which there is scratch
// memory.
std::vector<AttentionTrial::Runs> TrialSteps(const Batch& most, int context) {
  constexpr int kShortPrompt = 21;
  std::vector<AttentionTrial::Runs> steps;
  for (int done = 0; done < context - 2; done += steps.back()[0]) {
    steps.push_back(
        {std::min({done == 0 ? kShortPrompt : context, context - 2 - done, most.tokens}), 0});
  }
  const int second = most.sequences > 1 ? 1 : 0;
  if (context > 1)
    steps.push_back({1, second * std::min({kShortPrompt, context - 1, most.tokens - 1})});
  steps.push_back({1, second});
  return steps;
}

// Moves each value by up to twice as much as rounding it to f16 would.
std::vector<float> Perturbed(std::vector<float> values) {
  const std::vector<float> noise = SeededValues(std::ssize(values), 0);
  for (size_t i = 0; i < values.size(); ++i) values[i] *= 1 + 0x1p-10F * noise[i];
  return values;
}

// For values of at most 1. How much rounding shows in a softmax depends on the model's norms and
// scale, so the tolerance follows what perturbed inputs do to the reference itself.
absl::Status CompareAttention(std::span<const float> actual, std::span<const float> expected,
                              std::span<const float> perturbed, const AttentionShape& shape) {
  double sensitivity = 0;
  for (size_t i = 0; i < expected.size(); ++i)
    sensitivity = std::max<double>(sensitivity, std::abs(perturbed[i] - expected[i]));
  // In 8 bits, a value that lies between two codes may go to either.
  const double least = shape.kv_type == KvType::kFp8    ? 0x1p-3
                       : shape.kv_type == KvType::kInt8 ? 0x1p-5
                                                        : 0x1p-7;
  const int64_t width = int64_t{shape.heads} * shape.head_size;
  for (int64_t i = 0; i < std::ssize(expected); ++i) {
    RETURN_IF_ERROR(
        Expected({expected[i], least + 8 * sensitivity}).Check(actual[i], i / width, i % width));
  }
  return absl::OkStatus();
}

}  // namespace

std::string KindOf(const DeviceUnderTest& /*subject*/, const AttentionOp& op) {
  return absl::StrFormat(
      "attention with %d and %d heads of %d, %d of them rotated, a window of %d "
      "and a cache of %s%s%s",
      op.shape.heads, op.shape.kv_heads, op.shape.head_size,
      op.rope != nullptr ? op.rope_size() : 0, op.window, KvTypeName(op.shape.kv_type),
      op.smoothing.scales != nullptr ? ", smoothed" : "",
      op.batch.longest_context <= kUnsplitContext ? ", in a short context" : "");
}

// The layout of a cache is the GPU's own, so the layer is tried on sequences whose whole history
// the reference has seen too.
absl::Status RunChecked(const DeviceUnderTest& subject, const AttentionOp& op) {
  const AttentionShape& shape = op.shape;
  const int context = std::min(op.batch.longest_context, kTrialContext);
  HostCopies copies(subject.backend);
  AttentionOp on_device = op;
  on_device.short_rope = nullptr;  // its list of tokens is the step's
  AttentionOp on_host = on_device;
  // The layer's own means and scales suit its own keys, and not seeded ones.
  const int64_t channels = int64_t{shape.kv_heads} * shape.head_size;
  std::vector<float> smoothing = SeededValues(2 * channels, 0);
  for (int64_t i = 0; i < 2 * channels; ++i)
    smoothing[i] = smoothing[i] / 4 + (i < channels ? 0 : 0.75F);
  ASSIGN_OR_RETURN(const Buffer uploaded, CopyToDevice(subject.backend, smoothing));
  if (op.smoothing.scales != nullptr) {
    on_host.smoothing = {smoothing.data(), smoothing.data() + channels};
    on_device.smoothing = {As<float>(uploaded), As<float>(uploaded) + channels};
  }
  RETURN_IF_ERROR(copies.Take(on_host.rope, int64_t{context} * op.rope_size()));
  RETURN_IF_ERROR(copies.Take(on_host.query_norm.weight,
                              int64_t{op.norms_span_heads ? shape.heads : 1} * shape.head_size));
  RETURN_IF_ERROR(copies.Take(on_host.key_norm.weight,
                              int64_t{op.norms_span_heads ? shape.kv_heads : 1} * shape.head_size));
  const std::unique_ptr<Backend> host = CreateReferenceBackend();
  ASSIGN_OR_RETURN(auto tested, AttentionTrial::Create(subject.backend, on_device, context));
  ASSIGN_OR_RETURN(auto exact, AttentionTrial::Create(*host, on_host, context));
  ASSIGN_OR_RETURN(auto disturbed, AttentionTrial::Create(*host, on_host, context));
  uint64_t seed = 0;
  for (const AttentionTrial::Runs& runs : TrialSteps(op.batch, context)) {
    const std::vector<float> qkv = SeededValues((runs[0] + runs[1]) * shape.qkv_width(), ++seed);
    ASSIGN_OR_RETURN(const auto actual, tested.Step(runs, qkv));
    ASSIGN_OR_RETURN(const auto expected, exact.Step(runs, qkv));
    ASSIGN_OR_RETURN(const auto perturbed, disturbed.Step(runs, Perturbed(qkv)));
    RETURN_IF_ERROR(CompareAttention(actual, expected, perturbed, shape));
  }
  subject.backend.Run(op);
  return absl::OkStatus();
}

std::string KindOf(const DeviceUnderTest& /*subject*/, const AddNormedOp& op) {
  return absl::StrFormat("the norm of %d %s", op.width, op.accumulate ? "outputs" : "values");
}

absl::Status RunChecked(const DeviceUnderTest& subject, const AddNormedOp& op) {
  const int64_t count = op.tokens * op.width;
  HostCopies copies(subject.backend);
  AddNormedOp on_host = op;
  RETURN_IF_ERROR(copies.Take(on_host.input, count));
  RETURN_IF_ERROR(copies.Take(on_host.output, count));
  RETURN_IF_ERROR(copies.Take(on_host.norm.weight, op.width));
  CreateReferenceBackend()->Run(on_host);
  subject.backend.Run(op);
  return CompareFloats(subject.backend, op.output, {on_host.output, on_host.output + count},
                       op.width);
}

}  // namespace bitsift::gpu
