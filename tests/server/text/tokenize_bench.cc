// tokenize_bench FOLDER...
//
// Times each folder's tokenizer on 1 MB and on 10 MB of several kinds of text, and fails if the
// longer one takes more than 15 times as long.

#include <algorithm>
#include <cmath>
#include <ctime>
#include <string>
#include <vector>

#include "base/status.h"
#include "base/utf8.h"
#include "kernels/random.h"
#include "server/text/model_text.h"

namespace bitsift::text {
namespace {

constexpr size_t kMegabyte = 1'000'000;
constexpr double kMostRatio = 15;
constexpr int kRounds = 3;

std::string Word(uint64_t dice) {
  constexpr const char* kWords[] = {
      "the",   "of",     "and",   "a",      "model", "server",   "reads",     "weights",
      "it's",  "answer", "every", "token",  "that",  "question", "quantized", "memory",
      "which", "in",     "When",  "London", "is",    "not",      "1984",      "tokenization"};
  return kWords[dice % std::size(kWords)];
}

struct Kind {
  const char* name;
  std::string (*piece)(uint64_t dice);
};

constexpr Kind kKinds[] = {
    {"ordinary text",
     [](uint64_t dice) { return Word(dice) + ((dice >> 32) % 12 == 0 ? ".\n" : " "); }},
    {"one word",
     [](uint64_t dice) {
       std::string word = Word(dice);
       std::erase_if(word, [](char letter) { return letter < 'a'; });
       return word;
     }},
    {"random letters", [](uint64_t dice) { return ToUtf8('a' + dice % 26); }},
    {"one character", [](uint64_t /*dice*/) { return std::string("a"); }},
    {"digits", [](uint64_t dice) { return ToUtf8('0' + dice % 10); }},
    {"spaces", [](uint64_t /*dice*/) { return std::string(" "); }},
    {"CJK", [](uint64_t dice) { return ToUtf8(0x4E00 + dice % 3000); }},
};

std::string MakeText(const Kind& kind, size_t bytes) {
  std::string text;
  for (uint64_t i = 0; text.size() < bytes; ++i) text += kind.piece(RandomBits(1, i));
  return text;
}

// Of one call, in milliseconds of processor time.
absl::StatusOr<double> MeanTime(const Tokenizer& tokenizer, const std::string& text, int calls) {
  const std::clock_t start = std::clock();
  for (int call = 0; call < calls; ++call) RETURN_IF_ERROR(tokenizer.Encode(text).status());
  return 1000.0 * (std::clock() - start) / CLOCKS_PER_SEC / calls;
}

absl::Status Measure(const std::string& folder) {
  ASSIGN_OR_RETURN(const ModelText model, ModelText::Load(folder));
  absl::PrintF("%s\n", folder);
  double worst = 0;
  for (const Kind& kind : kKinds) {
    const std::string shorter = MakeText(kind, kMegabyte);
    const std::string longer = MakeText(kind, 10 * kMegabyte);
    double one = INFINITY;
    double ten = INFINITY;
    // Samples of equal length take turns, as a short one would more often find the machine quiet.
    for (int round = 0; round < kRounds; ++round) {
      ASSIGN_OR_RETURN(const double short_time, MeanTime(model.tokenizer(), shorter, 10));
      ASSIGN_OR_RETURN(const double long_time, MeanTime(model.tokenizer(), longer, 1));
      one = std::min(one, short_time);
      ten = std::min(ten, long_time);
    }
    absl::PrintF("  %-15s 1 MB %6.1f ms   10 MB %7.1f ms   %4.1f times\n", kind.name, one, ten,
                 ten / one);
    worst = std::max(worst, ten / one);
  }
  if (worst <= kMostRatio) return absl::OkStatus();
  return Invalid("expected at most %g times as long, got %.1f", kMostRatio, worst);
}

}  // namespace
}  // namespace bitsift::text

int main(int argc, char** argv) {
  if (argc < 2) {
    absl::FPrintF(stderr, "usage: tokenize_bench FOLDER...\n");
    return 2;
  }
  int failures = 0;
  for (int i = 1; i < argc; ++i) {
    const absl::Status status = bitsift::text::Measure(argv[i]);
    if (!status.ok()) absl::FPrintF(stderr, "%s: %s\n", argv[i], status.message());
    failures += status.ok() ? 0 : 1;
  }
  return failures == 0 ? 0 : 1;
}
