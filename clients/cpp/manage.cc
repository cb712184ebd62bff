// `models`, `load` and `unload`.
#include <algorithm>

#include "base/status.h"
#include "base/utf8.h"
#include "clients/cpp/commands.h"
#include "clients/cpp/connect.h"
#include "clients/cpp/replies.h"

namespace bitsift {
namespace {

absl::Status ExplainAdmin(const absl::Status& status, const std::string& server,
                          const AccessFlags& access) {
  // gRPC's own answer for a service that is not there has no message.
  if (absl::IsUnimplemented(status) && status.message().empty()) {
    return absl::UnimplementedError(server +
                                    " has no admin service; start it with --admin-dir DIR");
  }
  return Explain(status, server, access);
}

void PrintModels(const v1::ListModelsResponse& list) {
  int width = 4;
  int format_width = 10;
  for (const v1::Model& model : list.models()) {
    width = std::max<int>(width, model.name().size());
    format_width = std::max<int>(format_width, model.format().size());
  }
  absl::PrintF("%-*s  %-12s  %-*s  %-9s  %7s  %s\n", width, "name", "architecture", format_width,
               "format", "device", "context", "chat");
  for (const v1::Model& model : list.models()) {
    const std::string row =
        absl::StrFormat("%-*s  %-12s  %-*s  %-9s  %7d  %s", width, model.name(),
                        model.architecture(), format_width, model.format(), model.device(),
                        model.context_length(), model.has_chat_template() ? "yes" : "no");
    absl::PrintF("%s\n", Printable(row));
  }
}

}  // namespace

absl::Status RunModels(const ModelsFlags& flags) {
  ASSIGN_OR_RETURN(const Client client, Connect(flags.server, flags.access));
  ASSIGN_OR_RETURN(const v1::ListModelsResponse list,
                   ListModels(client, flags.server, flags.access));
  if (flags.json) return PrintMessageAsJson(list);
  PrintModels(list);
  return absl::OkStatus();
}

absl::Status RunLoad(const LoadFlags& flags) {
  RETURN_IF_ERROR(CheckUtf8("PATH", flags.path));
  RETURN_IF_ERROR(CheckUtf8("--name", flags.name));
  RETURN_IF_ERROR(CheckUtf8("--quantize", flags.quantize.value_or("")));
  v1::LoadModelRequest request;
  request.set_path(flags.path);
  request.set_name(flags.name);
  if (flags.quantize) request.set_quantize(*flags.quantize);
  if (flags.context) request.set_context(*flags.context);
  if (flags.kv_cache_mb) request.set_kv_cache_mb(*flags.kv_cache_mb);

  ASSIGN_OR_RETURN(const Client client, Connect(flags.server, flags.access));
  const absl::StatusOr<v1::LoadModelResponse> loaded = client.LoadModel(request);
  RETURN_IF_ERROR(ExplainAdmin(loaded.status(), flags.server, flags.access));
  if (flags.json) return PrintMessageAsJson(*loaded);
  const v1::Model& model = loaded->model();
  const std::string line = absl::StrFormat(
      "%s %s: %s, %s, on %s, with a context of %d", loaded->replaced() ? "Replaced" : "Loaded",
      model.name(), model.architecture(), model.format(), model.device(), model.context_length());
  absl::PrintF("%s\n", Printable(line));
  return absl::OkStatus();
}

absl::Status RunUnload(const UnloadFlags& flags) {
  RETURN_IF_ERROR(CheckUtf8("NAME", flags.name));
  v1::UnloadModelRequest request;
  request.set_name(flags.name);
  ASSIGN_OR_RETURN(const Client client, Connect(flags.server, flags.access));
  RETURN_IF_ERROR(ExplainAdmin(client.UnloadModel(request).status(), flags.server, flags.access));
  absl::PrintF("Unloaded %s\n", Printable(flags.name));
  return absl::OkStatus();
}

}  // namespace bitsift
