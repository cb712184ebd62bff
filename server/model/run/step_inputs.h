// A step's plan as one block of memory, so that one copy takes it to the device.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "server/model/heads/scan_policy.h"
#include "server/model/run/step.h"

namespace bitsift {

// How much of the head a sample reads.
enum class HeadMode {
  kCoarse,   // all rows of the upper plane
  kScanned,  // those, and then both planes of the rows that could still win
  kWhole,
  kAllowedCoarse,  // only the rows of its allowed tokens
  kAllowed,
};
inline constexpr int kHeadModes = 5;

// Pointers into the block on the device. Coarse runs come first, and samples are in the order of
// their modes, so that each kind is one range.
struct StepInputs {
  Batch batch;
  int32_t* tokens = nullptr;
  int coarse_tokens = 0;
  const int32_t* short_tokens = nullptr;  // as AttentionOp takes them

  int samples = 0;
  std::array<int, kHeadModes + 1> mode_starts = {};
  Scan scan;
  const int32_t* sample_tokens = nullptr;
  const SampleRequest* sample_requests = nullptr;
  // ChosenRowsOp's arguments for the samples of the last two modes.
  const int32_t* allowed_starts = nullptr;
  const int32_t* allowed = nullptr;
  int most_allowed = 0;
  // MaskOp's and BiasOp's arguments for all samples. Null if no sample has a mask, or a bias.
  const int32_t* row_masks = nullptr;
  const uint32_t* masks = nullptr;
  const int32_t* bias_starts = nullptr;
  const LogitBias* biases = nullptr;
  bool wants_alternatives = false;

  int64_t bytes = 0;  // of the block
};

// The size of the largest block. It does not depend on limits.pages.
int64_t MaxStepInputBytes(const StepLimits& limits);

class StepStager {
 public:
  // Without a policy, no sample is kScanned. It must outlive the stager. `coarse_head` is as in
  // Precisions.
  explicit StepStager(ScanPolicy* policy, bool coarse_head = true)
      : policy_(policy), coarse_head_(coarse_head) {}

  // Writes the block to `staging`, for the caller to upload to `device`. Sets `rows` to the place
  // of each of the plan's samples, as `previous_rows` has them for the step before.
  StepInputs Stage(const StepPlan& plan, std::span<const int32_t> previous_rows,
                   std::vector<int32_t>& rows, std::byte* staging, std::byte* device);

 private:
  class Block;

  // Where a token of the plan came from, and went.
  struct Move {
    const StepPlan::Run* run;
    int32_t token;
  };

  void StageRuns(const StepPlan& plan, std::span<const int32_t> previous_rows, Block& block,
                 StepInputs& inputs);
  // Sets `modes_`.
  Scan ChooseModes(const StepPlan& plan);
  void StageSamples(const StepPlan& plan, std::vector<int32_t>& rows, Block& block,
                    StepInputs& inputs);
  void StageSteering(const StepPlan& plan, std::span<const int32_t> rows, Block& block,
                     StepInputs& inputs);

  ScanPolicy* policy_;
  bool coarse_head_;
  // Members only so that they keep their capacity.
  std::vector<Move> moves_;
  std::vector<HeadMode> modes_;  // for each of the plan's samples
  std::vector<int32_t> allowed_;
  std::vector<int32_t> allowed_starts_;
  std::vector<const StepPlan::Run*> steering_;  // for each row of samples; null if it is forced
};

}  // namespace bitsift
