// Matchers and files that all tests share.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <filesystem>
#include <string_view>

#include "base/status.h"

namespace bitsift {

inline constexpr auto kInvalid = absl::StatusCode::kInvalidArgument;

MATCHER(IsOk, "is OK") {
  *result_listener << StatusOf(arg);
  return arg.ok();
}

// Matches a Status or StatusOr with this code, whose message contains `text`.
MATCHER_P2(IsError, code, text, "") {
  const absl::Status status = StatusOf(arg);
  *result_listener << status;
  return status.code() == code && status.message().find(text) != absl::string_view::npos;
}

#define ASSERT_OK(expression) ASSERT_THAT(expression, ::bitsift::IsOk())
#define EXPECT_OK(expression) EXPECT_THAT(expression, ::bitsift::IsOk())
#define ASSERT_OK_AND_ASSIGN(target, expression) \
  auto BITSIFT_UNIQUE(result) = (expression);    \
  ASSERT_OK(StatusOf(BITSIFT_UNIQUE(result)));   \
  target = *std::move(BITSIFT_UNIQUE(result))  // NOLINT(bugprone-macro-parentheses)

// A path under tests/fixtures, or under $BITSIFT_FIXTURES where the tests run away from the source.
std::filesystem::path FixturePath(std::string_view relative);

// An empty folder that is removed with its contents at the end of the scope.
class TempFolder {
 public:
  TempFolder();
  TempFolder(const TempFolder&) = delete;
  TempFolder& operator=(const TempFolder&) = delete;
  ~TempFolder();

  const std::filesystem::path& path() const { return path_; }

  // Writes a file, making the folders above it, and returns its path.
  std::filesystem::path Write(std::string_view relative, std::string_view contents) const;

 private:
  std::filesystem::path path_;
};

}  // namespace bitsift
