#include "server/engine/draft/draft.h"

#include <algorithm>
#include <utility>

#include "base/check.h"

namespace bitsift::engine {
namespace {

bool Allows(model::TokenFilter filter, int32_t token) {
  if (!filter.mask.empty()) return (filter.mask[token / 32] >> token % 32 & 1) != 0;
  return filter.listed.empty() || std::ranges::binary_search(filter.listed, token);
}

}  // namespace

void Draft::Begin(std::span<const int32_t> tokens, int room, std::unique_ptr<Lookahead> lookahead) {
  Learn(tokens);
  text_.resize(known_);
  text_.insert(text_.end(), tokens.begin() + known_, tokens.end());
  known_ = static_cast<int>(tokens.size());
  if (uses_ngrams_) ngrams_.Update(text_);

  room_ = room;
  chances_.clear();
  filters_.clear();
  lookahead_ = std::move(lookahead);
  if (lookahead_ != nullptr && !KeepNextFilter()) room_ = 0;
}

// A guess counts only if those that it followed were right.
void Draft::Learn(std::span<const int32_t> tokens) {
  const auto wrong =
      std::ranges::mismatch(tokens.subspan(known_), std::span(text_).subspan(known_)).in1;
  const int64_t last = std::min(wrong - tokens.begin(), std::ssize(tokens) - 1);
  for (const Guess& guess : unscored_) {
    if (guess.position <= last)
      acceptance_.Record(guess.evidence, guess.token == tokens[guess.position]);
  }
  unscored_.clear();
}

std::optional<Draft::Guess> Draft::FreeGuess() const {
  const int position = known_ + size();
  std::optional<Guess> best;
  if (const auto match = uses_ngrams_ ? ngrams_.Find(text_) : std::nullopt;
      match && Allows(FilterAfter(size()), match->token)) {
    best = {position, match->token, Evidence::OfNgram(*match)};
  }
  const int32_t forced = lookahead_ != nullptr ? lookahead_->ForcedToken() : kNoToken;
  if (forced == kNoToken || !Allows(FilterAfter(size()), forced)) return best;
  if (best && acceptance_.Rate(best->evidence) > acceptance_.Rate(Evidence::OfFormat()))
    return best;
  return Guess{position, forced, Evidence::OfFormat()};
}

void Draft::AddFreeGuesses(double least_rate, double least_chance) {
  while (open() && chance() >= least_chance) {
    const std::optional<Guess> guess = FreeGuess();
    if (!guess || acceptance_.Rate(guess->evidence) < least_rate) return;
    Add(*guess);
  }
}

void Draft::AddModelGuess(int32_t token, float probability) {
  DCHECK(open());
  const int position = known_ + size();
  const std::optional<Guess> free = FreeGuess();
  if (free) unscored_.push_back(*free);
  unscored_.push_back({position, token, Evidence::OfAnyModelGuess()});
  Add({position, token, Evidence::OfModel(probability, free && free->token == token)});
}

void Draft::Add(const Guess& guess) {
  unscored_.push_back(guess);
  if (lookahead_ != nullptr) {
    lookahead_->Accept(guess.token);
    // A guess gains a token only through the sample that follows it.
    if (!KeepNextFilter()) return Cut(size());
  }
  chances_.push_back(chance() * acceptance_.Rate(guess.evidence));
  text_.push_back(guess.token);
}

bool Draft::KeepNextFilter() {
  const std::optional<model::TokenFilter> filter = lookahead_->NextFilter();
  if (!filter) return false;
  filters_.push_back(
      {{filter->listed.begin(), filter->listed.end()}, {filter->mask.begin(), filter->mask.end()}});
  return true;
}

void Draft::Cut(int guesses) {
  DCHECK(guesses <= size());
  chances_.resize(guesses);
  room_ = 0;
  lookahead_ = nullptr;
}

model::TokenFilter Draft::FilterAfter(int guesses) const {
  if (filters_.empty()) return {};
  return {filters_[guesses].listed, filters_[guesses].mask};
}

}  // namespace bitsift::engine
