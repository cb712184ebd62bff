#include "server/cli/serve/model_factory.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "base/status.h"
#include "base/system/mapped_file.h"
#include "base/utf8.h"
#include "server/cli/loading.h"
#include "server/cli/progress_display.h"
#include "server/cli/serve/serve_report.h"
#include "server/text/chat/chat_template_file.h"

namespace bitsift {
namespace {

std::string DefaultName(const std::string& model) {
  std::error_code error;
  const std::filesystem::path path = model;
  if (is_regular_file(path, error)) return path.filename();
  if (!is_directory(path, error)) return model;
  // The empty last part makes "a/b", "a/b/" and "a/b/." end alike.
  return (absolute(path, error) / "").lexically_normal().parent_path().filename();
}

// From MODEL or NAME=MODEL. A path with "=" in it is still a path.
LoadOrder ToOrder(const std::string& argument) {
  std::error_code error;
  const size_t equals = argument.find('=');
  if (equals == std::string::npos || equals == 0 || std::filesystem::exists(argument, error)) {
    return {.path = argument, .name = DefaultName(argument)};
  }
  return {.path = argument.substr(equals + 1), .name = argument.substr(0, equals)};
}

absl::StatusOr<std::vector<LoadOrder>> FirstOrders(const ServeFlags& flags) {
  std::vector<LoadOrder> orders;
  for (const std::string& argument : flags.models) {
    LoadOrder order = ToOrder(argument);
    if (!flags.name.empty()) order.name = flags.name;
    if (std::ranges::count(orders, order.name, &LoadOrder::name) > 0) {
      return Invalid("two models would be named \"%s\": give each as NAME=MODEL", order.name);
    }
    orders.push_back(std::move(order));
  }
  return orders;
}

absl::Status CheckName(const std::string& name) {
  constexpr size_t kMaxBytes = 1024;
  RETURN_IF_ERROR(CheckUtf8("the model's name (see --name)", name));
  if (name.size() <= kMaxBytes && std::ranges::none_of(name, absl::ascii_iscntrl)) {
    return absl::OkStatus();
  }
  return Invalid("a model's name has at most %d bytes, and no control character", kMaxBytes);
}

absl::StatusOr<std::optional<std::string>> ReadTemplateFlag(const ServeFlags& flags) {
  if (!flags.chat_template) return std::nullopt;
  absl::StatusOr<std::string> source = ReadChatTemplateFile(*flags.chat_template);
  RETURN_IF_ERROR(WithContext(source.status(), "--chat-template"));
  return *std::move(source);
}

// Random weights may go without a tokenizer.
absl::StatusOr<std::optional<ModelText>> LoadText(const ModelFlags& flags,
                                                  const std::filesystem::path& folder,
                                                  const std::optional<std::string>& chat_template,
                                                  Log& log) {
  ASSIGN_OR_RETURN(TextDocuments documents, ReadTextDocuments(folder));
  if (chat_template) documents.SetChatTemplate(*chat_template);
  if (const std::string* source = documents.Find("chat_template.jinja");
      source != nullptr && WritesTrailingSpace(*source)) {
    LogWarning(log,
               "the chat template has spaces at the end of a line, or blank lines at its end, that "
               "are written into every prompt");
  }
  if (chat_template) {
    ASSIGN_OR_RETURN(ModelText text, ModelText::Parse(documents));
    RETURN_IF_ERROR(WithContext(text.chat_status(), "--chat-template"));
    return text;
  }
  if (flags.weights.random && documents.Find("tokenizer.json") == nullptr &&
      documents.Find("vocab.json") == nullptr) {
    return std::nullopt;
  }
  return ModelText::Parse(documents);
}

// Ids past the tokenizer's have no text, so the rows that pad a model's vocabulary are left out.
ModelFlags WithoutPadding(ModelFlags flags, const std::optional<ModelText>& text) {
  if (flags.weights.random || !text) return flags;
  flags.weights.vocabulary = text->tokenizer().size();
  for (const int32_t id : text->defaults().eos_ids) {
    if (id < INT32_MAX) flags.weights.vocabulary = std::max(flags.weights.vocabulary, id + 1);
  }
  return flags;
}

absl::StatusOr<int64_t> WeightBytes(const std::filesystem::path& path, const ModelFlags& flags) {
  ASSIGN_OR_RETURN(const ModelSummary summary, InspectModel(path, flags.weights));
  int64_t bytes = 0;
  for (const TensorSummary& tensor : summary.tensors) bytes += tensor.bytes;
  return bytes;
}

}  // namespace

ModelFactory::ModelFactory(const ServeFlags& flags, ServerState& server,
                           std::function<void(const absl::Status&)> on_fault)
    : flags_(flags),
      server_(server),
      engine_options_{.max_queue = flags.max_queue,
                      .max_unread_bytes = static_cast<size_t>(flags.max_unread_kb) << 10,
                      .send_interval = absl::Milliseconds(flags.stream_interval_ms),
                      .on_failure = std::move(on_fault)} {}

absl::Status ModelFactory::LoadFirstModels() {
  ASSIGN_OR_RETURN(const std::vector<LoadOrder> orders, FirstOrders(flags_));
  ASSIGN_OR_RETURN(device_, OpenDevice(flags_.model));
  free_at_start_ = device_.backend->memory().free_bytes;
  ASSIGN_OR_RETURN(chat_template_, ReadTemplateFlag(flags_));

  ProgressDisplay display;
  const Progress progress = server_.log.json() ? Progress() : display.AsProgress();
  const auto naming = [&](const absl::Status& status, const std::string& name) {
    return orders.size() > 1 ? WithContext(status, name) : status;
  };
  std::vector<Plan> plans;
  for (const LoadOrder& order : orders) {
    absl::StatusOr<Plan> plan = MakePlan(order, progress);
    RETURN_IF_ERROR(naming(plan.status(), order.name));
    if (!plans.empty()) {
      const absl::StatusOr<int64_t> bytes = WeightBytes(plan->path, plan->flags);
      RETURN_IF_ERROR(naming(bytes.status(), order.name));
      for (Plan& earlier : plans) {
        ++earlier.options.sharing.later_models;
        earlier.options.sharing.later_weight_bytes += *bytes;
      }
    }
    plans.push_back(*std::move(plan));
  }
  for (const Plan& plan : plans) {
    absl::StatusOr<std::unique_ptr<ServedModel>> model = Load(plan);
    RETURN_IF_ERROR(naming(model.status(), plan.name));
    RETURN_IF_ERROR(server_.models.Install(*std::move(model)).status());
    server_.log.Flush();  // before the next progress bar
  }
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<ServedModel>> ModelFactory::LoadLater(
    const LoadOrder& order, const std::atomic<bool>& abandoned) {
  ASSIGN_OR_RETURN(Plan plan, MakePlan(order, {}));
  plan.options.abandoned = &abandoned;
  absl::StatusOr<std::unique_ptr<ServedModel>> model = Load(std::move(plan));
  // A CUDA fault spoils the whole process, and the other models would only find out by failing.
  if (absl::IsInternal(model.status()) && device_.why_not_gpu.empty()) {
    engine_options_.on_failure(
        absl::UnavailableError(absl::StrFormat("the device failed: %s", model.status().message())));
  }
  return model;
}

absl::StatusOr<ModelFactory::Plan> ModelFactory::MakePlan(const LoadOrder& order,
                                                          const Progress& progress) const {
  RETURN_IF_ERROR(CheckName(order.name));
  Plan plan = {.name = order.name,
               .flags = flags_.model,
               .options = {.context = order.context.value_or(flags_.context),
                           .max_batch = flags_.max_batch,
                           .kv_cache_bytes =
                               order.kv_cache_mb.value_or(flags_.kv_cache_mb) * (int64_t{1} << 20),
                           .memory_fraction = flags_.memory_fraction,
                           .sharing = {.free_at_start = free_at_start_,
                                       .may_be_replaced = !flags_.admin_folder.empty()},
                           .progress = progress,
                           .on_hang = engine_options_.on_failure,
                           .step_timeout = absl::Seconds(flags_.step_timeout_seconds)}};
  plan.flags.model = order.path;
  if (order.quantize) plan.flags.weights.quantize.reset();
  if (order.quantize && !order.quantize->empty()) {
    ASSIGN_OR_RETURN(plan.flags.weights.quantize, ParseFormat(*order.quantize));
  }
  const HubLog log = {.commit = std::bind_front(LogRow, std::ref(server_.log), "Commit"),
                      .warning = std::bind_front(LogWarning, std::ref(server_.log))};
  ASSIGN_OR_RETURN(plan.path,
                   FetchModel(plan.flags, Files::kWeightsAndText, progress, log, chat_template_));
  return plan;
}

absl::StatusOr<std::unique_ptr<ServedModel>> ModelFactory::Load(Plan plan) {
  const FileChangeWatch watch;
  ASSIGN_OR_RETURN(std::optional<ModelText> text,
                   LoadText(plan.flags, plan.path, chat_template_, server_.log));
  RETURN_IF_ERROR(watch.Check());
  if (device_.backend == nullptr) {
    // "auto" has chosen by now, and all models share one device.
    if (plan.flags.device == "auto")
      plan.flags.device = device_.why_not_gpu.empty() ? "cuda" : "cpu";
    ASSIGN_OR_RETURN(OpenedDevice again, OpenDevice(plan.flags));
    device_.backend = std::move(again.backend);
  }
  const ModelRegistry::Memory memory = server_.models.memory();
  plan.options.sharing.taken = memory.served;
  plan.options.sharing.retiring = memory.retired;
  if (const auto old = server_.models.Find(plan.name); old.ok()) {
    plan.options.sharing.replaced = (*old)->info().device_bytes;
  }
  const auto note = [this](const std::string& remark) { LogRow(server_.log, "Note", remark); };
  ASSIGN_OR_RETURN(std::unique_ptr<Model> model,
                   LoadModel(WithoutPadding(plan.flags, text), plan.path,
                             std::move(device_.backend), plan.options, note));
  auto served = std::make_unique<ServedModel>(std::move(plan.name), std::move(model),
                                              std::move(text), engine_options_);
  LogSummary(server_.log, flags_, *served, device_.why_not_gpu);
  return served;
}

}  // namespace bitsift
