// A step's plan as one piece of memory, so that one copy takes it to the device.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "server/model/heads/scan_policy.h"
#include "server/model/run/step.h"

namespace bitsift::model {

// How much of the head a sample reads.
enum class HeadMode {
  kCoarse,   // all rows of the upper plane
  kScanned,  // those or the head's copy, and then the whole rows that could still win
  kWhole,
  kAllowedCoarse,  // only the rows of its allowed tokens
  kAllowed,
};
inline constexpr int kHeadModes = 5;

// Only the tokens that a step's samples follow, each as a run of its own. The members stand in for
// those of StepInputs.
struct SampledTokens {
  const int32_t* indexes = nullptr;  // in the whole batch, ascending
  Batch batch;
  const int32_t* group_page_starts = nullptr;
  int coarse_tokens = 0;
  const int32_t* sample_tokens = nullptr;
};

// Pointers into the uploaded memory. Coarse runs come first, and samples are in the order of their
// modes, so that each kind is one range. Steps with as many tokens, runs and samples have the same
// pointers, but for those of allowed tokens, masks and biases.
struct StepInputs {
  // The batch with the page tables of one of StepLimits::groups.
  Batch BatchOf(int group) const {
    Batch of_group = batch;
    of_group.page_starts = group_page_starts + int64_t{group} * batch.sequences;
    return of_group;
  }

  // The same step with only its `sampled` tokens.
  StepInputs Narrowed() const;

  Batch batch;                                 // with the page tables of the token history
  const int32_t* group_page_starts = nullptr;  // [groups][batch.sequences]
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
  // Only from a stager that narrows, for a step with more tokens than samples, and no more samples
  // than runs.
  std::optional<SampledTokens> sampled;

  // The array of hidden states, which the stager leaves to its caller. A model writes the row of
  // each token. Its MTP head reads those, and writes the row of each sample.
  float* hidden_states = nullptr;
  const int32_t* token_slots = nullptr;
  const int32_t* sample_slots = nullptr;

  int64_t bytes = 0;  // to upload
};

// The size of the largest step's inputs. It does not depend on the sizes of the pools of pages.
int64_t MaxStepInputBytes(const StepLimits& limits);

struct StagerOptions {
  bool coarse_head = true;           // as in Precisions
  bool narrows = false;              // gives StepInputs::sampled
  bool keeps_hidden_states = false;  // gives each token's HistorySlot in StepInputs::token_slots
};

class StepStager {
 public:
  // Without a policy, no sample is kScanned; a policy must outlive the stager.
  StepStager(std::span<const StateSpec> groups, ScanPolicy* policy, StagerOptions options = {})
      : groups_(groups.begin(), groups.end()), policy_(policy), options_(options) {}

  // Writes the inputs to `staging`, for the caller to upload to `device`; they must fit. Sets
  // `rows` to the place of each of the plan's samples, as `previous_rows` has them for the step
  // before.
  StepInputs Stage(const StepPlan& plan, std::span<const int32_t> previous_rows,
                   std::vector<int32_t>& rows, std::span<std::byte> staging, std::byte* device);

  // The arrays of one step, on the host and on the device.
  struct Arrays;

 private:
  void OrderRuns(const StepPlan& plan);
  void StageTokens(const StepPlan& plan, std::span<const int32_t> previous_rows, Arrays& arrays,
                   StepInputs& inputs);
  void StagePages(const StepPlan& plan, Arrays& arrays, StepInputs& inputs);
  Scan ChooseModes(const StepPlan& plan);
  void StageSamples(const StepPlan& plan, std::vector<int32_t>& rows, Arrays& arrays,
                    StepInputs& inputs);
  void StageSteering(Arrays& arrays, StepInputs& inputs) const;
  void StageHiddenSlots(const StepPlan& plan, Arrays& arrays, StepInputs& inputs) const;
  static void StageSampledTokens(Arrays& arrays, StepInputs& inputs);

  // A run of the plan, in the device's order.
  struct PlacedRun {
    const StepPlan::Run* run;
    int32_t first_token;  // in the plan
  };

  std::vector<StateSpec> groups_;
  ScanPolicy* policy_;
  StagerOptions options_;
  // Members only so that they keep their capacity.
  std::vector<PlacedRun> placed_runs_;
  std::vector<int32_t> run_places_;    // for each of the plan's runs, its sequence in the batch
  std::vector<int32_t> token_places_;  // for each of the plan's tokens, its index in the batch
  std::vector<HeadMode> modes_;        // for each of the plan's samples
  std::vector<const StepPlan::Sample*> row_samples_;  // for each row of logits
};

}  // namespace bitsift::model
