// check_parsers TARGET COUNT [FIRST_SEED]
//
// Checks a target's properties on its examples, and then on an edited example for each seed.

#include <unistd.h>

#include <csignal>

#include "absl/strings/numbers.h"
#include "tests/fuzz/mutator.h"

namespace bitsift::fuzz {
namespace {

// Ready for a signal handler, which cannot format it.
std::string last_words;

void SayLastWords(int signal) {
  std::signal(signal, SIG_DFL);
  if (write(STDERR_FILENO, last_words.data(), last_words.size()) >= 0) std::raise(signal);
}

int Run(const Target& target, int64_t count, int64_t first_seed) {
  const Mutator mutator(target);
  for (const int signal : {SIGABRT, SIGBUS, SIGFPE, SIGSEGV}) std::signal(signal, SayLastWords);
  for (const std::string& example : mutator.examples()) {
    last_words = absl::StrFormat("The input was the example:\n%s\n", example);
    REQUIRE(target.check(example));
  }
  int64_t used = 0;
  for (int64_t seed = first_seed; seed < first_seed + count; ++seed) {
    Dice dice(seed);
    std::string input = dice.Among(mutator.examples());
    for (size_t edits = 1 + dice.Below(3); edits > 0; --edits) mutator.Edit(input, dice);
    last_words = absl::StrFormat("The input, of seed %d, was:\n%s\n", seed, input);
    used += target.check(input) ? 1 : 0;
  }
  absl::PrintF("%s: %d examples and %d edited ones, of which %d were accepted\n", target.name,
               mutator.examples().size(), count, used);
  // Most properties are of inputs that a parser accepts, so edits that it always refuses test none.
  return used >= count / 10 ? 0 : 1;
}

}  // namespace
}  // namespace bitsift::fuzz

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape)
  int64_t count = 0;
  int64_t first_seed = 0;
  if (argc < 3 || !absl::SimpleAtoi(argv[2], &count) ||
      (argc > 3 && !absl::SimpleAtoi(argv[3], &first_seed))) {
    absl::FPrintF(stderr, "usage: check_parsers TARGET COUNT [FIRST_SEED]\n");
    return 2;
  }
  return bitsift::fuzz::Run(bitsift::fuzz::FindTarget(argv[1]), count, first_seed);
}
