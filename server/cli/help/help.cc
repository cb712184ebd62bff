#include "server/cli/help/help.h"

#include <algorithm>
#include <vector>

#include "absl/strings/str_split.h"
#include "server/cli/flags/flag_kinds.h"

namespace bitsift::cli {
namespace {

// A command's page has all of its own examples, and the program's page those that are `first`.
struct HelpExample {
  const char* arguments;
  bool first = false;
};

constexpr HelpExample kHelpExamples[] = {
    {"chat HuggingFaceTB/SmolLM2-135M-Instruct --quantize int8", true},
    {"chat --server 127.0.0.1:50051 --system 'Answer briefly.'"},
    {"serve HuggingFaceTB/SmolLM2-135M-Instruct --quantize int8", true},
    {"serve small=./small large=./large.gguf --http 0.0.0.0:8000 --api-keys-file keys.txt"},
    {"serve --config bitsift.toml"},
    {"generate 'Why is the sky blue?'", true},
    {"generate openai-community/gpt2 'Once upon a time' --max-tokens 32"},
    {"health --live"},
    {"models --json"},
    {"load my-model --name chat --quantize int4"},
    {"unload chat"},
    {"pull HuggingFaceTB/SmolLM2-135M-Instruct --quantize int8"},
    {"cache list"},
    {"cache remove HuggingFaceTB/SmolLM2-135M-Instruct"},
    {"inspect HuggingFaceTB/SmolLM2-135M-Instruct --quantize int4"},
    {"quantize ./my-model --calibration text.txt --output ./my-model-4bit"},
    {"bench HuggingFaceTB/SmolLM2-135M-Instruct --quantize int4 --streams 8"},
    {"eval ./my-model-4bit --text text.txt --baseline ./my-model"},
    {"loadtest --concurrency 16 --duration 30"},
    {"loadtest --url http://127.0.0.1:8080 --concurrency 8 --turns 3"},
    {"loadtest --sweep --target-ttft-ms 500 --html sweep.html"},
};

// The words of a text, but "(default: 8)" as one.
std::vector<std::string> UnbrokenWords(const std::string& text) {
  std::vector<std::string> words;
  for (const absl::string_view word : absl::StrSplit(text, ' ', absl::SkipEmpty())) {
    if (!words.empty() && words.back() == "(default:") {
      absl::StrAppend(&words.back(), " ", word);
    } else {
      words.emplace_back(word);
    }
  }
  return words;
}

// Rows of a term and its meaning, under titles, with all the meanings in one column.
class HelpSections {
 public:
  // Sections come in the order in which they are first named. An empty one is left out.
  void Open(const std::string& title) {
    if (std::ranges::count(titles_, title) == 0) titles_.push_back(title);
  }

  void Add(const std::string& title, const std::string& term, const std::string& meaning) {
    constexpr size_t kWidestTerm = 30;
    Open(title);
    rows_.push_back({title, term, meaning});
    if (term.size() <= kWidestTerm) column_ = std::max(column_, term.size() + 4);
  }

  std::string Format() const {
    std::string text;
    for (const std::string& title : titles_) {
      std::string rows;
      for (const Row& row : rows_) rows += row.title == title ? FormatRow(row) : "";
      if (!rows.empty()) absl::StrAppend(&text, "\n", title, ":\n", rows);
    }
    return text;
  }

 private:
  struct Row {
    std::string title;
    std::string term;
    std::string meaning;
  };

  std::string FormatRow(const Row& row) const {
    constexpr size_t kWidth = 100;
    std::string text;
    std::string line = "  " + row.term;
    bool has_room = line.size() + 2 <= column_;
    for (const std::string& word : UnbrokenWords(row.meaning)) {
      if (!has_room || line.size() + 1 + word.size() > kWidth) {
        absl::StrAppend(&text, line, "\n");
        line.clear();
        has_room = true;
      }
      line.resize(std::max(line.size() + 1, column_), ' ');
      absl::StrAppend(&line, word);
    }
    return absl::StrCat(text, line, "\n");
  }

  std::vector<std::string> titles_;
  std::vector<Row> rows_;
  size_t column_ = 0;
};

std::string UsageOf(const CLI::App& command) {
  std::string usage = command.get_parent() == nullptr ? "bitsift" : "bitsift " + PathOf(command);
  if (!command.get_subcommands({}).empty()) usage += " COMMAND";
  for (const CLI::Option* option : command.get_options()) {
    if (!option->get_positional()) continue;
    const std::string name = option->get_name() + (option->get_allow_extra_args() ? "..." : "");
    usage += option->get_required() ? " " + name : " [" + name + "]";
  }
  return usage + " [OPTIONS]";
}

std::string TermOf(const CLI::Option& option) {
  std::string term = option.get_snames().empty() ? "" : "-" + option.get_snames()[0] + ", ";
  term += option.get_name();
  if (option.nonpositional() && TakesValue(option)) term += " " + option.get_type_name();
  return term;
}

std::string MeaningOf(const CLI::Option& option) {
  std::string meaning = option.get_description();
  if (option.nonpositional() && option.get_required()) meaning += " (required)";
  if (TakesValue(option) && !option.get_default_str().empty())
    absl::StrAppend(&meaning, " (default: ", option.get_default_str(), ")");
  for (const CLI::Option* needed : option.get_needs()) {
    if (needed->nonpositional()) absl::StrAppend(&meaning, " (with ", needed->get_name(), ")");
  }
  return meaning;
}

std::string TablesOf(const CLI::App& command) {
  HelpSections sections;
  const bool is_program = command.get_parent() == nullptr;
  for (const CLI::App* below : command.get_subcommands({}))
    sections.Add(is_program ? below->get_group() : "Commands", below->get_name(),
                 below->get_description());
  sections.Open("Arguments");
  sections.Open(kMainGroup);
  std::vector<const CLI::Option*> general;
  for (const CLI::Option* option : command.get_options()) {
    if (option == command.get_help_ptr() || option->get_group() == kGeneralGroup) {
      general.insert(general.begin(), option);
    } else if (IsListed(*option)) {
      sections.Add(option->get_positional() ? "Arguments" : option->get_group(), TermOf(*option),
                   MeaningOf(*option));
    }
  }
  for (const CLI::Option* option : general)
    sections.Add(kGeneralGroup, TermOf(*option), MeaningOf(*option));
  return sections.Format();
}

std::string ExamplesOf(const CLI::App& command) {
  const std::string path = PathOf(command);
  std::string lines;
  for (const auto& [arguments, first] : kHelpExamples) {
    if (path.empty() ? first : absl::StrCat(arguments, " ").starts_with(path + " "))
      absl::StrAppend(&lines, "  bitsift ", arguments, "\n");
  }
  return lines.empty() ? "" : "\nExamples:\n" + lines;
}

}  // namespace

std::string HelpOf(const CLI::App& command) {
  const std::string footer = command.get_footer();
  return absl::StrCat(command.get_description(), "\n\nUsage: ", UsageOf(command), "\n",
                      TablesOf(command), ExamplesOf(command),
                      footer.empty() ? "" : "\n" + footer + "\n");
}

}  // namespace bitsift::cli
