#include "server/engine/draft/acceptance.h"

#include <algorithm>

namespace bitsift::engine {
namespace {

// The least of each class but the first.
constexpr std::array kMatchLengths = {2, 3, 4, 6, 8, 12, 20};
constexpr std::array kResumedLengths = {2, 4};  // as far as kLongMatch
constexpr int kLongMatch = 8;
constexpr std::array kProbabilities = {0.15F, 0.3F, 0.5F, 0.7F, 0.9F};

constexpr int kFormat = 0;
constexpr int kFirstMatch = 1;
constexpr int kFirstResumed = kFirstMatch + kMatchLengths.size() + 1;
constexpr int kFirstModel = kFirstResumed + kResumedLengths.size() + 1;
constexpr int kAgreed = kFirstModel + kProbabilities.size() + 1;
constexpr int kAnyModel = kAgreed + 1;
static_assert(kAnyModel + 1 == Evidence::kClasses);

constexpr std::array<double, Evidence::kClasses> kPriors = {
    0.85,                                          // forced text
    0.1,  0.2,  0.35, 0.5, 0.6,  0.7,  0.8, 0.92,  // n-grams, by length
    0.4,  0.65, 0.8,                               // those that resume a copy
    0.2,  0.35, 0.5,  0.7, 0.82, 0.95,             // a model's, by its probability
    0.85,                                          // a model's that an n-gram agrees with
    0.6};

// A prior counts as this many guesses.
constexpr double kPriorWeight = 6;
constexpr float kKeptAfterGuess = 0.985F;
constexpr float kKeptAfterFading = 0.995F;

int ClassOf(const auto& bounds, auto value) {
  return static_cast<int>(std::ranges::upper_bound(bounds, value) - bounds.begin());
}

}  // namespace

Evidence Evidence::OfFormat() { return Evidence(kFormat); }

Evidence Evidence::OfNgram(const NgramMatch& match) {
  if (match.resumes_copy && match.length < kLongMatch)
    return Evidence(kFirstResumed + ClassOf(kResumedLengths, match.length));
  return Evidence(kFirstMatch + ClassOf(kMatchLengths, match.length));
}

Evidence Evidence::OfModel(float probability, bool ngram_agrees) {
  if (ngram_agrees && probability < kProbabilities.back()) return Evidence(kAgreed);
  return Evidence(kFirstModel + ClassOf(kProbabilities, probability));
}

Evidence Evidence::OfAnyModelGuess() { return Evidence(kAnyModel); }

double Evidence::prior() const { return kPriors[index_]; }

double Acceptance::Rate(Evidence evidence) const {
  const Tally& tally = tallies_[evidence.index()];
  return (tally.right + kPriorWeight * evidence.prior()) / (tally.all + kPriorWeight);
}

void Acceptance::Record(Evidence evidence, bool right) {
  Tally& tally = tallies_[evidence.index()];
  tally = {kKeptAfterGuess * tally.right + (right ? 1.0F : 0.0F), kKeptAfterGuess * tally.all + 1};
}

void Acceptance::Fade(Evidence evidence) {
  Tally& tally = tallies_[evidence.index()];
  tally = {kKeptAfterFading * tally.right, kKeptAfterFading * tally.all};
}

}  // namespace bitsift::engine
