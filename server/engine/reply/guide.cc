#include "server/engine/reply/guide.h"

#include <algorithm>
#include <numeric>

#include "absl/time/clock.h"
#include "base/status.h"

namespace bitsift::engine {

std::shared_ptr<Guide> Guide::StartAnother() const {
  auto guide = std::make_shared<Guide>(owner_, start_);
  guide->SeekMask();
  return guide;
}

std::shared_ptr<Guide> Guide::Fork() const {
  auto guide = std::make_shared<Guide>(owner_, matcher_);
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
  owner_.builder_.Post([weak = weak_from_this()] {
    const std::shared_ptr<Guide> self = weak.lock();
    if (self == nullptr) return;
    self->mask_ = self->matcher_.BuildMask();
    self->BuildForcedMasks();
    self->building_ = false;
    self->owner_.on_mask_();
  });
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
                                                                     const Tenant& tenant) {
  const std::string key = std::string(tenant.begin(), tenant.end()) + rules.Key();
  if (std::shared_ptr<const CompiledRules> known = Find(key)) return known;
  auto compiled = std::make_shared<CompiledRules>();
  ASSIGN_OR_RETURN(text::grammar::Grammar grammar, rules.Compile(compiled->warnings));
  const size_t bytes = std::span(grammar.nodes).size_bytes();
  compiled->tools =
      std::make_shared<text::CallableTools>(rules.tools(), rules.notation().arguments);
  compiled->bytes = bytes + key.size();
  compiled->language.reset(new text::grammar::Language(std::move(grammar), Tokens()),
                           [total = grammar_bytes_, bytes](text::grammar::Language* unused) {
                             *total -= bytes;
                             delete unused;
                           });
  if (grammar_bytes_->fetch_add(bytes) + bytes > kMaxGrammarBytes) {
    return absl::ResourceExhaustedError("too many large formats are in use; try again later");
  }
  const MutexLock lock(mutex_);
  languages_.emplace_front(key, compiled);
  size_t cached_bytes = 0;
  size_t count = 0;
  std::erase_if(languages_, [&](const auto& entry) {
    cached_bytes += entry.second->bytes;
    return ++count > kCachedLanguages || cached_bytes > kMaxCachedBytes;
  });
  return compiled;
}

std::shared_ptr<Guide> Guides::Start(std::shared_ptr<text::grammar::Language> language,
                                     bool drops_space, std::string prefix) {
  auto guide = std::make_shared<Guide>(
      *this, text::grammar::Matcher(std::move(language), drops_space, std::move(prefix)));
  guide->SeekMask();
  return guide;
}

std::shared_ptr<const CompiledRules> Guides::Find(const std::string& key) {
  const MutexLock lock(mutex_);
  const auto found =
      std::ranges::find_if(languages_, [&](const auto& one) { return one.first == key; });
  if (found == languages_.end()) return nullptr;
  languages_.splice(languages_.begin(), languages_, found);
  return found->second;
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
