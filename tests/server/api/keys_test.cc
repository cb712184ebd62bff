#include "server/serving/calls/keys.h"

#include <string>
#include <vector>

#include "server/serving/calls/caller.h"
#include "server/serving/calls/key_ledger.h"
#include "tests/testing.h"

namespace bitsift::api {
namespace {

using absl::StatusCode;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Not;
using Key = serving::ListedKey;

TEST(KeysTest, ReadsAFileHoweverItWasSaved) {
  for (const char* text : {"a\nb\n", "a\r\nb", "\uFEFFa\rb\r", "# x, y\n\n  a \n\tb\n", "a, b,"}) {
    EXPECT_THAT(serving::ParseKeys(text).value(), ElementsAre(Key{"a"}, Key{"b"})) << text;
  }
}

TEST(KeysTest, NamesWhatIsWrongAndNotTheKey) {
  const auto invalid = [](const char* text) { return IsError(StatusCode::kInvalidArgument, text); };
  EXPECT_THAT(serving::ParseKeysFile("name,key\nalice,123\n"), invalid("no comma"));
  EXPECT_THAT(serving::ParseKeys("--log-format=json"), invalid("does not start"));
  EXPECT_THAT(serving::ParseKeys("# none\n"), invalid("at least one key"));
  EXPECT_THAT(serving::ParseKeys("\"a\""), invalid("without quotes"));
  EXPECT_THAT(serving::ParseKeys(std::string("\xFF\xFE"
                                             "a\0",
                                             4)),
              invalid("UTF-16"));
  EXPECT_THAT(serving::ParseKeys(std::string(serving::kMaxKeyBytes + 1, 'a')),
              invalid("at most 4096 bytes"));
  const absl::Status spaced = serving::ParseKeys("a\nsecret # mine").status();
  EXPECT_THAT(spaced, invalid("key 2: "));
  EXPECT_THAT(spaced.ToString(), Not(HasSubstr("secret")));
}

TEST(KeysTest, GiveEachTheirOwnRights) {
  const serving::Keys keys(std::vector<Key>{{"u1"}, {"u2"}}, std::vector<Key>{{"root"}});
  EXPECT_EQ(keys.Check("Bearer u2", serving::Right::kUse).value().number, 2);
  EXPECT_EQ(keys.Check("bearer  root", serving::Right::kUse).value().number, 3);
  EXPECT_OK(keys.Check("Bearer root", serving::Right::kAdminister));
  EXPECT_THAT(keys.Check("Bearer u1", serving::Right::kAdminister),
              IsError(StatusCode::kPermissionDenied, "admin"));
  for (const char* header : {"", "u1", "Bearer ", "Bearer u", "Bearer u11", "Basic u1"}) {
    EXPECT_THAT(keys.Check(header, serving::Right::kUse),
                IsError(StatusCode::kUnauthenticated, "key"));
  }
}

TEST(KeysTest, AFileGivesNamesAndLimits) {
  EXPECT_THAT(serving::ParseKeysFile("\uFEFFa \t max_calls=2  name=ann\r\nb==\r\n").value(),
              ElementsAre(Key{"a", "ann", {.max_calls = 2}}, Key{"b=="}));
  for (const auto& [line, message] : std::vector<std::pair<const char*, const char*>>{
           {" name=ann max_calls=2", "starts with its key"},
           {"ann secret", "only name="},
           {"secret name=ann max_call=2", "only name="},
           {"secret max_calls=2", "needs a name"},
           {"secret name=1st", "starts with a letter"},
           {"secret name=a name=b", "two names"},
           {"secret name=a max_calls=0", "from 1 to"},
           {"secret name=a tokens_per_minute=10k", "whole number"}}) {
    const absl::Status status = serving::ParseKeysFile(line).status();
    EXPECT_THAT(status, IsError(StatusCode::kInvalidArgument, message));
    EXPECT_THAT(status.ToString(), Not(HasSubstr("secret")));
  }
  EXPECT_FALSE(serving::CheckKeysAgree(std::vector<Key>{{"a", "ann"}, {"a"}}).ok());
  EXPECT_FALSE(serving::CheckKeysAgree(std::vector<Key>{{"a", "ann", {1}}, {"b", "ann"}}).ok());
}

TEST(CallerTest, OnlyWhatIsCheckedMakesAnAccountWhereAnythingIs) {
  const serving::Keys keys(std::vector<Key>{{"a", "ann"}, {"b", "ann"}, {"c"}}, {});
  const auto account = [](const serving::Keys& known, const serving::Credentials& credentials) {
    return serving::Caller::Identify(known, credentials, serving::Right::kUse).value().account();
  };
  EXPECT_EQ(account(keys, {"Bearer a", "", "h:1"}), account(keys, {"bearer b", "", "i:2"}));
  EXPECT_NE(account(keys, {"Bearer a"}), account(keys, {"Bearer c"}));
  EXPECT_EQ(account({}, {"Bearer x", "pem", "h:1"}), account({}, {"Bearer y", "pem", "i:1"}));
  EXPECT_EQ(account({}, {"", "", "h:1"}), account({}, {"", "", "h:2"}));
  EXPECT_NE(account({}, {"", "", "h:1"}), account({}, {"", "", "i:1"}));
  EXPECT_NE(account({}, {"Bearer x", "", "h:1"}), account({}, {"Bearer y", "", "h:1"}));
}

TEST(KeyLedgerTest, AllowsAMinutesRequestsAtOnceAndThenRefills) {
  serving::KeyLedger ledger;
  const serving::KeyHolder key = {.name = "ann", .limits = {.requests_per_minute = 3}};
  const auto at = absl::FromUnixSeconds;
  for (int i = 0; i < 3; ++i) ASSERT_OK(ledger.Open(key, at(0)));
  EXPECT_EQ(serving::RetryAfterSeconds(ledger.Open(key, at(0))), 20);
  EXPECT_THAT(ledger.Open(key, at(19)), IsError(StatusCode::kResourceExhausted, "3 requests"));
  EXPECT_OK(ledger.Open(key, at(21)));
  EXPECT_OK(ledger.Open({.name = "bob", .limits = key.limits}, at(21)));
}

TEST(KeyLedgerTest, TokensBeyondTheLimitAreADebt) {
  serving::KeyLedger ledger;
  const serving::KeyHolder key = {.name = "ann", .limits = {.tokens_per_minute = 60}};
  const auto at = absl::FromUnixSeconds;
  ledger.Record(key, StatusCode::kOk, {.prompt_tokens = 100, .completion_tokens = 80}, at(0));
  EXPECT_THAT(ledger.Open(key, at(119)), IsError(StatusCode::kResourceExhausted, "60 tokens"));
  EXPECT_OK(ledger.Open(key, at(122)));
}

}  // namespace
}  // namespace bitsift::api
