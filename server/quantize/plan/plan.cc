#include "server/quantize/plan/plan.h"

#include <algorithm>
#include <numeric>

#include "base/status.h"
#include "server/quantize/export/compressed_tensors.h"
#include "server/quantize/export/output_config.h"
#include "server/quantize/plan/budget.h"
#include "server/quantize/plan/head_check.h"
#include "server/quantize/pruning.h"

namespace bitsift::quantizer {
namespace {

constexpr QuantFormat kDefaultHead{Codec::kInt4Plus4, 32};
constexpr QuantFormat kDefaultPerLayerEmbedding{Codec::kInt8, 32};

// The KL divergence that the default head may add to layers of eight bits, which cost about as
// much.
constexpr double kMostHeadDivergence = 0.003;

// All of these multiply in integers on the CPU.
std::vector<QuantFormat> FormatsToMix(Container container, int64_t columns) {
  const bool is_native = container == Container::kNative;
  std::vector<QuantFormat> formats;
  for (const Codec codec : is_native ? std::vector{Codec::kInt2, Codec::kInt3, Codec::kIq4,
                                                   Codec::kInt5, Codec::kInt6, Codec::kInt8}
                                     : std::vector{Codec::kInt4, Codec::kInt8}) {
    for (const int64_t group : {kWholeRow, int64_t{128}, int64_t{64}, int64_t{32}}) {
      const bool usable = group == kWholeRow ? !is_native : is_native || columns % group == 0;
      if (usable) formats.push_back({codec, group});
    }
  }
  return formats;
}

int64_t StackBytes(Container container, const model::StackLayout& stack, QuantFormat format) {
  return std::ssize(stack) * StoredBytes(container, format, stack[0].rows, stack[0].tensor.columns);
}

// A module's stacks, in groups that must share a format: the parts of one tensor, and the matrices
// that our kernels for experts or vLLM fuse.
std::vector<std::vector<size_t>> GroupStacks(Container container,
                                             const std::vector<model::StackLayout>& stacks) {
  std::vector<std::vector<size_t>> groups;
  for (size_t i = 0; i < stacks.size(); ++i) {
    const model::TensorRole role = stacks[i][0].tensor.role;
    const bool fuses = role == model::TensorRole::kExpertMatrix || container != Container::kNative;
    const auto group = std::ranges::find_if(groups, [&](const std::vector<size_t>& members) {
      const model::StackLayout& other = stacks[members[0]];
      return NameOf(other) == NameOf(stacks[i]) ||
             (fuses && !IsGate(other) && other[0].tensor.role == role);
    });
    (group == groups.end() ? groups.emplace_back() : *group).push_back(i);
  }
  return groups;
}

}  // namespace

Planner::Planner(const HostModel& model, const Json& config, const Recipe& recipe)
    : model_(model),
      config_(config),
      recipe_(recipe),
      pruned_(PrunedSpec(model.spec(), recipe.pruned_share)),
      plan_{.layers = recipe.layers.list} {
  if (!plan_.layers.empty()) return;
  plan_.layers.resize(pruned_.layer_count());
  std::iota(plan_.layers.begin(), plan_.layers.end(), 0);
}

absl::StatusOr<Planner> Planner::Create(const HostModel& model, const Json& config,
                                        const Recipe& recipe) {
  Planner planner(model, config, recipe);
  if (recipe.container != Container::kNative) RETURN_IF_ERROR(CheckExportable(model.spec()));
  if (recipe.container != Container::kNative && recipe.bits_per_weight &&
      !model::BlocksOf<model::MixtureSpec>(model.spec()).empty()) {
    return Invalid("--export: a layer's experts need one format, so give --quantize");
  }
  RETURN_IF_ERROR(planner.CheckPruning());
  RETURN_IF_ERROR(planner.CheckRules());
  RETURN_IF_ERROR(planner.PlanEnds());
  for (const int layer : planner.plan_.layers) {
    const std::vector<model::ModuleSpec> modules =
        model::DescribeLayer(planner.pruned_, layer).modules;
    for (int index = 0; index < std::ssize(modules); ++index) {
      for (std::vector<size_t>& group : GroupStacks(recipe.container, modules[index].stacks))
        RETURN_IF_ERROR(planner.PlanUnit({layer, index, std::move(group)}, modules[index]));
    }
    if (recipe.container != Container::kNative)
      RETURN_IF_ERROR(planner.CheckExpertsForExport(modules));
  }
  if (recipe.bits_per_weight) RETURN_IF_ERROR(planner.Budget().status());
  return planner;
}

absl::Status Planner::CheckPruning() const {
  const KeptLayers& kept = recipe_.layers;
  if (kept.count > pruned_.layer_count() || plan_.layers.back() >= pruned_.layer_count()) {
    return Invalid("--keep-layers: the model has only %d, numbered from 0", pruned_.layer_count());
  }
  std::vector<int> all(pruned_.layer_count());
  std::iota(all.begin(), all.end(), 0);
  RETURN_IF_ERROR(WithContext(CheckOutput(all), recipe_.pruned_share > 0 ? "--prune" : "--output"));
  if (kept.count == 0 || kept.count == pruned_.layer_count()) return absl::OkStatus();
  return kept.list.empty() ? DropLayers(all).status()
                           : WithContext(CheckOutput(kept.list), "--keep-layers");
}

absl::Status Planner::CheckOutput(const std::vector<int>& layers) const {
  return OutputSpec(config_, model_.spec(), recipe_.pruned_share, layers).status();
}

absl::StatusOr<std::vector<int>> Planner::DropLayers(std::vector<int> layers) const {
  const auto check_without = [&](int layer) {
    std::vector<int> rest = layers;
    std::erase(rest, layer);
    std::ranges::sort(rest);
    return CheckOutput(rest);
  };
  while (std::ssize(layers) > recipe_.layers.count) {
    const auto last = std::find_if(layers.rbegin(), layers.rend(),
                                   [&](int layer) { return check_without(layer).ok(); });
    if (last == layers.rend()) return WithContext(check_without(layers.back()), "--keep-layers");
    layers.erase(std::next(last).base());
  }
  std::ranges::sort(layers);
  return layers;
}

absl::Status Planner::CheckRules() const {
  const std::vector<model::TensorSpec> tensors = model::ListTensors(pruned_);
  for (const Rule& rule : recipe_.rules) {
    const auto matches = [&](const model::TensorSpec& spec) {
      return spec.role != model::TensorRole::kVector && rule.Matches(spec.name);
    };
    if (std::ranges::any_of(tensors, matches)) continue;
    return Invalid("--rule: \"%s\" matches no matrix: `bitsift inspect` lists their names",
                   rule.pattern);
  }
  return absl::OkStatus();
}

absl::Status Planner::CheckExpertsForExport(const std::vector<model::ModuleSpec>& layer) const {
  std::vector<QuantFormat> formats;
  for (const model::ModuleSpec& module : layer) {
    for (const model::StackLayout& stack : module.stacks) {
      if (stack[0].tensor.role == model::TensorRole::kExpertMatrix)
        formats.push_back(plan_.choices.at(NameOf(stack)).format);
    }
  }
  if (formats.empty()) return absl::OkStatus();
  return CheckExportableExperts(pruned_, formats.front(), formats.back());
}

const Rule* Planner::RuleFor(const model::StackLayout& stack) const {
  const Rule* found = nullptr;
  for (const Rule& rule : recipe_.rules) {
    const auto matches = [&](const model::TensorPart& part) {
      return rule.Matches(part.tensor.name);
    };
    if (std::ranges::any_of(stack, matches)) found = &rule;
  }
  return found;
}

absl::Status Planner::Choose(const model::StackLayout& stack, std::optional<QuantFormat> format,
                             bool frozen) {
  const Choice choice{format.value_or(model_.StoredFormat(stack[0].tensor)), frozen};
  plan_.choices[NameOf(stack)] = choice;
  if (recipe_.container == Container::kNative) return absl::OkStatus();
  return CheckExportable(stack[0].tensor, choice.format);
}

absl::Status Planner::PlanEnds() {
  std::optional<QuantFormat> head = recipe_.head_format;
  std::optional<QuantFormat> embedding = recipe_.embedding_format ? recipe_.embedding_format : head;
  if (pruned_.head.tied && head && head != embedding) {
    return Invalid("this model's head is its embedding, so they cannot have two formats");
  }
  const bool quantizes =
      recipe_.bits_per_weight || (recipe_.format && IsQuantized(recipe_.format->codec));
  if (quantizes && recipe_.container == Container::kNative) {
    head = head.value_or(kDefaultHead);
    embedding = embedding.value_or(kDefaultHead);
  }
  const std::vector<model::ModuleSpec> ends = model::DescribeEnds(pruned_);
  for (int index = 0; index < model::kEndModules; ++index) {
    for (const model::StackLayout& stack : ends[index].stacks) {
      std::optional<QuantFormat> format;
      if (index == model::kTokenTable) format = embedding;
      if (index == model::kLmHead) format = head;
      if (quantizes && (index == model::kPerLayerTable || index == model::kPerLayerProjection))
        format = kDefaultPerLayerEmbedding;
      const Rule* rule = RuleFor(stack);
      RETURN_IF_ERROR(
          Choose(stack, rule != nullptr ? rule->format : format, rule != nullptr && !rule->format));
    }
  }
  return absl::OkStatus();
}

// Narrower layers lose so much more than any head of eight bits that a wider one would not show.
absl::Status Planner::WidenHardHead(Workbench& bench, std::vector<std::string>& warnings) {
  const std::vector<model::ModuleSpec> ends = model::DescribeEnds(pruned_);
  const model::StackLayout& head = ends[model::HeadMatrixIn(pruned_)].stacks[0];
  const bool was_named = recipe_.head_format || RuleFor(head) != nullptr ||
                         (pruned_.head.tied && recipe_.embedding_format);
  const double bits =
      recipe_.format ? InfoOf(recipe_.format->codec).bits : recipe_.bits_per_weight.value_or(0);
  if (was_named || bits < 8 || plan_.choices.at(NameOf(head)).format != kDefaultHead)
    return absl::OkStatus();
  ASSIGN_OR_RETURN(const double divergence, HeadRoundingDivergence(model_, kDefaultHead, bench));
  if (divergence <= kMostHeadDivergence) return absl::OkStatus();
  warnings.emplace_back(
      "the head keeps 16 bits, as 8 would cost this model more than its layers' rounding does");
  const QuantFormat stored = model_.StoredFormat(head[0].tensor);
  return Choose(head, stored.codec == Codec::kF32 ? QuantFormat{Codec::kF16} : stored, false);
}

absl::Status Planner::PlanUnit(Unit unit, const model::ModuleSpec& module) {
  model::StackLayout parts;
  for (const size_t i : unit.stacks)
    parts.insert(parts.end(), module.stacks[i].begin(), module.stacks[i].end());
  const Rule* rule = RuleFor(parts);
  const bool is_router = IsGate(parts);
  if (rule == nullptr && !is_router && recipe_.bits_per_weight) {
    unit.formats = FormatsToMix(recipe_.container, parts[0].tensor.columns);
    open_.push_back(std::move(unit));
    return absl::OkStatus();
  }
  const std::optional<QuantFormat> format = rule != nullptr ? rule->format
                                            : is_router     ? recipe_.router_format
                                                            : recipe_.format;
  for (const size_t i : unit.stacks)
    RETURN_IF_ERROR(Choose(module.stacks[i], format, rule != nullptr && !format));
  return absl::OkStatus();
}

int64_t Planner::BytesOf(const Unit& unit, QuantFormat format) const {
  const model::ModuleSpec module = model::DescribeLayer(pruned_, unit.layer).modules[unit.module];
  int64_t bytes = 0;
  for (const size_t i : unit.stacks)
    bytes += StackBytes(recipe_.container, module.stacks[i], format);
  return bytes;
}

absl::StatusOr<int64_t> Planner::Budget() const {
  int64_t weights = 0;
  int64_t settled = 0;
  for (const int layer : plan_.layers) {
    for (const model::ModuleSpec& module : model::DescribeLayer(pruned_, layer).modules) {
      for (const model::StackLayout& stack : module.stacks) {
        if (IsGate(stack)) continue;
        const auto choice = plan_.choices.find(NameOf(stack));
        if (choice != plan_.choices.end()) {
          if (!recipe_.budget_is_binding) continue;
          settled += StackBytes(recipe_.container, stack, choice->second.format);
        }
        weights += std::ssize(stack) * stack[0].rows * stack[0].tensor.columns;
      }
    }
  }
  int64_t least = settled;
  for (const Unit& unit : open_) least += BytesOf(unit, unit.formats[0]);
  const auto budget = static_cast<int64_t>(*recipe_.bits_per_weight * weights / 8);
  if (least <= budget) return budget - settled;
  if (!recipe_.budget_is_binding) return least;
  return Invalid("--bits-per-weight: expected at least %.2f for this model%s, got %g",
                 std::ceil(800.0 * least / weights) / 100, settled > 0 ? " and these rules" : "",
                 *recipe_.bits_per_weight);
}

absl::StatusOr<Plan> Planner::Finish(const eval::TokenWindows& windows, Workbench& bench,
                                     const Progress& progress,
                                     std::vector<std::string>& warnings) && {
  RETURN_IF_ERROR(WidenHardHead(bench, warnings));
  const size_t count = recipe_.layers.count;
  const bool drops_layers = count > 0 && count < plan_.layers.size();
  if (open_.empty() && !drops_layers) return std::move(plan_);
  ASSIGN_OR_RETURN(const Survey survey,
                   TakeSurvey({model_, recipe_, windows, open_, drops_layers, progress}, bench));
  if (drops_layers) {
    std::ranges::stable_sort(plan_.layers, std::greater(),
                             [&](int layer) { return survey.dropping[layer]; });
    ASSIGN_OR_RETURN(plan_.layers, DropLayers(plan_.layers));
  }
  if (open_.empty()) return std::move(plan_);

  const auto is_dropped = [&](const Unit& unit) {
    return !std::ranges::binary_search(plan_.layers, unit.layer);
  };
  std::vector<std::vector<Offer>> offers;
  for (size_t i = 0; i < open_.size(); ++i) {
    if (is_dropped(open_[i])) continue;
    offers.emplace_back();
    for (size_t f = 0; f < open_[i].formats.size(); ++f)
      offers.back().push_back({BytesOf(open_[i], open_[i].formats[f]), survey.rounding[i][f]});
  }
  std::erase_if(open_, is_dropped);
  ASSIGN_OR_RETURN(const int64_t budget, Budget());
  const std::vector<size_t> picks = SpendBudget(offers, budget);
  for (size_t i = 0; i < open_.size(); ++i) {
    const model::ModuleSpec module =
        model::DescribeLayer(pruned_, open_[i].layer).modules[open_[i].module];
    for (const size_t stack : open_[i].stacks)
      RETURN_IF_ERROR(Choose(module.stacks[stack], open_[i].formats[picks[i]], false));
  }
  return std::move(plan_);
}

}  // namespace bitsift::quantizer
