#include "base/json.h"

#include <nlohmann/json.hpp>

#include "tests/testing.h"

namespace bitsift {
namespace {

TEST(Json, ReadsAFileSavedOnWindows) {
  const TempFolder folder;
  const auto path = folder.Write("config.json", "\xEF\xBB\xBF{\r\n  \"layers\": 3\r\n}\r\n");
  ASSERT_OK_AND_ASSIGN(const Json config, ReadJsonObject(path));
  EXPECT_EQ(GetMember<int64_t>(config, "layers").value(), 3);
}

TEST(Json, ErrorsNameTheFileAndTheLine) {
  const TempFolder folder;
  const auto path = folder.Write("config.json", "{\n\"layers\": }");
  EXPECT_THAT(ReadJsonObject(path).status(), IsError(kInvalid, "config.json: not valid JSON"));
  EXPECT_THAT(ReadJsonObject(path).status(), IsError(kInvalid, "line 2"));
  EXPECT_THAT(ReadJsonObject(folder.path() / "absent.json").status(),
              IsError(absl::StatusCode::kNotFound, "absent.json"));
  EXPECT_FALSE(ReadJsonObject(folder.path()).ok());
}

TEST(Json, RefusesDeepNesting) {
  const std::string deep = "{\"a\":" + std::string(100000, '[') + std::string(100000, ']') + "}";
  EXPECT_THAT(ParseJsonObject(deep).status(), IsError(kInvalid, "nested"));
}

TEST(Json, AnOrderedObjectKeepsItsOrderAndTheLastOfEachKey) {
  EXPECT_EQ(ParseOrderedJsonObject(R"({"b": 1, "a": [{}, [], -2, 0.5, null], "b": "x"})")->dump(),
            R"({"b":"x","a":[{},[],-2,0.5,null]})");
}

TEST(Json, ARepeatedKeyHidesNothingFromTheLimits) {
  const auto replaced = [](const std::string& value) {
    return ParseOrderedJsonObject(R"({"a":)" + value + R"(,"b":0,"a":0})").status();
  };
  EXPECT_THAT(replaced(std::string(400000, '[') + std::string(400000, ']')),
              IsError(kInvalid, "nested"));
  std::string wide = "{";
  for (size_t i = 0; i < kMaxOrderedMembers; ++i) wide += '"' + std::to_string(i) + "\":0,";
  EXPECT_THAT(replaced(wide + R"("last":0})"), IsError(kInvalid, "members"));
}

TEST(Json, MembersAreCheckedForType) {
  ASSERT_OK_AND_ASSIGN(
      const Json object,
      ParseJsonObject(R"({"text": "7", "none": null, "big": 9223372036854775808})"));
  EXPECT_THAT(GetMember<int64_t>(object, "text"), IsError(kInvalid, R"(integer, got "7")"));
  EXPECT_THAT(GetMember<int64_t>(object, "big"), IsError(kInvalid, "64-bit"));
  EXPECT_THAT(GetMember<bool>(object, "none"), IsError(kInvalid, "missing"));
  EXPECT_EQ(GetMember<double>(object, "none", 0.5).value(), 0.5);
}

}  // namespace
}  // namespace bitsift
