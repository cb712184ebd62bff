#include "server/api/json/request_fields.h"

#include <map>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/files.h"
#include "tests/testing.h"

namespace bitsift::api {
namespace {

// In the words of the manual.
std::string TreatmentOf(const FieldRule& rule) {
  if (rule.treatment == FieldRule::Treatment::kLabel) return "Label";
  if (rule.idle_values.empty()) return "Always refused";
  const auto show = [](std::string* text, const OrderedJson& one) {
    *text += "`" + one.dump() + "`";
  };
  const std::string idle = absl::StrJoin(OrderedJson::parse(rule.idle_values), " or ", show);
  if (rule.treatment == FieldRule::Treatment::kRefused) {
    const std::string refused = rule.applies != nullptr ? "Refused where it applies" : "Refused";
    return idle.empty() ? refused : refused + ", except as " + idle;
  }
  if (rule.apis == FieldRule::kEveryApi) return "Followed";
  std::vector<std::string> apis;
  for (const auto& [api, name] : {std::pair(JsonApi::kCompletions, "completions"),
                                  {JsonApi::kChat, "chats"},
                                  {JsonApi::kKserve, "KServe"}}) {
    if ((rule.apis >> static_cast<int>(api) & 1) != 0) apis.emplace_back(name);
  }
  return "Followed in " + absl::StrJoin(apis, " and ") +
         (idle.empty() ? "" : "; elsewhere only " + idle);
}

TEST(RequestFields, AreThoseOfTheManual) {
  std::map<std::string, std::string> in_code;
  for (const FieldRule& rule : FieldRules()) {
    for (const absl::string_view name : absl::StrSplit(std::string(rule.names), ' ')) {
      EXPECT_TRUE(in_code.emplace(name, TreatmentOf(rule)).second) << name << " has two rules";
    }
  }
  ASSERT_OK_AND_ASSIGN(const std::string page,
                       ReadFile(FixturePath("../../docs/users/request-fields.md")));
  for (const absl::string_view line : absl::StrSplit(page, '\n')) {
    if (!absl::StartsWith(line, "| `")) continue;
    const std::vector<std::string> cells = absl::StrSplit(line.substr(2), " | ");
    for (const absl::string_view name :
         absl::StrSplit(cells.at(0), absl::ByAnyChar("`, "), absl::SkipEmpty())) {
      EXPECT_EQ(in_code[std::string(name)], cells.at(1)) << name;
      in_code.erase(std::string(name));
    }
  }
  EXPECT_THAT(in_code, testing::IsEmpty()) << "The manual lacks these.";
}

}  // namespace
}  // namespace bitsift::api
