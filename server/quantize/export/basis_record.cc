#include "server/quantize/export/basis_record.h"

#include <algorithm>
#include <map>
#include <string>
#include <utility>

#include "base/check.h"
#include "base/status.h"

namespace bitsift::quantizer {
namespace {

// A matrix as the methods see it, and its rows in the source's tensor and in the new one.
struct ChangedPart {
  const model::TensorPart* before;
  const model::TensorPart* after;
  const BasisChange* change;
};

// The rows of a stored matrix: of its tensor, or of one expert if that is a stack.
int64_t StoredRows(const model::TensorSpec& spec) { return spec.rows / std::max(spec.slices, 1); }

int64_t StoredRowOf(const model::TensorPart& part, int64_t row) {
  return part.RowOf(row) % StoredRows(part.tensor);
}

// Joins the changes to the outputs of all parts of one stored matrix, such as a fused QKV.
checkpoint::BasisSteps JoinOutputSteps(const std::vector<ChangedPart>& parts) {
  const int64_t rows = StoredRows(parts[0].before->tensor);
  checkpoint::BasisStep rotation{.kind = checkpoint::BasisStep::Kind::kRotate};
  Indexes kept;
  Row scales = Row::Ones(StoredRows(parts[0].after->tensor));
  for (const auto& [before, after, change] : parts) {
    if (const std::optional<checkpoint::BasisStep>& turned = change->output_rotation) {
      rotation.size = turned->size;
      rotation.seed = turned->seed;
      DCHECK(before->run % turned->size == 0);
      for (const int64_t block : turned->indexes)
        rotation.indexes.push_back(StoredRowOf(*before, block * turned->size) / turned->size);
    }
    for (int64_t row = 0; row < after->rows; ++row) {
      const int64_t old_row = change->kept_outputs.empty() ? row : change->kept_outputs[row];
      kept.push_back(StoredRowOf(*before, old_row));
    }
    const Row& divisors = change->output_divisors;
    for (int64_t i = 0; i < divisors.size(); ++i)
      scales[StoredRowOf(*after, after->rows - divisors.size() + i)] = 1 / divisors[i];
  }
  DCHECK(std::ssize(kept) == scales.size());
  std::ranges::sort(kept);
  std::ranges::sort(rotation.indexes);
  if (std::ssize(rotation.indexes) * rotation.size == rows) rotation.indexes.clear();

  checkpoint::BasisSteps steps;
  if (rotation.size > 0)
    steps.push_back(std::make_shared<const checkpoint::BasisStep>(std::move(rotation)));
  if (std::ssize(kept) < rows) steps.push_back(KeepStep(std::move(kept)));
  if ((scales.array() != 1).any())
    steps.push_back(StepOfValues(checkpoint::BasisStep::Kind::kScale, scales));
  return steps;
}

// The basis of a tensor before this run: the source's record of it, or else no change.
absl::StatusOr<checkpoint::TensorBasis> StartingBasis(const model::TensorSpec& spec,
                                                      const checkpoint::TensorBases& source) {
  const size_t count = std::max(spec.slices, 1);
  if (const auto recorded = source.find(spec.name); recorded != source.end()) {
    if (recorded->second.matrices.size() == count) return recorded->second;
    return Invalid("the record of the basis of %s has %d matrices, but the tensor has %d",
                   spec.name, recorded->second.matrices.size(), count);
  }
  const checkpoint::MatrixBasis unchanged{.rows = StoredRows(spec), .columns = spec.columns};
  return checkpoint::TensorBasis{
      .original = spec.role == model::TensorRole::kMixerMatrix ? "" : spec.name,
      .matrices = std::vector(count, unchanged)};
}

}  // namespace

absl::StatusOr<checkpoint::TensorBases> DescribeBases(const std::vector<model::ModuleSpec>& before,
                                                      const std::vector<model::ModuleSpec>& after,
                                                      const HostModules& modules,
                                                      const checkpoint::TensorBases& source) {
  const BasisChange unchanged;
  std::map<std::pair<std::string, int64_t>, std::vector<ChangedPart>> stored;  // by name and expert
  for (size_t module = 0; module < modules.size(); ++module) {
    const auto& changes = modules[module].changes;
    for (size_t stack = 0; stack < after[module].stacks.size(); ++stack) {
      for (size_t slice = 0; slice < after[module].stacks[stack].size(); ++slice) {
        const model::TensorPart& part = after[module].stacks[stack][slice];
        const auto change = changes.find({stack, slice});
        stored[{part.tensor.name, part.first_row / StoredRows(part.tensor)}].push_back(
            {&before[module].stacks[stack][slice], &part,
             change == changes.end() ? &unchanged : &change->second});
      }
    }
  }
  checkpoint::TensorBases tensors;
  for (const auto& [key, parts] : stored) {
    const auto& [name, expert] = key;
    if (expert == 0) {
      ASSIGN_OR_RETURN(tensors[name], StartingBasis(parts[0].before->tensor, source));
    }
    checkpoint::MatrixBasis& matrix = tensors[name].matrices[expert];
    std::ranges::copy(JoinOutputSteps(parts), std::back_inserter(matrix.outputs));
    // The parts of a stored matrix read the same inputs, so they took the same steps.
    std::ranges::copy(parts[0].change->inputs, std::back_inserter(matrix.inputs));
  }
  return tensors;
}

}  // namespace bitsift::quantizer
