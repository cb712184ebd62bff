#include "server/model/fit/outline.h"

#include <algorithm>
#include <utility>

#include "base/status.h"
#include "base/system/process_limits.h"
#include "server/checkpoint/gguf/file_names.h"
#include "server/checkpoint/importers/declared_formats.h"
#include "server/model/fit/declared_tensors.h"
#include "server/model/heads/head_copy.h"
#include "server/model/load/description.h"
#include "server/model/load/joint_plan.h"

namespace bitsift::model {
namespace {

WeightsOutline OutlineOf(const WeightSource& source, std::vector<TensorSummary> tensors) {
  ModelInfo info = DescribeWeights(source, tensors);
  return {source.model(), std::move(tensors), std::move(info)};
}

bool WantsMtpHead(const ModelOptions& options, bool is_stored) {
  return options.speculation == Speculation::kMtp ||
         (options.speculation == Speculation::kAuto && !options.draft && is_stored);
}

absl::StatusOr<ModelOutline> OutlineFromHeaders(const ModelOrder& order) {
  const int64_t mapped_before = AddressSpaceUsed();
  ASSIGN_OR_RETURN(const WeightSource source,
                   WeightSource::Open(order.path, order.options.weights));
  const int64_t mapped_bytes = AddressSpaceUsed() - mapped_before;
  ModelOutline outline = {.model = OutlineOf(source, SummarizeTensors(source)),
                          .head_copy_bytes = HeadCopyBytes(source),
                          .mapped_bytes = mapped_bytes};
  if (!WantsMtpHead(order.options, source.stores_mtp_head())) return outline;
  outline.mtp_head = [&]() -> absl::StatusOr<WeightsOutline> {
    ASSIGN_OR_RETURN(const WeightSource head, source.OpenMtpHead());
    return OutlineOf(head, SummarizeTensors(head));
  }();
  return outline;
}

// A source of random weights needs only config.json, and chooses formats as any other does.
absl::StatusOr<WeightSource> OpenWithoutFiles(const std::filesystem::path& folder,
                                              WeightOptions options, QuantFormat stored) {
  options.quantize = options.quantize.value_or(stored);
  options.random = true;
  options.rounding_seed.reset();
  return WeightSource::Open(folder, options);
}

absl::StatusOr<ModelOutline> OutlineFromConfig(const ModelOrder& order) {
  const WeightOptions& options = order.options.weights;
  ASSIGN_OR_RETURN(const auto formats, checkpoint::DeclaredFormats::Read(order.path));
  ASSIGN_OR_RETURN(const WeightSource source,
                   OpenWithoutFiles(order.path, options, formats.plain()));
  ASSIGN_OR_RETURN(DeclaredTensors declared, DeclareTensors(source, formats, options));
  // Whether the head gets a copy depends on its format, and roughly on that of the layers.
  ASSIGN_OR_RETURN(
      const WeightSource likeness,
      OpenWithoutFiles(order.path,
                       {.quantize_head = declared.head_format, .vocabulary = options.vocabulary},
                       declared.layer_format));
  ModelOutline outline = {.model = OutlineOf(source, std::move(declared.tensors)),
                          .head_copy_bytes = HeadCopyBytes(likeness),
                          .mapped_bytes = declared.stored_bytes,
                          .from_config = true};
  if (!WantsMtpHead(order.options, source.model().mtp && !formats.denies_mtp_head()))
    return outline;
  outline.mtp_head = [&]() -> absl::StatusOr<WeightsOutline> {
    ASSIGN_OR_RETURN(const WeightSource head, source.OpenMtpHead());
    ASSIGN_OR_RETURN(DeclaredTensors own, DeclareTensors(head, formats, options));
    return OutlineOf(head, std::move(own.tensors));
  }();
  return outline;
}

absl::StatusOr<ModelOutline> OutlineAlone(const ModelOrder& order) {
  absl::StatusOr<ModelOutline> outline = OutlineFromHeaders(order);
  if (!absl::IsNotFound(outline.status()) || checkpoint::IsGgufPath(order.path)) return outline;
  return OutlineFromConfig(order);
}

}  // namespace

absl::StatusOr<ModelOutline> OutlineModel(const ModelOrder& order) {
  ASSIGN_OR_RETURN(ModelOutline outline, OutlineAlone(order));
  const std::optional<DraftModel>& draft = order.options.draft;
  if (!draft) return outline;
  absl::StatusOr<ModelOutline> own = OutlineAlone({draft->path, {.weights = draft->weights}});
  RETURN_IF_ERROR(WithContext(own.status(), kDraftModel));
  outline.draft = std::move(own->model);
  outline.mapped_bytes += own->mapped_bytes;
  return outline;
}

}  // namespace bitsift::model
