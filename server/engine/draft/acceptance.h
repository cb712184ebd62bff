// How often one request's guesses have been right, by what spoke for them.
#pragma once

#include <array>
#include <cstdint>

#include "server/engine/draft/ngram.h"

namespace bitsift::engine {

// A class of guesses that are about equally likely to be right.
class Evidence {
 public:
  static constexpr int kClasses = 20;

  static Evidence OfFormat();
  static Evidence OfNgram(const NgramMatch& match);
  // `probability` is the draft model's own, for its guess.
  static Evidence OfModel(float probability, bool ngram_agrees);
  // Any of the draft model's guesses, for deciding whether to ask for one.
  static Evidence OfAnyModelGuess();

  int index() const { return index_; }
  double prior() const;

 private:
  explicit Evidence(int index) : index_(index) {}

  int index_;
};

class Acceptance {
 public:
  // The probability that such a guess is right, if those before it are.
  double Rate(Evidence evidence) const;

  void Record(Evidence evidence, bool right);

  // Moves a little towards the prior, so that a source that was given up is tried again.
  void Fade(Evidence evidence);

 private:
  // Older guesses weigh less.
  struct Tally {
    float right = 0;
    float all = 0;
  };

  std::array<Tally, Evidence::kClasses> tallies_;
};

}  // namespace bitsift::engine
