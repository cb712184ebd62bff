// From a recipe to the layers that stay, and the format of each matrix.
#pragma once

#include <vector>

#include "server/quantize/plan/survey.h"

namespace bitsift::quantizer {

struct Plan {
  std::vector<int> layers;  // of the original, ascending
  Choices choices;
};

class Planner {
 public:
  // Finds every fault of the recipe that needs no measuring. `config` is the model's config.json.
  // All three must outlive it.
  static absl::StatusOr<Planner> Create(const HostModel& model, const Json& config,
                                        const Recipe& recipe);

  // Takes a survey, if the recipe leaves anything to choose. Adds to `warnings`.
  absl::StatusOr<Plan> Finish(const eval::TokenWindows& windows, Workbench& bench,
                              const Progress& progress, std::vector<std::string>& warnings) &&;

 private:
  Planner(const HostModel& model, const Json& config, const Recipe& recipe);

  absl::Status CheckPruning() const;
  absl::Status CheckOutput(const std::vector<int>& layers) const;
  // Drops the last of `layers` without which config.json can describe the rest, down to the
  // recipe's count. The result ascends.
  absl::StatusOr<std::vector<int>> DropLayers(std::vector<int> layers) const;
  absl::Status CheckRules() const;
  absl::Status CheckExpertsForExport(const std::vector<model::ModuleSpec>& layer) const;
  absl::Status PlanEnds();
  absl::Status WidenHardHead(Workbench& bench, std::vector<std::string>& warnings);
  absl::Status PlanUnit(Unit unit, const model::ModuleSpec& module);
  absl::Status Choose(const model::StackLayout& stack, std::optional<QuantFormat> format,
                      bool frozen);
  const Rule* RuleFor(const model::StackLayout& stack) const;
  int64_t BytesOf(const Unit& unit, QuantFormat format) const;
  // What the open units may take together.
  absl::StatusOr<int64_t> Budget() const;

  const HostModel& model_;
  const Json& config_;
  const Recipe& recipe_;
  model::ModelSpec pruned_;
  Plan plan_;
  std::vector<Unit> open_;  // whose formats the budget decides
};

}  // namespace bitsift::quantizer
