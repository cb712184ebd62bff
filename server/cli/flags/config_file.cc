// CLI11's own reader is not TOML's: it ends "ab#cd" at the "#", and knows no escapes.
#include "server/cli/flags/config_file.h"

#define TOML_ENABLE_FORMATTERS 0
#include <toml++/toml.h>

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "base/utf8.h"

namespace bitsift::cli {
namespace {

// toml++ recurses on the parts of a dotted key, so a longer file could overflow the stack.
constexpr size_t kMaxConfigBytes = size_t{32} << 10;
constexpr int kMaxTableDepth = 8;

absl::StatusOr<ConfigValue> ToConfigValue(const toml::node& node) {
  using Kind = ConfigValue::Kind;
  if (const auto* text = node.as_string()) {
    if (text->get().find('\0') != std::string::npos) return Invalid("expected no NUL character");
    return ConfigValue{.texts = {text->get()}};
  }
  if (const auto* whole = node.as_integer()) return ConfigValue{.texts = {absl::StrCat(**whole)}};
  if (const auto* real = node.as_floating_point())
    return ConfigValue{.kind = Kind::kFraction, .texts = {absl::StrFormat("%.15g", **real)}};
  if (const auto* truth = node.as_boolean())
    return ConfigValue{.kind = Kind::kBoolean, .texts = {**truth ? "true" : "false"}};
  if (!node.is_array()) return Invalid("expected text in quotes, a number, true, false or a list");
  ConfigValue list = {.kind = Kind::kList};
  for (const toml::node& element : *node.as_array()) {
    if (!element.is_string() && !element.is_integer())
      return Invalid("expected a list of texts in quotes, or of whole numbers");
    ASSIGN_OR_RETURN(const ConfigValue value, ToConfigValue(element));
    list.texts.push_back(value.texts[0]);
  }
  return list;
}

absl::Status AddConfigTable(const std::string& path, const std::string& name,
                            const toml::table& table, ConfigTables& tables) {
  for (const auto& [spelling, node] : table) {
    std::string key(spelling.str());
    std::ranges::replace(key, '_', '-');
    const std::string place = absl::StrCat(path, ":", node.source().begin.line);
    if (node.is_table()) {
      if (std::ranges::count(name, '.') >= kMaxTableDepth)
        return Invalid("%s: the table [%s] has more tables in it", place, name);
      const std::string inner = name.empty() ? key : absl::StrCat(name, ".", key);
      RETURN_IF_ERROR(AddConfigTable(path, inner, *node.as_table(), tables));
      continue;
    }
    absl::StatusOr<ConfigValue> value = ToConfigValue(node);
    RETURN_IF_ERROR(WithContext(value.status(), absl::StrCat(place, ": ", key)));
    value->place = place;
    if (!tables[name].emplace(key, *std::move(value)).second)
      return Invalid("%s: %s is there twice", place, key);
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<ConfigTables> ReadConfigFile(const std::string& path) {
  ASSIGN_OR_RETURN(const std::string text, ReadTextFile(path));
  if (text.size() > kMaxConfigBytes)
    return Invalid("%s: expected at most %d KiB", path, kMaxConfigBytes >> 10);
  try {
    ConfigTables tables;
    RETURN_IF_ERROR(AddConfigTable(path, "", toml::parse(text), tables));
    return tables;
  } catch (const toml::parse_error& error) {
    return Invalid("%s:%d: expected TOML, such as quantize = \"int8\", with text in quotes. %s",
                   path, error.source().begin.line, error.description());
  }
}

}  // namespace bitsift::cli
