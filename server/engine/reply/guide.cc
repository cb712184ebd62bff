#include "server/engine/reply/guide.h"

#include <numeric>

#include "absl/time/clock.h"

namespace bitsift::engine {

std::shared_ptr<Guide> Guide::StartAnother() const {
  auto guide = std::make_shared<Guide>(owner_, account_, start_);
  guide->SeekMask();
  return guide;
}

std::shared_ptr<Guide> Guide::Fork() const {
  auto guide = std::make_shared<Guide>(owner_, account_, matcher_);
  guide->builds_ = false;
  guide->mask_ = mask_;
  return guide;
}

void Guide::Accept(int32_t token) {
  matcher_.Accept(token);
  SeekMask();
}

void Guide::SeekMask() {
  mask_ = matcher_.FindMask();
  if (*mask_ != nullptr || !builds_) return;
  building_ = true;
  owner_.builders_.Post(account_, [weak = weak_from_this()] {
    if (const std::shared_ptr<Guide> self = weak.lock()) self->BuildMask();
  });
}

void Guide::BuildMask() {
  mask_ = matcher_.BuildMask();
  BuildForcedMasks();
  if (const absl::Status room = owner_.formats_.CheckAfterMask(account_); !room.ok()) mask_ = room;
  building_ = false;
  owner_.on_mask_();
}

// The reply is about to need these, and a draft of forced text needs them first.
void Guide::BuildForcedMasks() const {
  const absl::Time deadline = absl::Now() + absl::Milliseconds(1);
  text::grammar::Matcher ahead = matcher_;
  for (auto mask = mask_; mask.ok() && (*mask)->forced && absl::Now() < deadline;) {
    ahead.Accept(*(*mask)->forced);
    mask = ahead.BuildMask();
  }
}

absl::StatusOr<std::shared_ptr<const CompiledRules>> Guides::Compile(const text::ReplyRules& rules,
                                                                     const Tenant& tenant,
                                                                     Account account) {
  return formats_.Compile(rules, tenant, account, Tokens());
}

std::shared_ptr<Guide> Guides::Start(const CompiledRules& rules, bool drops_space,
                                     std::string prefix) {
  auto guide = std::make_shared<Guide>(
      *this, rules.account, text::grammar::Matcher(rules.language, drops_space, std::move(prefix)));
  guide->SeekMask();
  return guide;
}

std::shared_ptr<const text::grammar::TokenTrie> Guides::Tokens() {
  std::call_once(made_tokens_, [this] {
    std::vector<int32_t> ids(vocabulary_);
    std::iota(ids.begin(), ids.end(), 0);
    tokens_ = std::make_shared<text::grammar::TokenTrie>(
        text_->tokenizer().TokenBytes(ids, text_->markup_ids()), text_->defaults().eos_ids);
  });
  return tokens_;
}

}  // namespace bitsift::engine
