#include "server/model/fit/forecast.h"

#include <algorithm>

#include "base/status.h"
#include "server/model/load/joint_plan.h"

namespace bitsift::model {

absl::StatusOr<Forecast> ForecastLoad(const ModelOutline& outline, const ModelOptions& options,
                                      const FreeMemory& memory, const Backend& backend) {
  ASSIGN_OR_RETURN(const MemoryBudget budget,
                   MemoryBudget::Create(outline.model.info, options, memory, backend));
  const Precisions precisions = Precisions::AsAsked(outline.model.spec, options);
  Precisions drafter_precisions;
  JointPlanner planner({outline.model.spec, precisions}, budget, options, backend);
  const auto set_drafter = [&](const WeightsOutline& drafter, const char* name) {
    drafter_precisions = Precisions::AsAsked(drafter.spec, options);
    return planner.SetDrafter({drafter.spec, drafter_precisions}, drafter.info, name);
  };
  const auto set_mtp_head = [&] {
    RETURN_IF_ERROR(outline.mtp_head->status());
    return set_drafter(**outline.mtp_head, kMtpHead);
  };

  if (outline.draft) RETURN_IF_ERROR(set_drafter(*outline.draft, kDraftModel));
  if (options.speculation == Speculation::kMtp)
    RETURN_IF_ERROR(WithContext(set_mtp_head(), "cannot speculate with an MTP head"));
  RETURN_IF_ERROR(planner.Plan());
  RETURN_IF_ERROR(planner.CheckRoomToLoad(outline.mapped_bytes));
  const int64_t needed_bytes = planner.weight_bytes();

  std::vector<std::string> notes;
  if (options.speculation == Speculation::kAuto && outline.mtp_head) {
    absl::Status status = set_mtp_head();
    if (status.ok()) status = planner.PlanAtNoCost();
    if (!status.ok()) planner.DropMtpHead(status, notes);
  }
  planner.AddHeadCopy(outline.head_copy_bytes, notes);

  const MemoryPlan& plan = planner.plan();
  const StepLimits& limits = plan.model.limits;
  const int64_t sequences = limits.pages / PagesForContext(limits.groups, limits.context);
  return Forecast{.weight_bytes = planner.weight_bytes(),
                  .optional_bytes = planner.weight_bytes() - needed_bytes,
                  .scratch_bytes = plan.scratch_bytes,
                  .cache_bytes = plan.cache_bytes,
                  .context = limits.context,
                  .sequence_bytes = plan.sequence_bytes,
                  .sequences = static_cast<int>(std::min<int64_t>(sequences, limits.sequences)),
                  .notes = std::move(notes)};
}

}  // namespace bitsift::model
