// libFuzzer's entry points, for the target that $BITSIFT_FUZZ_TARGET names. scripts/fuzz runs it.

#include <cstdlib>
#include <ctime>
#include <fstream>

#include "tests/fuzz/mutator.h"

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t max_size);

namespace bitsift::fuzz {
namespace {

const Target& Chosen() {
  static const char* const name = std::getenv("BITSIFT_FUZZ_TARGET");
  static const Target& target = FindTarget(name != nullptr ? name : "");
  return target;
}

const Mutator& ChosenMutator() {
  static const Mutator mutator(Chosen());
  return mutator;
}

}  // namespace

// Writes the target's examples into $BITSIFT_FUZZ_CORPUS, before libFuzzer reads that folder.
extern "C" int LLVMFuzzerInitialize(int* /*argc*/, char*** /*argv*/) {
  const std::vector<std::string>& examples = ChosenMutator().examples();
  const char* corpus = std::getenv("BITSIFT_FUZZ_CORPUS");
  for (size_t i = 0; corpus != nullptr && i < examples.size(); ++i) {
    std::ofstream(absl::StrFormat("%s/example-%d", corpus, i), std::ios::binary) << examples[i];
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::clock_t start = std::clock();
  Chosen().check({reinterpret_cast<const char*>(data), size});
  // The offspring of an input that runs up to a limit would take most of the time, so it stays
  // out of the corpus.
  return std::clock() - start > CLOCKS_PER_SEC / 10 ? -1 : 0;
}

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t max_size,
                                          unsigned int seed) {
  Dice dice(seed);
  if (dice.Below(3) == 0) return LLVMFuzzerMutate(data, size, max_size);
  std::string input(reinterpret_cast<const char*>(data), size);
  ChosenMutator().Edit(input, dice);
  return input.copy(reinterpret_cast<char*>(data), max_size);
}

}  // namespace bitsift::fuzz
