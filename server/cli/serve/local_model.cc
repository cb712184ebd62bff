#include "server/cli/serve/local_model.h"

#include <grpcpp/impl/service_type.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include <cstdio>
#include <cstdlib>
#include <memory>
#include <vector>

#include "base/status.h"
#include "server/api/native/inference_service.h"
#include "server/cli/progress_display.h"
#include "server/cli/report.h"
#include "server/cli/serve/served_models.h"

namespace bitsift::cli {
namespace {

// A device that hangs would keep the engine from stopping, and there is no other user to drain.
void ExitOnFault(const absl::Status& fault) {
  std::fflush(stdout);
  absl::FPrintF(stderr, "\n%s", FormatError(std::string(fault.message())));
  std::_Exit(1);
}

serving::LoaderLog PrintedLoaderLog() {
  return {.hub = PrintedHubLog(),
          .note = PrintNote,
          .warning = [](const std::string& warning) { PrintRow(stderr, "Warning", warning); },
          .loaded =
              [](const serving::ServedModel& model, const std::string& /*why_not_gpu*/) {
                PrintRow(stderr, "Model", DescribeModel(model.info()));
                PrintRow(stderr, "Device", DescribeDevice(model.info().device));
              }};
}

}  // namespace

absl::Status WithLocalModel(const std::string& model, ServeFlags flags,
                            absl::FunctionRef<absl::Status(const Client&)> use) {
  flags.models = {model};
  flags.max_batch = 1;
  // The client prints the errors of its own requests.
  Log log({.level = LogLevel::kError});
  serving::ServerState state(log);
  serving::ModelLoader loader(state.models, ToLoaderOptions(flags, ExitOnFault),
                              PrintedLoaderLog());
  ASSIGN_OR_RETURN(const std::vector<serving::LoadOrder> orders, ToLoadOrders(flags));
  RETURN_IF_ERROR(loader.LoadFirstModels(orders, ProgressDisplay().AsProgress()));
  state.health.SetHasModels(true);
  state.health.Advance(serving::Health::Phase::kServing);

  const std::unique_ptr<grpc::Service> service = api::MakeInferenceService(state);
  grpc::ServerBuilder builder;
  builder.SetMaxReceiveMessageSize(-1);
  const std::unique_ptr<grpc::Server> server =
      builder.RegisterService(service.get()).BuildAndStart();
  if (server == nullptr) return absl::InternalError("gRPC did not start");
  const absl::Status status = use(Client(server->InProcessChannel({}), /*retries=*/0));
  server->Shutdown();
  return status;
}

}  // namespace bitsift::cli
