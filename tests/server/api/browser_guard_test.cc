#include "server/serving/browser_guard.h"

#include "base/refusal.h"
#include "tests/testing.h"

namespace bitsift::api {
namespace {

using ::testing::ElementsAre;

std::string Verdict(const serving::BrowserGuard& guard, std::string_view origin,
                    std::string_view host) {
  return RefusalOf(guard.Check(origin, host)).reason;
}

TEST(BrowserGuard, AnswersOnlyToNamesThatCannotBeRebound) {
  const serving::BrowserGuard guard = {
      .checks_origin = true, .checks_host = true, .hosts = {"llm.example"}};
  for (const char* host :
       {"", "localhost", "LocalHost.:8000", "a.localhost:1", "127.0.0.1:8000", "192.0.2.1",
        "[::1]:8000", "[::1]", "LLM.example:443", "host.docker.internal:8000"}) {
    EXPECT_EQ(Verdict(guard, "", host), "") << host;
  }
  for (const char* host : {"evil.example", "localhost.evil.example:80", "127.0.0.1.evil.example",
                           "notlocalhost", "a.llm.example", "localhost@evil.example",
                           "evil.example/.localhost", "[evil.example]", ":8000", "8000", "."}) {
    EXPECT_EQ(Verdict(guard, "", host), reason::kForeignHost) << host;
  }
}

TEST(BrowserGuard, TakesAnOriginOnlyIfItIsListedOrItsOwn) {
  const serving::BrowserGuard guard = {.checks_origin = true, .origins = {"https://app.example"}};
  EXPECT_EQ(Verdict(guard, "https://app.example", "127.0.0.1:8000"), "");
  EXPECT_EQ(Verdict(guard, "http://localhost:5173", "localhost:5173"), "");
  for (const char* origin :
       {"null", "http://app.example", "https://app.example:444", "https://app.example.evil",
        "http://localhost:3000", "http://a.localhost:8000"}) {
    EXPECT_EQ(Verdict(guard, origin, "localhost:8000"), reason::kForeignOrigin) << origin;
  }
  // As a page does whose name now leads here.
  EXPECT_EQ(Verdict(guard, "http://evil.example:8000", "evil.example:8000"),
            reason::kForeignOrigin);
}

TEST(BrowserGuard, TakesDesktopApplicationsAndPatterns) {
  const serving::BrowserGuard guard = {
      .checks_origin = true,
      .origins =
          serving::ParseOrigins("app://./,file://,vscode-webview://*,http://localhost:*").value()};
  for (const char* origin :
       {"app://.", "file://", "vscode-webview://1a2b", "http://localhost", "http://localhost:1"}) {
    EXPECT_EQ(Verdict(guard, origin, ""), "") << origin;
  }
  for (const char* origin :
       {"app://other", "https://localhost:1", "http://localhost.evil.example", "null"}) {
    EXPECT_EQ(Verdict(guard, origin, ""), reason::kForeignOrigin) << origin;
  }
}

TEST(BrowserGuard, ReadsFlagsAsPeopleTypeThem) {
  EXPECT_THAT(
      serving::ParseOrigins(
          "HTTPS://App.example:443/, http://[::1]:80,chrome-extension://abc,null,http://a:8080")
          .value(),
      ElementsAre("chrome-extension://abc", "http://[::1]", "http://a:8080", "https://app.example",
                  "null"));
  for (const char* text :
       {"", "localhost:3000", "http://", "http://a/chat", "https://*.example", "http://a,"}) {
    EXPECT_THAT(serving::ParseOrigins(text),
                IsError(absl::StatusCode::kInvalidArgument, "expected an origin"));
  }
  EXPECT_THAT(serving::ParseHosts("LLM.example.:8443, *").value(), ElementsAre("*", "llm.example"));
  for (const char* text : {"", "https://llm.example", "*.example", "a b"}) {
    EXPECT_THAT(serving::ParseHosts(text),
                IsError(absl::StatusCode::kInvalidArgument, "expected a host"));
  }
}

}  // namespace
}  // namespace bitsift::api
