#include "server/cli/help/completion.h"

#include <map>

#include "absl/strings/str_split.h"
#include "server/cli/flags/flag_kinds.h"

namespace bitsift::cli {
namespace {

constexpr const char* kBashScript = R"script(_bitsift() {
  local lines
  mapfile -t lines < <("${1/#\~/$HOME}" __complete "${COMP_WORDS[@]:1:COMP_CWORD-1}" "$2" 2>/dev/null)
  lines=("${lines[@]%%$'\t'*}")
  COMPREPLY=("${lines[@]:1}")
  case ${lines[0]-} in
    files) compopt -o default ;;
    folders) compopt -o dirnames ;;
  esac
}
complete -F _bitsift bitsift
)script";

constexpr const char* kZshScript = R"script(#compdef bitsift
_bitsift() {
  local -a lines found
  lines=(${(f)"$(${~words[1]} __complete "${(@Q)words[2,CURRENT-1]}" "$PREFIX" 2>/dev/null)"})
  found=(${${lines[2,-1]//:/\\:}//$'\t'/:})
  compset -P '--[^=]#='
  case $lines[1] in
    files) _files ;;
    folders) _files -/ ;;
    *) _describe bitsift found ;;
  esac
}
if [[ $funcstack[1] == _bitsift ]]; then
  _bitsift "$@"
else
  compdef _bitsift bitsift
fi
)script";

constexpr const char* kFishScript = R"script(function __bitsift_ask
    set -l words (commandline -opc)
    set -l current (commandline -ct)
    set -l program (string replace -r -- '^~' $HOME $words[1])
    $program __complete $words[2..] "$current" 2>/dev/null
end
function __bitsift_words
    set -l flag (string match -r -- '^--[^=]*=' (commandline -ct))
    string join \n -- "$flag"(__bitsift_ask)[2..]
end
complete -c bitsift -f -a '(__bitsift_words)'
complete -c bitsift -F -n 'contains -- (__bitsift_ask)[1] files folders'
)script";

absl::StatusOr<const char*> ScriptOfShell(const std::string& shell) {
  if (shell == "bash") return kBashScript;
  if (shell == "zsh") return kZshScript;
  if (shell == "fish") return kFishScript;
  return Invalid("expected bash, zsh or fish, got \"%s\"", shell);
}

struct Completions {
  const char* kind = "words";
  std::map<std::string, std::string> meanings;  // by word
};

bool Accepts(CLI::Option& option, const std::string& value) {
  try {
    option.clear();
    option.add_result(value)->run_callback();
    return true;
  } catch (const CLI::ParseError&) {
    return false;
  }
}

// A flag's choices are the words of its help that it accepts, so they need no list of their own.
Completions ValuesOf(CLI::Option& option) {
  const std::string type = option.get_positional() ? option.get_name() : option.get_type_name();
  if (type == "FILE" || type == "MODEL" || type == "PATH") return {.kind = "files"};
  if (type == "DIR") return {.kind = "folders"};
  if (type == "N" || type == "X") return {};
  // What takes any text has choices only if its type lists them, as in "on|off".
  std::string help = type.find('|') == std::string::npos ? "" : type;
  if (!Accepts(option, "anything")) absl::StrAppend(&help, " ", option.get_description());
  Completions found;
  for (const absl::string_view word : absl::StrSplit(help, absl::ByAnyChar(" ,;|()"))) {
    // A shell would expand "*".
    if (!word.empty() && word != "*" && Accepts(option, std::string(word)))
      found.meanings.emplace(word, "");
  }
  return found;
}

Completions FlagsOf(const CLI::App& command) {
  Completions found;
  for (const CLI::Option* option : command.get_options()) {
    if (option->nonpositional() && IsListed(*option))
      found.meanings[option->get_name()] = option->get_description();
  }
  return found;
}

Completions ArgumentsOf(CLI::App& command) {
  Completions found;
  for (const CLI::App* below : command.get_subcommands({}))
    found.meanings[below->get_name()] = below->get_description();
  if (!found.meanings.empty()) return found;
  for (CLI::Option* option : command.get_options()) {
    if (option->get_positional()) return ValuesOf(*option);
  }
  return FlagsOf(command);
}

// The flag that `word` names, if a value must follow it.
CLI::Option* FlagBeforeValue(CLI::App& command, const std::string& word) {
  CLI::Option* option = word.starts_with("--") ? command.get_option_no_throw(word) : nullptr;
  return option != nullptr && TakesValue(*option) ? option : nullptr;
}

}  // namespace

void AddCompletionCommand(CLI::App& app, Command& chosen) {
  // With no --config, so that no variable or file can fail a shell's start.
  CLI::App& command =
      *app.add_subcommand("completion", "Print a shell's script for Tab completion");
  const auto script = std::make_shared<const char*>();
  AddParsed(command, "SHELL", *script, ScriptOfShell, "bash, zsh or fish")->required();
  command.footer(
      "Add the line for your shell to its start-up file:\n"
      "  source <(bitsift completion bash)   # ~/.bashrc\n"
      "  source <(bitsift completion zsh)    # ~/.zshrc, after compinit\n"
      "  bitsift completion fish | source    # ~/.config/fish/config.fish");
  command.callback([&chosen, script] { chosen = PrintingCommand(*script); });
}

std::string Complete(CLI::App& app, std::span<const std::string> words) {
  if (words.empty()) return "";
  CLI::App* command = &app;
  CLI::Option* flag = nullptr;  // whose value is next
  for (const std::string& word : words.first(words.size() - 1)) {
    // Bash makes three words of --flag=value.
    if (word == "=") continue;
    if (std::exchange(flag, nullptr) != nullptr) continue;
    flag = FlagBeforeValue(*command, word);
    for (CLI::App* below : command->get_subcommands({})) {
      if (below->get_name() == word) command = below;
    }
  }
  std::string start = words.back();
  if (const size_t equals = start.find('='); flag == nullptr && equals != std::string::npos) {
    flag = FlagBeforeValue(*command, start.substr(0, equals));
    if (flag != nullptr) start.erase(0, equals + 1);
  }

  const Completions found = flag != nullptr          ? ValuesOf(*flag)
                            : start.starts_with('-') ? FlagsOf(*command)
                                                     : ArgumentsOf(*command);
  std::string answer = absl::StrCat(found.kind, "\n");
  for (const auto& [word, meaning] : found.meanings) {
    if (word.starts_with(start))
      absl::StrAppend(&answer, word, meaning.empty() ? "" : "\t", meaning, "\n");
  }
  return answer;
}

}  // namespace bitsift::cli
