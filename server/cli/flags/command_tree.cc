#include "server/cli/flags/command_tree.h"

#include "server/cli/flags/flag_kinds.h"

namespace bitsift::cli {

std::string PathOf(const CLI::App& command, const char* separator) {
  if (command.get_parent() == nullptr) return "";
  const std::string above = PathOf(*command.get_parent(), separator);
  return absl::StrCat(above, above.empty() ? "" : separator, command.get_name());
}

std::vector<const CLI::App*> AllCommands(const CLI::App& command) {
  if (command.get_parent() != nullptr) return AllCommands(*command.get_parent());
  std::vector<const CLI::App*> commands = command.get_subcommands({});
  for (size_t i = 0; i < commands.size(); ++i) {
    for (const CLI::App* below : commands[i]->get_subcommands({})) commands.push_back(below);
  }
  return commands;
}

bool IsListed(const CLI::Option& option) { return !option.get_group().empty(); }

bool TakesValue(const CLI::Option& option) { return option.get_expected_min() > 0; }

// The exceptions keep a client that has its server's variables from misreading them.
std::vector<std::string> KeysOf(const CLI::App& command, const CLI::Option& option) {
  const std::string& verb = command.get_name();
  const std::string& name = option.get_single_name();
  if (name == "MODEL") return {"model"};
  if (option.get_positional() || name == "help") return {};
  if (name == "model") return {"model-name"};
  if (verb == "load" && name == "name") return {"load-name"};
  if ((verb == "load" || verb == "unload") && name == "api-key") return {"admin-key", "api-key"};
  if (verb == "loadtest" && name == "api-key") return {"url-api-key", "api-key"};
  return {name};
}

std::set<std::string> KeysOf(const CLI::App& command) {
  std::set<std::string> keys;
  for (const CLI::Option* option : command.get_options()) {
    for (const std::string& key : KeysOf(command, *option)) keys.insert(key);
  }
  return keys;
}

}  // namespace bitsift::cli
