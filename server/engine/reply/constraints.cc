#include "server/engine/reply/constraints.h"

#include <algorithm>
#include <iterator>

namespace bitsift::engine {

class Constraints::Ahead final : public Lookahead {
 public:
  explicit Ahead(const Constraints& start) : copy_(start) {
    if (start.guide_) copy_.guide_ = start.guide_->Fork();
  }

  std::optional<model::TokenFilter> NextFilter() const override { return copy_.NextFilter(); }

  int32_t ForcedToken() const override {
    if (copy_.ends_reasoning()) {
      const int32_t token = copy_.options_.end_of_reasoning[copy_.forced_];
      if (token < copy_.options_.vocabulary) return token;
    }
    return copy_.guide_ ? copy_.guide_->mask()->forced.value_or(kNoToken) : kNoToken;
  }

  void Accept(int32_t token) override {
    copy_.Accept(token, copy_.options_.in_reasoning, /*in_character=*/false);
  }

 private:
  Constraints copy_;
};

std::unique_ptr<Lookahead> Constraints::LookAhead() const { return std::make_unique<Ahead>(*this); }

Constraints Constraints::StartAnother() const {
  Constraints another(options_);
  if (guide_) another.guide_ = guide_->StartAnother();
  return another;
}

bool Constraints::active() const {
  // One token early, so that no step that is planned ahead has to be computed again.
  const bool nears_budget = options_.in_reasoning && options_.thinking_budget.value_or(2) <= 1;
  return guide_ != nullptr || nears_budget || options_.min_tokens > 0;
}

bool Constraints::ends_reasoning() const {
  // A character has at most four bytes, but a model could start one after another.
  const bool may_cut = character_tokens_ == 0 || character_tokens_ > 3;
  return may_cut && options_.in_reasoning && options_.thinking_budget.value_or(1) <= 0 &&
         forced_ < options_.end_of_reasoning.size();
}

std::optional<model::TokenFilter> Constraints::NextFilter() const {
  const text::grammar::TokenMask* mask = guide_ ? guide_->mask() : nullptr;
  if (guide_ && mask == nullptr) return std::nullopt;
  if (ends_reasoning()) {
    const int32_t token = options_.end_of_reasoning[forced_];
    const bool is_allowed = token < options_.vocabulary &&
                            (mask == nullptr || (mask->bits[token / 32] >> token % 32 & 1) != 0);
    if (is_allowed)
      return model::TokenFilter{.listed = options_.end_of_reasoning.subspan(forced_, 1)};
  }
  model::TokenFilter filter;
  if (mask != nullptr && mask->listed.empty()) filter.mask = mask->bits;
  if (mask != nullptr) filter.listed = mask->listed;
  return options_.min_tokens > 0 ? WithoutEnds(filter) : filter;
}

model::TokenFilter Constraints::WithoutEnds(model::TokenFilter filter) const {
  if (filter.listed.empty()) filter.listed = options_.allowed_ids;
  if (!filter.listed.empty()) {
    listed_.clear();
    std::ranges::set_difference(filter.listed, options_.end_ids, std::back_inserter(listed_));
    return listed_.empty() ? filter : model::TokenFilter{.listed = listed_};
  }
  mask_.assign(filter.mask.begin(), filter.mask.end());
  if (filter.mask.empty()) {
    mask_.assign(options_.vocabulary / 32, ~0U);
    if (const int rest = options_.vocabulary % 32) mask_.push_back((1U << rest) - 1);
  }
  for (const int32_t id : options_.end_ids) {
    if (id >= 0 && id < options_.vocabulary) mask_[id / 32] &= ~(1U << id % 32);
  }
  const bool is_empty = std::ranges::count(mask_, 0U) == std::ssize(mask_);
  return is_empty ? filter : model::TokenFilter{.mask = mask_};
}

void Constraints::Accept(int32_t token, bool in_reasoning, bool in_character) {
  if (ends_reasoning()) {
    ++forced_;
  } else if (options_.in_reasoning && options_.thinking_budget) {
    --*options_.thinking_budget;
  }
  character_tokens_ = in_character ? character_tokens_ + 1 : 0;
  options_.in_reasoning = in_reasoning;
  if (!in_reasoning) forced_ = 0;
  if (options_.min_tokens > 0) --options_.min_tokens;
  if (guide_) guide_->Accept(token);
}

}  // namespace bitsift::engine
