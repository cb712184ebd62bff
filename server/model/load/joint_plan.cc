#include "server/model/load/joint_plan.h"

#include <utility>

#include "base/status.h"

namespace bitsift::model {

JointPlanner::JointPlanner(ModelToPlan model, MemoryBudget budget, const ModelOptions& options,
                           const Backend& backend)
    : model_(model), budget_(std::move(budget)), options_(options), backend_(backend) {}

bool JointPlanner::MayScanHead() const {
  return !options_.full_head && !backend_.device().forbids_rescoring;
}

absl::Status JointPlanner::SetDrafter(ModelToPlan drafter, const ModelInfo& weights,
                                      const char* name) {
  // A drafter's experts all stay on the device, as they do by default.
  const ModelOptions defaults;
  ASSIGN_OR_RETURN(const MemoryBudget own,
                   MemoryBudget::Create(weights, defaults, budget_.memory(), backend_));
  drafter_.emplace(drafter);
  drafter_name_ = name;
  drafter_bytes_ = own.weight_bytes();
  return absl::OkStatus();
}

absl::Status JointPlanner::Plan() {
  absl::StatusOr<MemoryPlan> plan = PlanWith(0);
  if (drafter_ && absl::IsResourceExhausted(plan.status()))
    return WithContext(plan.status(), absl::StrFormat("with %s", drafter_name_));
  ASSIGN_OR_RETURN(plan_, std::move(plan));
  return absl::OkStatus();
}

absl::Status JointPlanner::CheckRoomToLoad(int64_t unmapped_bytes) const {
  if (!backend_.device().shares_host_memory || !budget_.memory().is_measured)
    return absl::OkStatus();
  return CheckAddressSpace(weight_bytes() + unmapped_bytes);
}

absl::Status JointPlanner::PlanAtNoCost() {
  ASSIGN_OR_RETURN(plan_, Costless(0));
  return absl::OkStatus();
}

void JointPlanner::DropMtpHead(const absl::Status& reason, std::vector<std::string>& notes) {
  notes.push_back(absl::StrFormat("%s is not loaded: %s", kMtpHead, reason.message()));
  drafter_.reset();
  drafter_bytes_ = 0;
}

int64_t JointPlanner::AddHeadCopy(int64_t bytes, std::vector<std::string>& notes) {
  if (bytes == 0 || !MayScanHead()) return 0;
  absl::StatusOr<MemoryPlan> plan = Costless(bytes);
  if (!plan.ok()) {
    notes.push_back(absl::StrFormat(
        "decoding reads the whole head, as its 4-bit copy would need %d MiB more (see --context)",
        MiB(bytes)));
    return 0;
  }
  plan_ = *std::move(plan);
  copy_bytes_ = bytes;
  return bytes;
}

absl::StatusOr<MemoryPlan> JointPlanner::PlanWith(int64_t more_weights) const {
  return PlanMemory(model_, drafter_,
                    budget_.WithMoreWeights(drafter_bytes_ + copy_bytes_ + more_weights), options_,
                    backend_);
}

absl::StatusOr<MemoryPlan> JointPlanner::Costless(int64_t more_weights) const {
  ASSIGN_OR_RETURN(MemoryPlan plan, PlanWith(more_weights));
  if (plan.model.limits.context < plan_.model.limits.context) {
    return absl::ResourceExhaustedError(
        absl::StrFormat("it would shorten the context from %d to %d tokens (see --context)",
                        plan_.model.limits.context, plan.model.limits.context));
  }
  if (options_.sharing.may_be_replaced && plan_.fits_replacement && !plan.fits_replacement) {
    return absl::ResourceExhaustedError(
        "it would leave no room for a replacement of the model (see --context)");
  }
  return plan;
}

}  // namespace bitsift::model
