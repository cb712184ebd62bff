#include "server/serving/models/model_loader.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "base/status.h"
#include "base/system/mapped_file.h"
#include "base/utf8.h"
#include "server/model/fit/forecast.h"
#include "server/serving/models/draft_loading.h"
#include "server/serving/models/model_order.h"
#include "server/text/chat/chat_format.h"
#include "server/text/chat/chat_template_file.h"

namespace bitsift::serving {
namespace {

absl::Status CheckName(const std::string& name) {
  constexpr size_t kMaxBytes = 1024;
  RETURN_IF_ERROR(CheckUtf8("the model's name (see --name)", name));
  if (name.size() <= kMaxBytes && std::ranges::none_of(name, absl::ascii_iscntrl)) {
    return absl::OkStatus();
  }
  return Invalid("a model's name has at most %d bytes, and no control character", kMaxBytes);
}

absl::StatusOr<std::optional<std::string>> ReadTemplate(const std::optional<std::string>& path) {
  if (!path) return std::nullopt;
  absl::StatusOr<std::string> source = text::ReadChatTemplateFile(*path);
  RETURN_IF_ERROR(WithContext(source.status(), "--chat-template"));
  return *std::move(source);
}

// Random weights may go without a tokenizer.
absl::StatusOr<std::optional<text::ModelText>> LoadText(
    const LoadSettings& settings, const std::filesystem::path& folder,
    const std::optional<std::string>& chat_template, const NoteTaker& warn) {
  ASSIGN_OR_RETURN(text::TextDocuments documents, ReadTextDocuments(folder));
  if (chat_template) documents.SetChatTemplate(*chat_template);
  if (const std::string* source = documents.Find("chat_template.jinja");
      source != nullptr && text::WritesTrailingSpace(*source)) {
    warn(
        "the chat template has spaces at the end of a line, or blank lines at its end, that "
        "are written into every prompt");
  }
  if (chat_template) {
    ASSIGN_OR_RETURN(text::ModelText text, text::ModelText::Parse(documents));
    RETURN_IF_ERROR(WithContext(text.chat_status(), "--chat-template"));
    return text;
  }
  if (settings.weights.random && !documents.HasTokenizer()) return std::nullopt;
  return text::ModelText::Parse(documents);
}

}  // namespace

absl::Status ModelLoader::LoadFirstModels(std::span<const LoadOrder> orders,
                                          const Progress& progress) {
  ASSIGN_OR_RETURN(device_, OpenDevice(options_.settings));
  free_at_start_ = model::FreeMemory::Measure(*device_.backend).device.free_bytes;
  ASSIGN_OR_RETURN(chat_template_, ReadTemplate(options_.chat_template));
  if (!orders.empty()) first_name_ = orders.front().name;

  const auto naming = [&](const absl::Status& status, const std::string& name) {
    return orders.size() > 1 ? WithContext(status, name) : status;
  };
  std::vector<Plan> plans;
  for (const LoadOrder& order : orders) {
    absl::StatusOr<Plan> plan = MakePlan(order, progress);
    RETURN_IF_ERROR(naming(plan.status(), order.name));
    plans.push_back(*std::move(plan));
  }
  if (plans.size() > 1) RETURN_IF_ERROR(LeaveRoomForLaterModels(plans));
  for (const Plan& plan : plans) {
    absl::StatusOr<std::unique_ptr<ServedModel>> model = Load(plan);
    RETURN_IF_ERROR(naming(model.status(), plan.name));
    RETURN_IF_ERROR(models_.Install(*std::move(model)).status());
  }
  has_first_models_ = true;
  return absl::OkStatus();
}

// A model leaves the later ones all that they take besides their KV caches, so that what is left
// is split evenly. If memory is short, it leaves nothing for what only saves them time.
absl::Status ModelLoader::LeaveRoomForLaterModels(std::span<Plan> plans) const {
  const Backend& backend = *device_.backend;
  const model::FreeMemory memory = model::FreeMemory::Measure(backend);
  std::vector<model::Forecast> alone;
  int64_t wanted = 0;
  for (const Plan& plan : plans) {
    const model::ModelOrder order =
        ToModelOrder({plan.settings, plan.path, plan.options, plan.draft});
    const absl::StatusOr<model::ModelOutline> outline = model::OutlineModel(order);
    RETURN_IF_ERROR(WithContext(outline.status(), plan.name));
    const auto forecast = model::ForecastLoad(*outline, order.options, memory, backend);
    RETURN_IF_ERROR(WithContext(forecast.status(), plan.name));
    wanted += forecast->weight_bytes + forecast->scratch_bytes +
              std::max(forecast->sequence_bytes, plan.options.kv_cache_bytes);
    alone.push_back(*forecast);
  }
  const bool is_short = wanted > model::UsableBytes(options_.model, free_at_start_);
  for (size_t later = 1; later < plans.size(); ++later) {
    const model::Forecast& own = alone[later];
    for (Plan& earlier : plans.first(later)) {
      ++earlier.options.sharing.later_models;
      earlier.options.sharing.later_weight_bytes +=
          own.weight_bytes + own.scratch_bytes - (is_short ? own.optional_bytes : 0);
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<ServedModel>> ModelLoader::LoadLater(
    const LoadOrder& order, const std::atomic<bool>& abandoned) {
  ASSIGN_OR_RETURN(Plan plan, MakePlan(order, {}));
  plan.options.abandoned = &abandoned;
  absl::StatusOr<std::unique_ptr<ServedModel>> model = Load(std::move(plan));
  // A CUDA fault spoils the whole process, and the other models would only find out by failing.
  if (absl::IsInternal(model.status()) && device_.why_not_gpu.empty()) {
    options_.engine.on_failure(
        absl::UnavailableError(absl::StrFormat("the device failed: %s", model.status().message())));
  }
  return model;
}

absl::StatusOr<ModelLoader::Plan> ModelLoader::MakePlan(const LoadOrder& order,
                                                        const Progress& progress) const {
  RETURN_IF_ERROR(CheckName(order.name));
  Plan plan = {.name = order.name, .settings = options_.settings, .options = options_.model};
  if (order.context) plan.options.context = *order.context;
  if (order.kv_cache_mb) plan.options.kv_cache_bytes = *order.kv_cache_mb * (int64_t{1} << 20);
  plan.options.sharing.free_at_start = free_at_start_;
  plan.options.progress = progress;
  plan.options.on_hang = options_.engine.on_failure;
  plan.settings.model = order.path;
  if (order.quantize) plan.settings.weights.quantize.reset();
  if (order.quantize && !order.quantize->empty()) {
    ASSIGN_OR_RETURN(plan.settings.weights.quantize, ParseFormat(*order.quantize));
  }
  ASSIGN_OR_RETURN(plan.path, FetchModel(plan.settings, WantedFiles::kWeightsAndText, progress,
                                         log_.hub, chat_template_));
  if (order.name != first_name_) plan.settings.draft.clear();
  const auto draft = FetchDraft(plan.settings, plan.path, progress, log_.hub);
  // A later model of that name may be of another family, and its loader cannot change the flag.
  if (has_first_models_ && absl::IsInvalidArgument(draft.status())) {
    log_.note(absl::StrFormat("%s goes without %s", order.name, draft.status().message()));
    return plan;
  }
  ASSIGN_OR_RETURN(plan.draft, draft);
  return plan;
}

absl::StatusOr<std::unique_ptr<ServedModel>> ModelLoader::Load(Plan plan) {
  const FileChangeWatch watch;
  ASSIGN_OR_RETURN(std::optional<text::ModelText> text,
                   LoadText(plan.settings, plan.path, chat_template_, log_.warning));
  RETURN_IF_ERROR(watch.Check());
  if (device_.backend == nullptr) {
    // "auto" has chosen by now, and all models share one device.
    if (plan.settings.device == "auto")
      plan.settings.device = device_.why_not_gpu.empty() ? "cuda" : "cpu";
    ASSIGN_OR_RETURN(OpenedDevice again, OpenDevice(plan.settings));
    device_.backend = std::move(again.backend);
  }
  const ModelRegistry::Memory memory = models_.memory();
  plan.options.sharing.taken = memory.served;
  plan.options.sharing.retiring = memory.retired;
  if (const auto old = models_.Find(plan.name); old.ok()) {
    plan.options.sharing.replaced = (*old)->info().device_bytes;
  }
  ASSIGN_OR_RETURN(
      std::unique_ptr<model::Model> model,
      LoadModel({WithoutPadding(plan.settings, text), plan.path, plan.options, plan.draft},
                std::move(device_.backend), log_.note));
  if (const text::ChatFormat* format = text ? text->FormatFor(/*has_tools=*/true) : nullptr) {
    log_.note(Printable(format->Describe()));
  }
  auto served = std::make_unique<ServedModel>(std::move(plan.name), std::move(model),
                                              std::move(text), options_.engine);
  log_.loaded(*served, device_.why_not_gpu);
  return served;
}

}  // namespace bitsift::serving
