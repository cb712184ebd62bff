// The GPU's checks of the operations that keep a state, on a stand-in for a GPU with a fault.

#include "kernels/cuda/checks/checks.h"
#include "kernels/reference/reference_backend.h"
#include "tests/kernels/recurrent/state_problems.h"
#include "tests/server/model/forwarding_backend.h"
#include "tests/testing.h"

namespace bitsift {
namespace {

// Starts every run from zeros, if its step has runs of several tokens, or else if it has none. That
// is right for a step whose runs start at position 0.
class ForgetfulBackend : public model::ForwardingBackend {
 public:
  explicit ForgetfulBackend(bool in_prefill)
      : ForwardingBackend(CreateReferenceBackend()), in_prefill_(in_prefill) {}

  void Run(const Op& op) override {
    Op spoiled = op;
    Batch& batch = std::holds_alternative<CausalConvOp>(op) ? std::get<CausalConvOp>(spoiled).batch
                                                            : std::get<RecurrenceOp>(spoiled).batch;
    const std::vector<int32_t> zeros(batch.tokens);
    if ((batch.longest_run > 1) == in_prefill_) batch.positions = zeros.data();
    ForwardingBackend::Run(spoiled);
  }

 private:
  bool in_prefill_;
};

TEST(StateChecks, FindAKernelThatDoesNotReadItsState) {
  const gpu::Queue queue;
  for (const bool in_prefill : {false, true}) {
    for (const int sequences : {1, 2}) {
      ForgetfulBackend backend(in_prefill);
      const std::vector<StateRun> runs(sequences, {0, 0, 20, kNoSlot, kNoSlot});
      const auto mismatch = IsError(absl::StatusCode::kFailedPrecondition, "of token");
      const ConvProblem convolution(backend, {.shape = {8, 2}, .runs = runs});
      EXPECT_THAT(gpu::RunChecked({backend, queue}, convolution.op()), mismatch);
      const RecurrenceProblem recurrence(backend, {.shape = {1, 1, 8, 8}, .runs = runs});
      EXPECT_THAT(gpu::RunChecked({backend, queue}, recurrence.op()), mismatch);
    }
  }
}

}  // namespace
}  // namespace bitsift
