#include "server/cli/serve/served_models.h"

#include <algorithm>
#include <filesystem>
#include <string>
#include <utility>

#include "base/status.h"
#include "server/cli/serve/serve_report.h"

namespace bitsift::cli {
namespace {

std::string DefaultName(const std::string& model) {
  std::error_code error;
  const std::filesystem::path path = model;
  if (is_regular_file(path, error)) return path.filename();
  if (!is_directory(path, error)) return model;
  // The empty last part makes "a/b", "a/b/" and "a/b/." end alike.
  return (absolute(path, error) / "").lexically_normal().parent_path().filename();
}

}  // namespace

serving::LoadOrder ToLoadOrder(const std::string& argument) {
  std::error_code error;
  const size_t equals = argument.find('=');
  if (equals == std::string::npos || equals == 0 || std::filesystem::exists(argument, error)) {
    return {.path = argument, .name = DefaultName(argument)};
  }
  return {.path = argument.substr(equals + 1), .name = argument.substr(0, equals)};
}

absl::StatusOr<std::vector<serving::LoadOrder>> ToLoadOrders(const ServeFlags& flags) {
  std::vector<serving::LoadOrder> orders;
  for (const std::string& argument : flags.models) {
    serving::LoadOrder order = ToLoadOrder(argument);
    if (!flags.name.empty()) order.name = flags.name;
    if (std::ranges::count(orders, order.name, &serving::LoadOrder::name) > 0) {
      return Invalid("two models would be named \"%s\": give each as NAME=MODEL", order.name);
    }
    orders.push_back(std::move(order));
  }
  return orders;
}

serving::LoaderOptions ToLoaderOptions(const ServeFlags& flags,
                                       std::function<void(const absl::Status&)> on_fault) {
  return {.settings = flags.model,
          .model = {.context = flags.context,
                    .max_batch = flags.max_batch,
                    .kv_cache_bytes = int64_t{flags.kv_cache_mb} << 20,
                    .memory_fraction = flags.memory_fraction,
                    .sharing = {.may_be_replaced = !flags.admin_folder.empty()},
                    .step_timeout = absl::Seconds(flags.step_timeout_seconds)},
          .engine = {.max_queue = flags.max_queue,
                     .max_unread_bytes = static_cast<size_t>(flags.max_unread_kb) << 10,
                     .send_interval = absl::Milliseconds(flags.stream_interval_ms),
                     .speculation = serving::SpeculationOf(flags.model),
                     .on_failure = std::move(on_fault)},
          .chat_template = flags.chat_template};
}

serving::LoaderLog LogOfLoader(const ServeFlags& flags, serving::ServerState& server) {
  const serving::NoteTaker warn = std::bind_front(LogWarning, std::ref(server.log));
  return {
      .hub = {.commit = std::bind_front(LogRow, std::ref(server.log), "Commit"), .warning = warn},
      .note = std::bind_front(LogRow, std::ref(server.log), "Note"),
      .warning = warn,
      .loaded = [&flags, &server](const serving::ServedModel& model,
                                  const std::string& why_not_gpu) {
        LogSummary(server.log, flags, model, why_not_gpu);
        // The next model's progress bar would otherwise break into the summary.
        if (server.health.phase() == serving::Health::Phase::kStarting) server.log.Flush();
      }};
}

}  // namespace bitsift::cli
