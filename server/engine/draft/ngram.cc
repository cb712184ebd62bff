#include "server/engine/draft/ngram.h"

#include <algorithm>
#include <bit>
#include <cstdlib>

#include "kernels/random.h"

namespace bitsift::engine {
namespace {

constexpr int kLongestNgram = 8;
constexpr int kMostIndexedAtOnce = 2048;

// An edit may insert up to the first of these many tokens, and delete up to the second.
constexpr int kLongestInsertion = 64;
constexpr int kLongestDeletion = 24;

// Calls visit(hash) for the last 1, 2, 4 and 8 tokens, as far as there are so many.
void ForEachNgram(std::span<const int32_t> text, const auto& visit) {
  uint64_t hash = 0;
  for (size_t length = 1; length <= std::min<size_t>(kLongestNgram, text.size()); ++length) {
    hash = RandomBits(hash, text[text.size() - length]);
    if (std::has_single_bit(length)) visit(static_cast<uint32_t>(hash));
  }
}

// How many of the tokens before index `next` are the text's last ones.
int MatchLength(std::span<const int32_t> text, int next) {
  const int most = std::min(next, NgramMatch::kLongest);
  int length = 0;
  while (length < most && text[next - 1 - length] == text[text.size() - 1 - length]) ++length;
  return length;
}

}  // namespace

void NgramIndex::Update(std::span<const int32_t> known) {
  const auto size = static_cast<int>(known.size());
  for (const int end = std::min(size, indexed_ + kMostIndexedAtOnce); indexed_ < end; ++indexed_)
    ForEachNgram(known.first(indexed_), [this](uint32_t hash) { followers_[hash] = indexed_; });

  while (copy_ && copy_->to < size && known[copy_->from] == known[copy_->to]) {
    ++copy_->from;
    ++copy_->to;
  }
  if (const std::optional<NgramMatch> match = Find(known); match && match->length >= kLongestNgram)
    copy_ = {match->next, size};
}

std::optional<NgramMatch> NgramIndex::Find(std::span<const int32_t> text) const {
  std::optional<NgramMatch> best = FindNearCopy(text);
  ForEachNgram(text, [&](uint32_t hash) {
    const auto found = followers_.find(hash);
    if (found == followers_.end()) return;
    const int length = MatchLength(text, found->second);
    if (length > (best ? best->length : 0)) best = {found->second, length};
  });
  return best;
}

// The index keeps only the latest place of a short n-gram, which is seldom where a copy goes on.
std::optional<NgramMatch> NgramIndex::FindNearCopy(std::span<const int32_t> text) const {
  const auto size = static_cast<int>(text.size());
  if (!copy_ || size - copy_->to > kLongestInsertion) return std::nullopt;
  const int expected = copy_->from + size - copy_->to;
  const auto rank = [expected](const NgramMatch& match) {
    return std::pair(match.length, -std::abs(match.next - expected));
  };
  NgramMatch best;
  for (int next = copy_->from; next <= std::min(expected + kLongestDeletion, size - 1); ++next) {
    const NgramMatch match = {next, MatchLength(text, next), /*resumes_copy=*/true};
    if (rank(match) > rank(best)) best = match;
  }
  return best.length > 0 ? std::optional(best) : std::nullopt;
}

}  // namespace bitsift::engine
