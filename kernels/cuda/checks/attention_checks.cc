// The checks of attention and latent attention, against the reference back end. The layout of a
// cache is the GPU's own, so a layer is tried on sequences whose whole history the reference has
// seen too.

#include <algorithm>
#include <array>

#include "kernels/cuda/attention/attention.h"
#include "kernels/cuda/checks/checks.h"
#include "kernels/cuda/checks/comparison.h"
#include "kernels/cuda/linear/kernel_choice.h"
#include "kernels/reference/reference_backend.h"

namespace bitsift::gpu {
namespace {

// Steps on one back end, of two sequences with a cache of their own. The first has the even pages,
// and the second the odd ones.
class AttentionTrial {
 public:
  using Runs = std::array<int, 2>;  // the next tokens of each sequence

  // `page_bytes` includes the gap.
  static absl::StatusOr<AttentionTrial> Create(Backend& backend, int64_t page_bytes, int context) {
    AttentionTrial trial(backend, CeilDiv(context, kPageTokens));
    ASSIGN_OR_RETURN(trial.cache_, backend.Allocate(2 * trial.pages_ * page_bytes));
    return trial;
  }

  // The arrays of the operation that never change must be the back end's. A layer that shares a
  // cache has `written` for the rows of the layer that writes it.
  absl::StatusOr<std::vector<float>> Step(AttentionOp op, const Runs& runs,
                                          const std::vector<float>& qkv,
                                          const std::vector<float>& written) {
    RETURN_IF_ERROR(Begin(runs, op.shape.heads * op.shape.head_size, op));
    if (op.source == KvSource::kCache) {
      AttentionOp writer = op;
      writer.source = KvSource::kKeysAndValues;
      writer.extra_width = 0;
      ASSIGN_OR_RETURN(writer.qkv, Put(written));
      backend_->Run(writer);
    }
    ASSIGN_OR_RETURN(op.qkv, Put(qkv));
    backend_->Run(op);
    return CopyToHost(*backend_, op.output, outputs_);
  }

  absl::StatusOr<std::vector<float>> Step(LatentAttentionOp op, const Runs& runs,
                                          const std::vector<float>& queries,
                                          const std::vector<float>& latents) {
    RETURN_IF_ERROR(Begin(runs, op.shape.heads * op.shape.value_size, op));
    ASSIGN_OR_RETURN(op.queries, Put(queries));
    ASSIGN_OR_RETURN(op.latents, Put(latents));
    backend_->Run(op);
    return CopyToHost(*backend_, op.output, outputs_);
  }

 private:
  AttentionTrial(Backend& backend, int64_t pages) : backend_(&backend), pages_(pages) {}

  template <typename T>
  absl::StatusOr<T*> Put(const std::vector<T>& values) {
    ASSIGN_OR_RETURN(step_arrays_.emplace_back(), CopyToDevice(*backend_, values));
    return As<T>(step_arrays_.back());
  }

  absl::Status Begin(const Runs& runs, int width, auto& op) {
    step_arrays_.clear();
    ASSIGN_OR_RETURN(op.batch, PutBatch(runs));
    outputs_ = int64_t{op.batch.tokens} * width;
    ASSIGN_OR_RETURN(op.output, Put(std::vector<float>(outputs_, NAN)));
    op.cache = cache_.get();
    return absl::OkStatus();
  }

  absl::StatusOr<Batch> PutBatch(const Runs& runs) {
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
    ASSIGN_OR_RETURN(batch.positions, Put(positions));
    ASSIGN_OR_RETURN(batch.token_sequences, Put(sequences));
    ASSIGN_OR_RETURN(batch.run_starts, Put(run_starts));
    ASSIGN_OR_RETURN(batch.page_starts, Put(page_starts));
    ASSIGN_OR_RETURN(batch.pages, Put(pages));
    return batch;
  }

  Backend* backend_;
  int64_t pages_;  // of a sequence
  Buffer cache_;
  Runs lengths_ = {};
  std::vector<Buffer> step_arrays_;
  int64_t outputs_ = 0;  // of the step
};

// Every kernel splits a context that is longer than kUnsplitContext, if it has few queries.
constexpr int kUnsplitContext = kLeastPartPages * kPageTokens;
constexpr int kTrialContext = 160;

// A prompt in three chunks, of which the last is small enough to be split. Then a decode row beside
// another prompt, a short run beside a decode row, and a decode step of both. No step is larger
// than `most`, the batch of the checked operation, for which there is scratch memory.
std::vector<AttentionTrial::Runs> TrialSteps(const Batch& most, int context) {
  constexpr int kChunk = 21;
  constexpr int kShortRun = 3;
  const int prompt = std::max(context - kShortRun - 2, 0);
  std::vector<AttentionTrial::Runs> steps;
  int done = 0;
  for (const int end : {std::min(kChunk, prompt), prompt - kChunk, prompt}) {
    for (; done < end; done += steps.back()[0])
      steps.push_back({std::min(end - done, most.tokens), 0});
  }
  const int second = most.sequences > 1 ? 1 : 0;
  if (context > 1)
    steps.push_back({1, second * std::min({kChunk, std::max(context - 2, 1), most.tokens - 1})});
  if (context > 2)
    steps.push_back({std::min({kShortRun, context - 2, most.tokens - second}), second});
  steps.push_back({1, second});
  return steps;
}

// The launches that a batch has, and whether they may split it.
std::string PathsOf(const Queue& queue, const Batch& batch) {
  std::string paths;
  for (const RunLengths runs : RunClasses(queue, batch))
    paths += runs.are_short() ? ", in short runs" : ", in long runs";
  return batch.longest_context <= kUnsplitContext ? paths + ", in a short context" : paths;
}

// A real gap would take much memory, and a real period would not end within the trial.
void ShrinkForTrial(auto& op) {
  op.page_gap = std::min<int64_t>(op.page_gap, 48);
  op.query_scaling.period = std::min(op.query_scaling.period, 8);
}

// Moves each value by up to twice as much as rounding it to f16 would.
std::vector<float> Perturbed(std::vector<float> values) {
  const std::vector<float> noise = SeededValues(std::ssize(values), 0);
  for (size_t i = 0; i < values.size(); ++i) values[i] *= 1 + 0x1p-10F * noise[i];
  return values;
}

// How much rounding shows in a softmax depends on the model's norms and scale, so the tolerance
// follows what perturbed inputs do to the reference itself. `peak` is the largest output so far.
absl::Status CompareAttention(std::span<const float> actual, std::span<const float> expected,
                              std::span<const float> perturbed, KvType type, int64_t width,
                              double& peak) {
  double sensitivity = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    sensitivity = std::max<double>(sensitivity, std::abs(perturbed[i] - expected[i]));
    peak = std::max<double>(peak, std::abs(expected[i]));
  }
  // In 8 bits, a value that lies between two codes may go to either.
  const double least = type == KvType::kFp8 ? 0x1p-3 : type == KvType::kInt8 ? 0x1p-5 : 0x1p-7;
  for (int64_t i = 0; i < std::ssize(expected); ++i) {
    RETURN_IF_ERROR(Expected({expected[i], least * peak + 8 * sensitivity})
                        .Check(actual[i], i / width, i % width));
  }
  return absl::OkStatus();
}

// Of [tokens][heads][size].
std::vector<float> FirstAndLastHeads(const std::vector<float>& values, int64_t heads,
                                     int64_t size) {
  std::vector<float> kept;
  for (auto token = values.begin(); token != values.end(); token += heads * size) {
    kept.insert(kept.end(), token, token + size);
    kept.insert(kept.end(), token + (heads - 1) * size, token + heads * size);
  }
  return kept;
}

// Those heads' slices of a stack, on the host.
absl::StatusOr<std::unique_ptr<Weights>> FirstAndLastSlices(Backend& gpu, const Weights& stack,
                                                            Backend& host) {
  const int64_t size = stack.rows() * stack.columns();
  ASSIGN_OR_RETURN(const Buffer indexes, CopyToDevice(gpu, std::vector{0, stack.slices() - 1}));
  ASSIGN_OR_RETURN(const Buffer rejected, CopyToDevice(gpu, std::vector{0}));
  ASSIGN_OR_RETURN(const Buffer decoded, gpu.Allocate(2 * size * int64_t{sizeof(float)}));
  gpu.Dequantize(
      {&stack, 2, As<int32_t>(indexes), Codec::kF32, decoded.get(), As<int32_t>(rejected)});
  ASSIGN_OR_RETURN(const auto values, CopyToHost(gpu, As<float>(decoded), 2 * size));
  const auto view = [&](int64_t slice) {
    return QuantMatrix::View(Codec::kF32, stack.rows(), stack.columns(),
                             reinterpret_cast<const std::byte*>(&values[slice * size]));
  };
  const QuantMatrix first = view(0);
  const QuantMatrix last = view(1);
  return host.Pack(std::array{&first, &last});
}

}  // namespace

std::string KindOf(const DeviceUnderTest& subject, const AttentionOp& op) {
  std::string kind = absl::StrFormat(
      "attention with %d and %d heads of %d, %d of them rotated, a window of %d and a cache of %s",
      op.shape.heads, op.shape.kv_heads, op.shape.head_size,
      op.rope != nullptr ? op.rope_size() : 0, op.window, KvTypeName(op.shape.kv_type));
  if (op.smoothing.scales != nullptr) kind += ", smoothed";
  if (op.source == KvSource::kCache) kind += ", shared";
  if (op.source == KvSource::kKeys) kind += ", with values from keys";
  if (op.value_norm.kind != NormKind::kNone) kind += ", with normed values";
  if (op.query_scaling.strength != 0) kind += ", with scaled queries";
  if (op.sinks != nullptr) kind += ", with sinks";
  if (op.extra_width > 0) kind += absl::StrFormat(", in rows of %d", op.row_width());
  if (op.page_gap > 0) kind += ", in pages with gaps";
  if (FusesKvWrite(subject.queue, op)) kind += ", in one kernel";
  return kind + PathsOf(subject.queue, op.batch);
}

absl::Status RunChecked(const DeviceUnderTest& subject, const AttentionOp& op) {
  const AttentionShape& shape = op.shape;
  const int context = std::min(op.batch.longest_context, kTrialContext);
  HostCopies copies(subject.backend);
  AttentionOp on_device = op;
  ShrinkForTrial(on_device);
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
  RETURN_IF_ERROR(copies.Take(on_host.value_norm.weight, shape.head_size));
  RETURN_IF_ERROR(copies.Take(on_host.sinks, shape.heads));
  const std::unique_ptr<Backend> host = CreateReferenceBackend();
  const auto trial_on = [&](Backend& backend) {
    return AttentionTrial::Create(backend, backend.KvPageBytes(shape) + on_host.page_gap, context);
  };
  ASSIGN_OR_RETURN(auto tested, trial_on(subject.backend));
  ASSIGN_OR_RETURN(auto exact, trial_on(*host));
  ASSIGN_OR_RETURN(auto disturbed, trial_on(*host));
  uint64_t seed = 0;
  double peak = 1;  // of the seeded values
  for (const AttentionTrial::Runs& runs : TrialSteps(op.batch, context)) {
    const int tokens = runs[0] + runs[1];
    const std::vector<float> qkv = SeededValues(tokens * op.row_width(), ++seed);
    const std::vector<float> written =
        SeededValues(op.source == KvSource::kCache ? tokens * shape.qkv_width() : 0, ~seed);
    ASSIGN_OR_RETURN(const auto actual, tested.Step(on_device, runs, qkv, written));
    ASSIGN_OR_RETURN(const auto expected, exact.Step(on_host, runs, qkv, written));
    ASSIGN_OR_RETURN(const auto perturbed,
                     disturbed.Step(on_host, runs, Perturbed(qkv), Perturbed(written)));
    RETURN_IF_ERROR(CompareAttention(actual, expected, perturbed, shape.kv_type,
                                     int64_t{shape.heads} * shape.head_size, peak));
  }
  subject.backend.Run(op);
  return absl::OkStatus();
}

std::string KindOf(const DeviceUnderTest& subject, const LatentAttentionOp& op) {
  const LatentShape& shape = op.shape;
  return absl::StrFormat(
      "latent attention with %d heads, latents of %d and %d, a cache of %s, and expansions of %s "
      "and %s in passes of %d tokens%s",
      shape.heads, shape.latent_size, shape.rope_size, KvTypeName(shape.kv_type),
      FormatName(op.key_expansion->format()), FormatName(op.value_expansion->format()),
      ChoosePassKernel(subject.queue, op.batch.tokens).block_tokens,
      PathsOf(subject.queue, op.batch));
}

// The reference would take many seconds over 128 heads, so it has only the first and the last.
absl::Status RunChecked(const DeviceUnderTest& subject, const LatentAttentionOp& op) {
  constexpr int64_t kMostPromptSteps = 16;
  const LatentShape& shape = op.shape;
  const int context = std::min<int64_t>(std::min(op.batch.longest_context, kTrialContext),
                                        kMostPromptSteps * op.batch.tokens);
  const std::unique_ptr<Backend> host = CreateReferenceBackend();
  ASSIGN_OR_RETURN(const auto keys, FirstAndLastSlices(subject.backend, *op.key_expansion, *host));
  ASSIGN_OR_RETURN(const auto values,
                   FirstAndLastSlices(subject.backend, *op.value_expansion, *host));
  HostCopies copies(subject.backend);
  LatentAttentionOp on_device = op;
  ShrinkForTrial(on_device);
  on_device.coarse_tokens = 0;
  LatentAttentionOp on_host = on_device;
  on_host.shape.heads = 2;
  on_host.key_expansion = keys.get();
  on_host.value_expansion = values.get();
  RETURN_IF_ERROR(copies.Take(on_host.rope, int64_t{context} * shape.rope_size));
  RETURN_IF_ERROR(copies.Take(on_host.latent_norm.weight, shape.latent_size));
  const auto trial_on = [&](Backend& backend) {
    return AttentionTrial::Create(backend, backend.LatentPageBytes(shape) + on_host.page_gap,
                                  context);
  };
  ASSIGN_OR_RETURN(auto tested, trial_on(subject.backend));
  ASSIGN_OR_RETURN(auto exact, trial_on(*host));
  ASSIGN_OR_RETURN(auto disturbed, trial_on(*host));
  const int64_t query_size = shape.key_size + shape.rope_size;
  uint64_t seed = 0;
  double peak = 0;
  for (const AttentionTrial::Runs& runs : TrialSteps(op.batch, context)) {
    const int64_t tokens = runs[0] + runs[1];
    const auto queries = SeededValues(tokens * shape.heads * query_size, ++seed);
    const auto latents = SeededValues(tokens * (shape.latent_size + shape.rope_size), ~seed);
    const auto two_queries = FirstAndLastHeads(queries, shape.heads, query_size);
    ASSIGN_OR_RETURN(const auto actual, tested.Step(on_device, runs, queries, latents));
    ASSIGN_OR_RETURN(const auto expected, exact.Step(on_host, runs, two_queries, latents));
    ASSIGN_OR_RETURN(const auto perturbed,
                     disturbed.Step(on_host, runs, Perturbed(two_queries), Perturbed(latents)));
    RETURN_IF_ERROR(CompareAttention(FirstAndLastHeads(actual, shape.heads, shape.value_size),
                                     expected, perturbed, shape.kv_type,
                                     int64_t{2} * shape.value_size, peak));
  }
  subject.backend.Run(op);
  return absl::OkStatus();
}

}  // namespace bitsift::gpu
