// The table of sampling settings, against the places that cannot loop over it.
#include "server/sampling/settings.h"

#include <map>
#include <string>
#include <vector>

#include "absl/strings/str_split.h"
#include "base/files.h"
#include "bitsift/v1/inference.pb.h"
#include "server/api/native/messages.h"
#include "tests/testing.h"

namespace bitsift::api {
namespace {

using TypesByName = std::map<std::string, std::string>;

// Numbers of a request that the table does not hold, because they are no part of the draw.
TypesByName WithoutOtherNumbers(TypesByName types) {
  for (const char* name : {"max_tokens", "min_tokens", "priority", "seed", "thinking_budget",
                           "top_logprobs", "weight_bits"})
    types.erase(name);
  return types;
}

TypesByName TableTypes(const char* integer) {
  TypesByName types;
  for (const sampling::SettingInfo& setting : sampling::kSettings) {
    types[setting.name] = setting.is_integer() ? integer : "float";
  }
  return types;
}

TEST(SettingsTest, AreTheNumbersOfGenerateRequest) {
  const google::protobuf::Descriptor& request = *v1::GenerateRequest::descriptor();
  TypesByName types;
  for (int i = 0; i < request.field_count(); ++i) {
    const google::protobuf::FieldDescriptor& field = *request.field(i);
    const std::string type = field.cpp_type_name();
    if (field.is_repeated() || type == "string" || type == "message" || type == "bool") continue;
    types[field.name()] = field.has_optional_keyword() ? type : "not optional";
  }
  EXPECT_EQ(WithoutOtherNumbers(types), TableTypes("int32"));
}

TEST(SettingsTest, AreTheNumbersOfThePythonClient) {
  ASSERT_OK_AND_ASSIGN(const std::string source,
                       ReadFile(FixturePath("../../clients/python/bitsift/_types.py")));
  const size_t start = source.find("class Settings(");
  ASSERT_NE(start, std::string::npos);
  const std::string body = source.substr(start, source.find("\n\n\n", start) - start);
  TypesByName types;
  for (const absl::string_view line : absl::StrSplit(body, '\n')) {
    const std::vector<std::string> words =
        absl::StrSplit(line, absl::ByAnyChar(": "), absl::SkipEmpty());
    if (words.size() == 2 && (words[1] == "int" || words[1] == "float")) types[words[0]] = words[1];
  }
  EXPECT_EQ(WithoutOtherNumbers(types), TableTypes("int"));
}

TEST(SettingsTest, EachRowHasAMemberOfItsOwnThatIsOffWithinItsRange) {
  for (const sampling::SettingInfo& changed : sampling::kSettings) {
    EXPECT_OK(changed.Check(changed.Get({})));
    SamplingSettings settings;
    changed.Set(settings, 7);
    for (const sampling::SettingInfo& setting : sampling::kSettings) {
      EXPECT_EQ(setting.Get(settings), &setting == &changed ? 7 : setting.Get({})) << changed.name;
    }
  }
}

TEST(SettingsTest, OnlyThoseThatShapeTheDrawAllowTheSelectiveHead) {
  EXPECT_FALSE(sampling::NeedsAllLogits({}));
  EXPECT_FALSE(
      sampling::NeedsAllLogits({.temperature = 2, .top_k = 5, .top_p = 0.5, .min_p = 0.1F}));
  EXPECT_TRUE(sampling::NeedsAllLogits({.repetition_penalty = 1.1F}));
  EXPECT_TRUE(sampling::NeedsAllLogits({.presence_penalty = -1}));
  EXPECT_TRUE(sampling::NeedsAllLogits({.frequency_penalty = 1}));
}

TEST(SettingsTest, AMessageGivesOnlyThoseThatAreSet) {
  v1::GenerateRequest message;
  message.set_prompt("a");
  message.set_top_k(0);
  message.set_min_p(0.25);
  ASSERT_OK_AND_ASSIGN(const engine::Request request, ToRequest(message));
  EXPECT_EQ(request.sampling.values["top_k"], 0);
  EXPECT_EQ(request.sampling.values["min_p"], 0.25);
  EXPECT_EQ(request.sampling.values["top_p"], std::nullopt);
}

}  // namespace
}  // namespace bitsift::api
