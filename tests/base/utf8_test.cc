#include "base/utf8.h"

#include "tests/testing.h"

namespace bitsift {
namespace {

TEST(CheckUtf8Test, NamesTheLineAndTheByte) {
  EXPECT_OK(CheckUtf8("it", ""));
  EXPECT_OK(CheckUtf8("it", "Größe\n大小 🦩"));
  EXPECT_THAT(CheckUtf8("it", "é\n\ncaf\xE9"), IsError(kInvalid, "line 3 has the byte 0xE9"));
  EXPECT_THAT(CheckUtf8("it", "\xED\xA0\x80"), IsError(kInvalid, "0xED"));  // a surrogate
  EXPECT_THAT(CheckUtf8("it", std::string_view("H\0i\0", 4)), IsError(kInvalid, "UTF-16"));
}

TEST(DecodeTextTest, GivesOneTextHoweverItWasSaved) {
  for (const char* bytes : {"é\n\nb\n", "é\r\n\r\nb\r\n", "é\r\rb\r", "\uFEFFé\n\r\nb\n",
                            "\uFEFF\uFEFFé\r\n\uFEFF\r\n\uFEFFb\r\n\uFEFF"}) {
    EXPECT_EQ(DecodeText("it", bytes).value(), "é\n\nb\n") << bytes;
  }
  EXPECT_EQ(DecodeText("it", "").value(), "");
  EXPECT_EQ(DecodeText("it", " a\uFEFF \t").value(), " a\uFEFF \t");
}

TEST(DecodeTextTest, CountsEveryKindOfLineEnd) {
  EXPECT_THAT(DecodeText("it", "a\r\nb\rc\n\xE9"), IsError(kInvalid, "it is not UTF-8: line 4"));
  EXPECT_THAT(DecodeText("it", std::string_view("a\r\0", 3)), IsError(kInvalid, "line 2 has NUL"));
}

TEST(ReadTextFileTest, NamesTheFile) {
  const TempFolder folder;
  folder.Write("good", "\uFEFFa\r\n");
  folder.Write("bad", "caf\xE9");
  EXPECT_EQ(ReadTextFile(folder.path() / "good").value(), "a\n");
  EXPECT_THAT(ReadTextFile(folder.path() / "bad"), IsError(kInvalid, "/bad is not UTF-8: line 1"));
  EXPECT_THAT(ReadTextFile(folder.path() / "none"), IsError(absl::StatusCode::kNotFound, "/none"));
}

}  // namespace
}  // namespace bitsift
