#include "server/quantize/recipe.h"

#include <fnmatch.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <set>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "base/status.h"

namespace bitsift::quantizer {
namespace {

constexpr std::array kStageNames = {
    std::pair{"rotate", &Stages::rotate}, std::pair{"distill", &Stages::distill},
    std::pair{"smoothquant", &Stages::smooth}, std::pair{"awq", &Stages::awq},
    std::pair{"gptq", &Stages::gptq}};

constexpr std::array<std::pair<const char*, Method>, 6> kNamedMethods = {{
    {"default",
     {.stages = {.rotate = true, .distill = true, .gptq = true, .optional = true},
      .bits_per_weight = 4.25}},
    {"none", {}},
    {"fp8", {.format = QuantFormat{Codec::kFp8, kWholeRow}}},
    {"int8_sq", {{.smooth = true}, QuantFormat{Codec::kInt8, kWholeRow}}},
    {"int4_awq", {{.awq = true}, QuantFormat{Codec::kInt4, 128}}},
    {"w4a8_awq", {{.smooth = true, .awq = true}, QuantFormat{Codec::kInt4, 128}}},
}};

Json NameOrNull(const std::optional<QuantFormat>& format) {
  return format ? Json(FormatName(*format)) : Json();
}

}  // namespace

absl::StatusOr<Method> ParseMethod(const std::string& text) {
  for (const auto& [name, method] : kNamedMethods) {
    if (text == name) return method;
  }
  Method method{.format = QuantFormat{Codec::kInt4, InfoOf(Codec::kInt4).default_group_size}};
  for (const absl::string_view word : absl::StrSplit(text, absl::ByAnyChar(",+"))) {
    const absl::string_view name = absl::StripAsciiWhitespace(word);
    const auto* stage =
        std::ranges::find_if(kStageNames, [&](const auto& known) { return name == known.first; });
    if (stage != kStageNames.end()) {
      method.stages.*stage->second = true;
    } else if (name != "round") {
      return Invalid(
          "unknown stage \"%s\": expected round, gptq, awq, smoothquant, rotate and distill, with "
          "commas between them, or one of default, none, fp8, int8_sq, int4_awq and w4a8_awq",
          name);
    }
  }
  return method;
}

absl::StatusOr<QuantFormat> ParseFormatFor(Container container, const std::string& text) {
  return ParseFormat(container != Container::kNative && text == "fp8" ? "fp8row" : text);
}

bool Rule::Matches(const std::string& tensor) const {
  return fnmatch(("*." + pattern + ".*").c_str(), ("." + tensor + ".").c_str(), 0) == 0;
}

absl::StatusOr<Rule> ParseRule(const std::string& text, Container container) {
  const size_t equals = text.rfind('=');
  const bool printable = std::ranges::all_of(text, absl::ascii_isgraph);
  if (equals == std::string::npos || equals == 0 || !printable) {
    return Invalid("expected PATTERN=FORMAT or PATTERN=keep, with no spaces, got \"%s\"", text);
  }
  Rule rule{.pattern = text.substr(0, equals)};
  if (const std::string format = text.substr(equals + 1); format != "keep") {
    ASSIGN_OR_RETURN(rule.format, ParseFormatFor(container, format));
  }
  return rule;
}

absl::StatusOr<KeptLayers> ParseKeptLayers(const std::string& text) {
  constexpr int kMostLayers = 1 << 16;
  absl::Status mistake =
      Invalid("expected a count, or a list from 0 such as 0-4,7,9, got \"%s\"", text);
  if (int count = 0; absl::SimpleAtoi(text, &count)) {
    if (count < 1) return mistake;
    return KeptLayers{.count = count};
  }
  std::set<int> layers;
  for (const absl::string_view item : absl::StrSplit(text, ',', absl::SkipWhitespace())) {
    const std::vector<absl::string_view> ends = absl::StrSplit(item, '-');
    int first = 0;
    int last = 0;
    if (ends.size() > 2 || !absl::SimpleAtoi(ends.front(), &first) ||
        !absl::SimpleAtoi(ends.back(), &last) || last < first || last > kMostLayers)
      return mistake;
    for (int layer = first; layer <= last; ++layer) layers.insert(layer);
  }
  if (layers.empty()) return mistake;
  return KeptLayers{static_cast<int>(layers.size()), {layers.begin(), layers.end()}};
}

bool Recipe::needs_text() const {
  return stages.needs_text() || bits_per_weight || pruned_share > 0 ||
         (layers.count > 0 && layers.list.empty());
}

Json Recipe::ToJson() const {
  Json names = Json::array();
  for (const auto& [name, stage] : kStageNames) {
    if (stages.*stage) names.push_back(name);
  }
  Json written_rules = Json::array();
  for (const Rule& rule : rules)
    written_rules.push_back(rule.pattern + "=" + (rule.format ? FormatName(*rule.format) : "keep"));
  return {{"stages", names},
          {"format", NameOrNull(format)},
          {"bits_per_weight", bits_per_weight ? Json(*bits_per_weight) : Json()},
          {"budget_is_binding", bits_per_weight && budget_is_binding},
          {"embedding_format", NameOrNull(embedding_format)},
          {"head_format", NameOrNull(head_format)},
          {"router_format", NameOrNull(router_format)},
          {"rules", written_rules},
          {"keep_layers", layers.count == 0     ? Json()
                          : layers.list.empty() ? Json(layers.count)
                                                : Json(layers.list)},
          {"prune", pruned_share},
          {"damping", damping},
          {"seed", seed},
          {"export", container == Container::kNative ? Json() : Json("compressed-tensors")}};
}

}  // namespace bitsift::quantizer
