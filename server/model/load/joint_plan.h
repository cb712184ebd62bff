// The steps by which a model and its drafter come to one memory plan. A load takes them as it reads
// the weights, and a forecast takes the same ones without any.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/model/load/memory_plan.h"

namespace bitsift::model {

// Drafters' names in messages.
inline constexpr const char* kDraftModel = "the draft model";
inline constexpr const char* kMtpHead = "the MTP head";

// What it is given by reference must outlive it. Each plan takes the precisions as they then are.
class JointPlanner {
 public:
  JointPlanner(ModelToPlan model, MemoryBudget budget, const ModelOptions& options,
               const Backend& backend);

  // The latest that was made.
  const MemoryPlan& plan() const { return plan_; }
  // On the device, with the drafter's and the head's copy.
  int64_t weight_bytes() const { return budget_.weight_bytes() + drafter_bytes_ + copy_bytes_; }
  bool MayScanHead() const;

  // For the next plan. `weights` gives the drafter's sizes.
  absl::Status SetDrafter(ModelToPlan drafter, const ModelInfo& weights, const char* name);

  absl::Status Plan();

  // Whether the weights fit in the address space, with `unmapped_bytes` of files still to be
  // mapped.
  absl::Status CheckRoomToLoad(int64_t unmapped_bytes = 0) const;

  // The rest is for what only saves time, and so gives way if it would cost context, or the room
  // for a replacement. A failure leaves the plan as it was.
  absl::Status CheckCostsNothing() const { return Costless(0).status(); }
  absl::Status PlanAtNoCost();
  void DropMtpHead(const absl::Status& reason, std::vector<std::string>& notes);
  // Returns `bytes` if the plan now has the LM head's copy, and otherwise 0.
  int64_t AddHeadCopy(int64_t bytes, std::vector<std::string>& notes);

 private:
  absl::StatusOr<MemoryPlan> PlanWith(int64_t more_weights) const;
  absl::StatusOr<MemoryPlan> Costless(int64_t more_weights) const;

  const ModelToPlan model_;
  const MemoryBudget budget_;  // with the model's weights only
  const ModelOptions& options_;
  const Backend& backend_;
  std::optional<ModelToPlan> drafter_;
  const char* drafter_name_ = "";
  int64_t drafter_bytes_ = 0;
  int64_t copy_bytes_ = 0;
  MemoryPlan plan_;
};

}  // namespace bitsift::model
