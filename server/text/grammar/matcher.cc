#include "server/text/grammar/matcher.h"

#include <algorithm>
#include <bit>
#include <span>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/types/span.h"
#include "base/status.h"

namespace bitsift::text::grammar {
namespace {

std::vector<int32_t> ListIfFew(std::span<const uint32_t> bits) {
  std::vector<int32_t> tokens;
  for (size_t word = 0; word < bits.size(); ++word) {
    for (uint32_t left = bits[word]; left != 0; left &= left - 1) {
      if (tokens.size() == TokenMask::kMostListed) return {};
      tokens.push_back(32 * word + std::countr_zero(left));
    }
  }
  return tokens;
}

std::optional<int32_t> FindForced(std::span<const int32_t> listed, const TokenTrie& tokens) {
  // The bytes on which no two tokens differ.
  std::string_view shared;
  size_t most = SIZE_MAX;
  for (const int32_t token : listed) {
    const std::string_view bytes = tokens.Bytes(token);
    if (bytes.empty()) return std::nullopt;  // The text may end.
    const auto [own, other] = std::ranges::mismatch(bytes, shared);
    if (own != bytes.end() && other != shared.end()) most = own - bytes.begin();
    shared = (bytes.size() > shared.size() ? bytes : shared).substr(0, most);
  }
  std::optional<int32_t> longest;
  for (const int32_t token : listed) {
    const size_t size = tokens.Bytes(token).size();
    if (size <= shared.size() && (!longest || size > tokens.Bytes(*longest).size()))
      longest = token;
  }
  return longest;
}

State ReadText(Automaton& automaton, State state, std::string_view text) {
  for (const char byte : text) state = automaton.Next(state, byte);
  return state;
}

}  // namespace

struct Language::Cache {
  explicit Cache(const Language& language) : automaton(language.grammar_), meter(language.meter_) {
    Report();
  }
  Cache(const Cache&) = delete;
  Cache& operator=(const Cache&) = delete;
  ~Cache() {
    if (meter) meter->Add(-reported_bytes);
  }

  size_t bytes() const { return automaton.bytes() + mask_bytes; }

  void Report() {
    const auto now = static_cast<int64_t>(bytes());
    if (meter) meter->Add(now - std::exchange(reported_bytes, now));
  }

  // Caches the mask of `state`. Equal masks are stored once: many states share one, as do those
  // inside a string that is far from its maxLength.
  std::shared_ptr<const TokenMask> Keep(State state, std::vector<uint32_t> bits,
                                        const TokenTrie& tokens) {
    auto found = distinct.find(bits);
    if (found == distinct.end()) {
      const auto mask = std::make_shared<TokenMask>(TokenMask{.bits = std::move(bits)});
      mask->listed = ListIfFew(mask->bits);
      mask->forced = FindForced(mask->listed, tokens);
      mask_bytes += sizeof(int32_t) * (mask->bits.size() + mask->listed.capacity());
      found = distinct.emplace(mask->bits, mask).first;
    }
    return masks[state] = found->second;
  }

  Automaton automaton;
  absl::flat_hash_map<State, std::shared_ptr<const TokenMask>> masks;
  absl::flat_hash_map<absl::Span<const uint32_t>, std::shared_ptr<const TokenMask>> distinct;
  size_t mask_bytes = 0;
  const std::shared_ptr<CacheMeter> meter;
  int64_t reported_bytes = 0;
};

Language::Language(Grammar grammar, std::shared_ptr<const TokenTrie> tokens, size_t cache_bytes,
                   std::shared_ptr<CacheMeter> meter)
    : grammar_(std::make_shared<const Grammar>(std::move(grammar))),
      tokens_(std::move(tokens)),
      cache_bytes_(cache_bytes),
      meter_(std::move(meter)),
      cache_(std::make_shared<Cache>(*this)) {}

bool Language::MayStartWith(std::string_view text) const {
  Automaton automaton(grammar_);
  automaton.AllowSteps(Matcher::kMaxSteps);
  return ReadText(automaton, automaton.start(), text) != kDead;
}

bool Language::Matches(std::string_view text) const {
  Automaton automaton(grammar_);
  automaton.AllowSteps(Matcher::kMaxSteps);
  return automaton.Accepts(ReadText(automaton, automaton.start(), text));
}

void Matcher::CatchUp() {
  if (cache_ == nullptr) {
    cache_ = language_->cache_;
    state_ = cache_->automaton.start();
  }
  if (!unread_token_) return;
  const int32_t token = *std::exchange(unread_token_, std::nullopt);
  std::string_view bytes = language_->tokens_->Bytes(token);
  if (std::exchange(drops_space_, false) && bytes.starts_with(' ')) bytes.remove_prefix(1);
  // The walk that made the last mask has filled in this part of the table.
  const State next = ReadText(cache_->automaton, state_, bytes);
  state_ = next != kDead
               ? next
               : ReadText(cache_->automaton, state_, language_->tokens_->BytesAsText(token));
}

std::shared_ptr<const TokenMask> Matcher::FindMask() {
  if (!prefix_.empty() || !language_->mutex_.TryLock()) return nullptr;
  const MutexLock lock(language_->mutex_, std::adopt_lock);
  CatchUp();
  const auto found = cache_->masks.find(MaskKey());
  return found == cache_->masks.end() ? nullptr : found->second;
}

absl::StatusOr<std::shared_ptr<const TokenMask>> Matcher::BuildMask() {
  const MutexLock lock(language_->mutex_);
  CatchUp();
  std::shared_ptr<Language::Cache>& newest = language_->cache_;
  const bool is_tight = language_->meter_ != nullptr && language_->meter_->tight();
  if (newest->bytes() > language_->cache_bytes_ / (is_tight ? 16 : 1)) {
    newest = std::make_shared<Language::Cache>(*language_);
  }
  const absl::Cleanup report = [&cache = *newest] { cache.Report(); };
  Automaton& automaton = newest->automaton;
  automaton.AllowSteps(kMaxSteps);
  if (cache_ != newest) state_ = automaton.Import(std::exchange(cache_, newest)->automaton, state_);
  state_ = ReadText(automaton, state_, std::exchange(prefix_, {}));
  if (const auto found = cache_->masks.find(MaskKey()); found != cache_->masks.end()) {
    return found->second;
  }

  std::vector<uint32_t> bits = language_->tokens_->Allowed(automaton, state_, drops_space_);
  if (automaton.exhausted()) {
    return Invalid("the format is too ambiguous: the text so far can be read in too many ways");
  }
  if (std::ranges::count(bits, 0U) == std::ssize(bits)) {
    return absl::FailedPreconditionError(
        "no token of this model spells what the format needs next");
  }
  return cache_->Keep(MaskKey(), std::move(bits), *language_->tokens_);
}

}  // namespace bitsift::text::grammar
