#include "server/cli/commands.h"
#include "server/cli/flags/model_flags.h"

namespace bitsift::cli {
namespace {

void AddInspectFlags(CLI::App& app, InspectFlags& flags) {
  AddModelFlags(app, flags.model);
  AddJsonFlag(app, flags.json);
}

}  // namespace

void AddModelCommands(CLI::App& app, Command& chosen) {
  AddCommand(app, chosen, "inspect", "List a model's tensors and their formats", AddInspectFlags,
             RunInspect);
}

}  // namespace bitsift::cli
