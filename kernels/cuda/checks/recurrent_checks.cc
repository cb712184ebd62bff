// The checks of the operations that keep a state, and of the gates after them, against the
// reference back end.

#include <algorithm>

#include "kernels/cuda/checks/checks.h"
#include "kernels/cuda/checks/comparison.h"
#include "kernels/reference/reference_backend.h"

namespace bitsift::gpu {
namespace {

// More than a tile of the convolution, and than a stage of the recurrence.
constexpr int kStateTrialTokens = 19;

// A run reads one of the trial's two states, and writes one.
struct StateTrialRun {
  int position;
  int length;
  int before;
  int after;
};

using StateTrialStep = std::vector<StateTrialRun>;

// A prompt; a decode step that leaves it as a snapshot; more of the prompt beside a decode step;
// and a decode step of each. No step is larger than `most`, for which there is scratch memory.
std::vector<StateTrialStep> StateTrialSteps(const Batch& most) {
  const int prompt = std::min(most.tokens, kStateTrialTokens);
  if (most.sequences == 1) {
    const int more = std::min(most.tokens, 2);
    return {{{0, prompt, 0, 0}}, {{prompt, more, 0, 1}}, {{prompt + more, 1, 1, 1}}};
  }
  const int more = std::min(most.tokens - 1, 2);
  return {{{0, prompt, 0, 0}},
          {{prompt, 1, 0, 1}},
          {{prompt + 1, 1, 1, 1}, {prompt, more, 0, 0}},
          {{prompt + more, 1, 0, 0}, {prompt + 2, 1, 1, 1}}};
}

// The arrays of one back end's trial. The first failure stays, and makes later arrays null.
class TrialArrays {
 public:
  explicit TrialArrays(Backend& backend) : backend_(backend) {}

  template <typename T>
  T* Put(const std::vector<T>& values) {
    absl::StatusOr<Buffer> buffer = CopyToDevice(backend_, values);
    status_.Update(buffer.status());
    return status_.ok() ? As<T>(buffers_.emplace_back(*std::move(buffer))) : nullptr;
  }

  // Points `rows` at new seeded ones, unless it is null.
  template <typename Float>
  void Seed(Float*& rows, int64_t count) {
    if (rows != nullptr) rows = Put(SeededValues(count, buffers_.size()));
  }

  // State 0 has the even pages, and state 1 the odd ones.
  Batch PutBatch(const StateTrialStep& runs, int pages) {
    Batch batch;
    std::vector<int32_t> positions;
    std::vector<int32_t> sequences;
    std::vector<int32_t> run_starts = {0};
    std::vector<int32_t> page_starts;
    std::vector<int32_t> tables;
    for (const StateTrialRun& run : runs) {
      for (int i = 0; i < run.length; ++i) positions.push_back(run.position + i);
      sequences.resize(positions.size(), batch.sequences++);
      run_starts.push_back(batch.tokens += run.length);
      page_starts.push_back(static_cast<int32_t>(tables.size()));
      for (const int state : {run.before, run.after}) {
        for (int page = 0; page < pages; ++page) tables.push_back(2 * page + state);
      }
      batch.longest_run = std::max(batch.longest_run, run.length);
      batch.longest_context = std::max(batch.longest_context, run.position + run.length);
    }
    batch.positions = Put(positions);
    batch.token_sequences = Put(sequences);
    batch.run_starts = Put(run_starts);
    batch.page_starts = Put(page_starts);
    batch.pages = Put(tables);
    return batch;
  }

  const absl::Status& status() const { return status_; }

 private:
  Backend& backend_;
  std::vector<Buffer> buffers_;
  absl::Status status_;
};

int64_t OutputWidth(const CausalConvOp& op) { return op.shape.channels; }
int64_t OutputWidth(const RecurrenceOp& op) { return op.shape.value_width(); }

void SeedInputs(TrialArrays& arrays, CausalConvOp& op) {
  for (const float** rows : {&op.input, &op.input_gates, &op.output_gates})
    arrays.Seed(*rows, op.batch.tokens * op.stride);
}

void SeedInputs(TrialArrays& arrays, RecurrenceOp& op) {
  arrays.Seed(op.queries, op.batch.tokens * op.stride);
  arrays.Seed(op.keys, op.batch.tokens * op.stride);
  arrays.Seed(op.values, op.batch.tokens * op.stride);
  arrays.Seed(op.steps, op.batch.tokens * op.step_stride);
  arrays.Seed(op.strengths, op.batch.tokens * op.step_stride);
}

// The outputs of all the trial's steps. The weights of `op` must be the back end's.
absl::StatusOr<std::vector<float>> RunStateTrial(Backend& backend, auto op) {
  TrialArrays arrays(backend);
  const int pages = CeilDiv(op.shape.state_floats(), kStateFrame);
  float* pool = arrays.Put(std::vector<float>(int64_t{2} * pages * kStateFrame, NAN));
  op.state = {reinterpret_cast<std::byte*>(pool), kStateFrame * sizeof(float), kStateFrame, pages};
  std::vector<float> outputs;
  for (const StateTrialStep& step : StateTrialSteps(op.batch)) {
    op.batch = arrays.PutBatch(step, pages);
    SeedInputs(arrays, op);
    const int64_t count = op.batch.tokens * OutputWidth(op);
    op.output = arrays.Put(std::vector<float>(count, NAN));
    RETURN_IF_ERROR(arrays.status());
    backend.Run(op);
    ASSIGN_OR_RETURN(const std::vector<float> output, CopyToHost(backend, op.output, count));
    outputs.insert(outputs.end(), output.begin(), output.end());
  }
  return outputs;
}

// The layout of a state is the GPU's own, and the self-check's sequences read none. So the layer is
// tried on sequences whose whole history the reference has seen too.
template <typename T>
absl::Status RunAfterStateTrial(Backend& gpu, const T& op, const T& on_host) {
  ASSIGN_OR_RETURN(const auto actual, RunStateTrial(gpu, op));
  ASSIGN_OR_RETURN(const auto expected, RunStateTrial(*CreateReferenceBackend(), on_host));
  RETURN_IF_ERROR(CompareFloats(actual, expected, OutputWidth(op)));
  gpu.Run(op);
  return absl::OkStatus();
}

// A short step has a shorter trial, which does not stand for the whole one.
const char* TrialRemark(const Batch& batch) {
  return batch.tokens < kStateTrialTokens ? ", in a short step" : "";
}

// For an operation that changes its `values`. Those of `on_host` are a copy.
template <typename T>
absl::Status RunAndCompareValues(Backend& gpu, const T& op, const T& on_host) {
  CreateReferenceBackend()->Run(on_host);
  gpu.Run(op);
  return CompareFloats(gpu, op.values, {on_host.values, on_host.values + op.tokens * op.width},
                       op.width);
}

}  // namespace

std::string KindOf(const DeviceUnderTest& /*subject*/, const CausalConvOp& op) {
  return absl::StrFormat("a convolution of %d channels with %d taps%s", op.shape.channels,
                         op.shape.taps, TrialRemark(op.batch));
}

absl::Status RunChecked(const DeviceUnderTest& subject, const CausalConvOp& op) {
  HostCopies copies(subject.backend);
  CausalConvOp on_host = op;
  RETURN_IF_ERROR(copies.Take(on_host.weights, int64_t{op.shape.taps} * op.shape.channels));
  RETURN_IF_ERROR(copies.Take(on_host.bias, op.shape.channels));
  return RunAfterStateTrial(subject.backend, op, on_host);
}

std::string KindOf(const DeviceUnderTest& /*subject*/, const RecurrenceOp& op) {
  return absl::StrFormat("%s with %d heads of %d by %d%s",
                         op.rule == RecurrenceRule::kDelta ? "Gated DeltaNet" : "Mamba-2",
                         op.shape.heads, op.shape.key_size, op.shape.value_size,
                         TrialRemark(op.batch));
}

absl::Status RunChecked(const DeviceUnderTest& subject, const RecurrenceOp& op) {
  HostCopies copies(subject.backend);
  RecurrenceOp on_host = op;
  for (const float** weights : {&on_host.log_rates, &on_host.step_biases, &on_host.skips})
    RETURN_IF_ERROR(copies.Take(*weights, op.shape.heads));
  return RunAfterStateTrial(subject.backend, op, on_host);
}

std::string KindOf(const DeviceUnderTest& /*subject*/, const GateOp& op) {
  const char* function = op.function == GateFunction::kSigmoid    ? "sigmoid"
                         : op.function == GateFunction::kSoftplus ? "softplus"
                                                                  : "plain";
  return absl::StrFormat("%d %s gates of %d values", op.width / op.span, function, op.width);
}

absl::Status RunChecked(const DeviceUnderTest& subject, const GateOp& op) {
  HostCopies copies(subject.backend);
  GateOp on_host = op;
  RETURN_IF_ERROR(copies.Take(on_host.values, op.tokens * op.width));
  RETURN_IF_ERROR(
      copies.Take(on_host.gates, (op.tokens - 1) * op.gate_stride + op.width / op.span));
  return RunAndCompareValues(subject.backend, op, on_host);
}

std::string KindOf(const DeviceUnderTest& /*subject*/, const GatedNormOp& op) {
  return absl::StrFormat("the gated norm of %d groups of %d", op.width / op.group, op.group);
}

absl::Status RunChecked(const DeviceUnderTest& subject, const GatedNormOp& op) {
  HostCopies copies(subject.backend);
  GatedNormOp on_host = op;
  RETURN_IF_ERROR(copies.Take(on_host.values, op.tokens * op.width));
  RETURN_IF_ERROR(copies.Take(on_host.gates, (op.tokens - 1) * op.gate_stride + op.width));
  RETURN_IF_ERROR(copies.Take(on_host.norm.weight, op.shares_weights ? op.group : op.width));
  return RunAndCompareValues(subject.backend, op, on_host);
}

}  // namespace bitsift::gpu
