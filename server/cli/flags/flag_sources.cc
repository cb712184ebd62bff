#include "server/cli/flags/flag_sources.h"

#include <algorithm>
#include <optional>
#include <set>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "server/cli/flags/config_file.h"
#include "server/cli/flags/flag_kinds.h"
#include "server/cli/flags/flag_variables.h"
#include "server/cli/flags/near_miss.h"
#include "server/cli/serve/served_models.h"

namespace bitsift::cli {
namespace {

[[noreturn]] void RefuseValue(const ConfigValue& value, const std::string& message) {
  throw CLI::ValidationError(value.place, message);
}

// The command of a table, or null.
const CLI::App* CommandOfTable(const CLI::App& any_command, const std::string& table) {
  for (const CLI::App* command : AllCommands(any_command)) {
    if (PathOf(*command, ".") == table) return command;
  }
  return nullptr;
}

std::set<std::string> FileKeysOf(const CLI::App& command) {
  std::set<std::string> keys = KeysOf(command);
  keys.erase("config");
  return keys;
}

// Checks the tables of all commands, so that a mistake shows on the day that it is made.
void CheckConfigKeys(const CLI::App& running, const ConfigTables& tables) {
  std::set<std::string> table_names;
  for (const CLI::App* command : AllCommands(running)) table_names.insert(PathOf(*command, "."));
  for (const auto& [name, table] : tables) {
    const CLI::App* command = name.empty() ? &running : CommandOfTable(running, name);
    if (command == nullptr) {
      RefuseValue(table.begin()->second, absl::StrFormat("the table [%s] is for no command%s", name,
                                                         DidYouMean(name, table_names)));
    }
    std::set<std::string> keys = FileKeysOf(*command);
    // Any command may be given its server's file.
    if (name.empty()) keys.merge(FileKeysOf(*CommandOfTable(running, "serve")));
    for (const auto& [key, value] : table) {
      if (keys.contains(key)) continue;
      RefuseValue(value, absl::StrFormat("%s has no key %s%s", PathOf(*command), key,
                                         DidYouMean(key, keys)));
    }
  }
}

// For a command that takes one model, where `model` may be written as `serve` takes it.
std::string OnlyModelIn(const ConfigValue& value) {
  if (value.texts.size() != 1) {
    RefuseValue(value, absl::StrFormat("model lists %d models, and this command takes one: name it "
                                       "on the command line",
                                       value.texts.size()));
  }
  return ToLoadOrder(value.texts[0]).path;
}

// What a flag would be given on the command line, once for each element.
std::vector<std::string> ArgumentsFor(const CLI::Option& option, const std::string& key,
                                      const ConfigValue& value) {
  const std::string type = option.get_type_name();
  const bool takes_several = option.get_multi_option_policy() == CLI::MultiOptionPolicy::TakeAll;
  const bool takes_one_model = key == "model" && !takes_several;
  switch (value.kind) {
    case ConfigValue::Kind::kText:
      if (takes_one_model) return {OnlyModelIn(value)};
      if (bool on = false;
          !TakesValue(option) && !value.place.empty() && !absl::SimpleAtob(value.texts[0], &on))
        RefuseValue(value, key + " takes true or false");
      break;
    case ConfigValue::Kind::kFraction:
      // The name 1.10 would become "1.1".
      if (type != "X" && type != "N") RefuseValue(value, key + " takes text in quotes");
      break;
    case ConfigValue::Kind::kBoolean:
      if (type == "on|off") return {value.texts[0] == "true" ? "on" : "off"};
      if (TakesValue(option)) RefuseValue(value, key + " takes a value, and not true or false");
      break;
    case ConfigValue::Kind::kList:
      if (type.ends_with(",...")) return {absl::StrJoin(value.texts, ",")};
      if (takes_one_model) return {OnlyModelIn(value)};
      if (!takes_several) RefuseValue(value, key + " takes one value, and not a list");
      break;
  }
  return value.texts;
}

// Gives values to a command's flags, from the strongest source to the weakest.
class FlagFiller {
 public:
  explicit FlagFiller(CLI::App& command) : command_(command) {}

  // A value with no place is a variable's.
  void Fill(const ConfigTable& source) {
    const std::vector<CLI::Option*> given =
        command_.get_options([](CLI::Option* option) { return !option->empty(); });
    for (CLI::Option* option : command_.get_options()) {
      const bool overruled = std::ranges::any_of(given, [option](CLI::Option* stronger) {
        return stronger == option || option->get_excludes().contains(stronger);
      });
      if (overruled || turned_off_.contains(option)) continue;
      const std::vector<std::string> keys = KeysOf(command_, *option);
      const auto key = std::ranges::find_if(keys, [&](auto& one) { return source.contains(one); });
      if (key != keys.end()) Set(*option, *key, source.at(*key));
    }
  }

 private:
  void Set(CLI::Option& option, const std::string& key, const ConfigValue& value) {
    const std::vector<std::string> arguments = ArgumentsFor(option, key, value);
    // CLI11 would count a switch that is off as given, in the rules on which flags go together.
    if (bool on = true; !TakesValue(option) && absl::SimpleAtob(arguments.at(0), &on) && !on) {
      turned_off_.insert(&option);
      return;
    }
    option.add_result(arguments);
    // CLI11 has done with variables by now, which leaves their field free for OriginOf.
    option.envname(value.place.empty() ? VariableFor(key) + " is set"
                                       : absl::StrCat(value.place, " sets ", key));
  }

  CLI::App& command_;
  std::set<const CLI::Option*> turned_off_;
};

// Whether the command will get a --url, which a stronger --server overrules.
bool CallsOtherServer(const CLI::App& command, const std::vector<ConfigTable>& sources) {
  if (command.get_option_no_throw("--url") == nullptr) return false;
  if (command.count("--url") + command.count("--server") > 0) return command.count("--url") > 0;
  const auto strongest = std::ranges::find_if(sources, [](const ConfigTable& source) {
    return source.contains("url") || source.contains("server");
  });
  return strongest != sources.end() && strongest->contains("url");
}

// The variables, and then the parts of the file that are for this command.
std::vector<ConfigTable> SourcesFor(const CLI::App& command, ConfigTables file) {
  ConfigTable variables;
  for (const std::string& key : FileKeysOf(command)) {
    if (const auto value = ValueOfVariable(key)) variables[key] = {.texts = {*value}};
  }
  ConfigTable& top = file[""];
  const ConfigTable& own = file[PathOf(command, ".")];
  ConfigTable& server = file["serve"];
  // These two prepare for what `serve` will do.
  if (command.get_name() == "inspect" || command.get_name() == "pull")
    return {variables, own, server, top};
  if (command.get_option_no_throw("--server") == nullptr) return {variables, own, top};

  // A client must call its server, and not load a second copy of that server's model.
  const std::set<std::string> of_serve = FileKeysOf(*CommandOfTable(command, "serve"));
  variables.erase("model");
  if (std::ranges::all_of(top, [&](auto& entry) { return of_serve.contains(entry.first); }))
    top.erase("model");
  // `health` needs all that the server knows of its ports, and other clients only the address.
  if (command.get_name() != "health")
    std::erase_if(server, [](const auto& entry) { return entry.first != "grpc"; });
  // Neither one's own server nor another may be sent the other's key.
  if (CallsOtherServer(command, {variables, own, top})) {
    variables.erase("api-key");
    top.erase("api-key");
    return {variables, own, top};
  }
  std::vector<ConfigTable> sources = {variables, own, server, top};
  for (ConfigTable& source : sources) source.erase("url-api-key");
  return sources;
}

ConfigTables ReadConfigOf(const CLI::App& command, const CLI::Option& flag) {
  const bool typed = std::ranges::count(command.parse_order(), &flag) > 0;
  const std::optional<std::string> path = typed ? flag.results().back() : ValueOfVariable("config");
  const char* source = typed ? "--config" : "BITSIFT_CONFIG";
  if (!path) return {};
  if (path->empty()) throw CLI::ValidationError(source, "expected a value, got an empty one");
  const absl::StatusOr<ConfigTables> tables = ReadConfigFile(*path);
  if (!tables.ok()) throw CLI::ValidationError(source, std::string(tables.status().message()));
  CheckConfigKeys(command, *tables);
  return *tables;
}

// In `[MODEL] PROMPT`, CLI11 gives a lone argument to MODEL.
void FillRequiredArgumentFirst(CLI::App& command) {
  const std::vector<CLI::Option*> arguments =
      command.get_options([](CLI::Option* option) { return option->get_positional(); });
  if (arguments.size() != 2 || arguments[0]->get_required() || !arguments[1]->empty()) return;
  arguments[1]->add_result(arguments[0]->results());
  arguments[0]->clear();
}

// With no MODEL, `chat` has no use for BITSIFT_QUANTIZE.
void DropWhatLacksItsArgument(CLI::App& command) {
  const auto is_missing = [](CLI::Option* needed) {
    return needed->get_positional() && needed->empty();
  };
  for (CLI::Option* option : command.get_options()) {
    if (!OriginOf(*option).empty() && std::ranges::any_of(option->get_needs(), is_missing))
      option->envname("")->clear();
  }
}

bool AsksForHelp(const CLI::App* command) {
  return command != nullptr && (command->count("--help") > 0 || AsksForHelp(command->get_parent()));
}

}  // namespace

void AddConfigFlag(CLI::App& command) {
  const auto fill = [&command](const CLI::results_t& /*paths*/) {
    // CLI11 also runs it for the commands that were not named.
    if (!command.parsed()) return true;
    if (AsksForHelp(&command)) throw CLI::CallForHelp();
    RefuseMisspeltVariables(command);
    FillRequiredArgumentFirst(command);
    const ConfigTables file = ReadConfigOf(command, *command.get_option("--config"));
    FlagFiller filler(command);
    for (const ConfigTable& source : SourcesFor(command, file)) filler.Fill(source);
    DropWhatLacksItsArgument(command);
    return true;
  };
  command.add_option("--config", CLI::callback_t(fill), "Read flags from this TOML file")
      ->type_name("FILE")
      ->group(kGeneralGroup)
      ->force_callback();
}

std::string OriginOf(const CLI::Option& option) { return option.get_envname(); }

}  // namespace bitsift::cli
