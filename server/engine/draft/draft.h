#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "server/engine/draft/acceptance.h"
#include "server/engine/draft/ngram.h"
#include "server/engine/request/tokenized_request.h"

namespace bitsift::engine {

// One sequence's guesses at its next tokens, and what it has learnt from earlier ones.
class Draft {
 public:
  explicit Draft(bool uses_ngrams) : uses_ngrams_(uses_ngrams) {}

  // Scores the last guesses against `tokens`, which are all that the sequence now has, and starts a
  // draft of up to `room` more. A guided sequence gives a `lookahead`.
  void Begin(std::span<const int32_t> tokens, int room, std::unique_ptr<Lookahead> lookahead);

  // Adds forced text and n-grams, for as long as each is right at least at `least_rate`, and the
  // whole draft at least with `least_chance`.
  void AddFreeGuesses(double least_rate, double least_chance);

  // The draft must be open. `probability` is the model's own, for the token.
  void AddModelGuess(int32_t token, float probability);

  // The draft model was not asked in this step.
  void NoteModelUnused() { acceptance_.Fade(Evidence::OfAnyModelGuess()); }

  // Keeps the first guesses, and closes the draft.
  void Cut(int guesses);

  bool open() const { return std::ssize(chances_) < room_; }
  int size() const { return static_cast<int>(chances_.size()); }
  int known() const { return known_; }
  // The sequence's tokens, and then the guesses.
  std::span<const int32_t> text() const { return std::span(text_).first(known_ + size()); }
  std::span<const int32_t> guesses() const { return text().subspan(known_); }
  // For each guess, the probability that it and all before it are right.
  std::span<const double> chances() const { return chances_; }
  double chance() const { return chances_.empty() ? 1 : chances_.back(); }
  double model_rate() const { return acceptance_.Rate(Evidence::OfAnyModelGuess()); }

  // The filter that the sample after so many guesses is expected to have. Valid until Begin.
  model::TokenFilter FilterAfter(int guesses) const;

 private:
  struct Guess {
    int position = 0;
    int32_t token = 0;
    Evidence evidence;
  };

  struct KeptFilter {
    std::vector<int32_t> listed;
    std::vector<uint32_t> mask;
  };

  void Learn(std::span<const int32_t> tokens);
  std::optional<Guess> FreeGuess() const;
  void Add(const Guess& guess);
  // False if the lookahead does not know its next filter.
  bool KeepNextFilter();

  const bool uses_ngrams_;
  NgramIndex ngrams_;
  Acceptance acceptance_;

  std::vector<int32_t> text_;  // with the guesses that were cut
  int known_ = 0;
  int room_ = 0;
  std::vector<double> chances_;
  // Every guess is scored when its token comes, even one that no step has verified. So a source
  // that costs nothing need not be tried in order to be trusted.
  std::vector<Guess> unscored_;
  std::unique_ptr<Lookahead> lookahead_;
  std::vector<KeptFilter> filters_;  // if guided, one more than the guesses
};

}  // namespace bitsift::engine
