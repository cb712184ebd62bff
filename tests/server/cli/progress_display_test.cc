#include "server/cli/progress_display.h"

#include <cstdio>
#include <cstdlib>
#include <string>

#include "tests/testing.h"

namespace bitsift::cli {
namespace {

// What is shown of 100 units of work, when `start` are done already and each takes `pace`.
std::string Show(bool terminal, int start, absl::Duration pace) {
  char* bytes = nullptr;
  size_t size = 0;
  std::FILE* const out = open_memstream(&bytes, &size);
  {
    ProgressDisplay display(out, terminal);
    for (int done = start; done <= 100; ++done) {
      display.Update("Loading", done, 100, absl::UnixEpoch() + done * pace);
    }
  }
  std::fclose(out);
  std::string shown(bytes, size);
  std::free(bytes);
  return shown;
}

TEST(ProgressDisplayTest, ShowsNothingOfQuickWork) {
  EXPECT_EQ(Show(/*terminal=*/true, 0, absl::Microseconds(100)), "");
  EXPECT_EQ(Show(/*terminal=*/false, 0, absl::Milliseconds(10)), "");
}

TEST(ProgressDisplayTest, WritesAFewPlainLinesToALog) {
  EXPECT_EQ(Show(/*terminal=*/false, 80, absl::Seconds(1)),
            "Loading: 82%, 18s left\nLoading: 92%, 8s left\n");
}

TEST(ProgressDisplayTest, RedrawsAndErasesABarOnATerminal) {
  EXPECT_EQ(Show(/*terminal=*/true, 97, absl::Seconds(1)),
            "\rLoading [=============== ] 98%, 2s left\x1b[K"
            "\rLoading [=============== ] 99%, 1s left\x1b[K\r\x1b[K");
}

}  // namespace
}  // namespace bitsift::cli
