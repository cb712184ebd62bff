#include "server/model/load/description.h"

#include <map>
#include <string>

#include "absl/strings/str_format.h"

namespace bitsift::model {

std::vector<TensorSummary> SummarizeTensors(const WeightSource& source) {
  std::vector<TensorSummary> tensors;
  tensors.reserve(source.tensors().size());
  for (const TensorSpec& spec : source.tensors()) tensors.push_back(source.Summarize(spec));
  return tensors;
}

ModelInfo DescribeWeights(const WeightSource& source) {
  return DescribeWeights(source, SummarizeTensors(source));
}

ModelInfo DescribeWeights(const WeightSource& source, std::span<const TensorSummary> tensors) {
  ModelInfo info{.architecture = std::string(source.model().architecture),
                 .trained_context = source.model().context,
                 .notes = source.notes()};
  std::map<std::string, int64_t> format_bytes;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const TensorSpec& spec = source.tensors()[i];
    const TensorSummary& tensor = tensors[i];
    if (source.Borrows(spec)) continue;
    info.parameters += tensor.parameters;
    info.weight_bytes += tensor.bytes;
    if (spec.role == TensorRole::kLayerMatrix || spec.role == TensorRole::kExpertMatrix)
      format_bytes[tensor.imported ? tensor.stored : tensor.format] += tensor.bytes;
    if (spec.role == TensorRole::kPerLayerTable) info.table_bytes += tensor.bytes;
    if (spec.role == TensorRole::kExpertMatrix) info.expert_bytes += tensor.bytes;
  }
  std::multimap<int64_t, std::string, std::greater<>> formats;
  for (const auto& [format, bytes] : format_bytes) formats.emplace(bytes, format);
  for (const auto& [bytes, format] : formats)
    info.format += (info.format.empty() ? "" : ", ") + format;
  for (const MixtureSpec* mixture : BlocksOf<MixtureSpec>(source.model()))
    info.experts += mixture->experts;
  return info;
}

void DescribePlan(const MemoryPlan& plan, const ModelOptions& options, ModelInfo& info) {
  info.kv_cache_bytes = plan.cache_bytes;
  info.scratch_bytes = plan.scratch_bytes;
  info.device_bytes += plan.scratch_bytes + plan.cache_bytes;
  const StepLimits& limits = plan.model.limits;
  if (const int state_pages = RecurrentPages(limits.groups); state_pages > 0) {
    info.notes.push_back(
        absl::StrFormat("each sequence and snapshot has a recurrent state of %.3g MiB, and the KV "
                        "cache has room for %d",
                        static_cast<double>(state_pages * plan.model.state.page_bytes) / (1 << 20),
                        limits.pages / state_pages));
  }
  if (options.sharing.may_be_replaced && !plan.fits_replacement) {
    info.notes.emplace_back(
        "a replacement of this size would not fit beside it (see --kv-cache-mb and --context)");
  }
  if (plan.drafter && plan.drafter->limits.context < limits.context) {
    info.notes.push_back(
        absl::StrFormat("the draft model guesses only within its own context of %d tokens",
                        plan.drafter->limits.context));
  }
}

void DescribeDrafter(const ModelSpec& drafter, const ModelInfo& weights, ModelInfo& info) {
  info.drafter = drafter.is_mtp_head() ? absl::StrFormat("its MTP head (%s)", weights.format)
                                       : absl::StrFormat("a draft model (%s, %s)",
                                                         weights.architecture, weights.format);
  info.drafter_bytes = weights.weight_bytes;
  info.weight_bytes += weights.weight_bytes;
  info.table_bytes += weights.table_bytes;
}

}  // namespace bitsift::model
