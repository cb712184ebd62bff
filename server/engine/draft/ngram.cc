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

}  // namespace

int32_t NgramIndex::Replacement(int32_t token) const {
  const auto found = replacements_.find(token);
  return found == replacements_.end() ? token : found->second;
}

int NgramIndex::MatchLength(std::span<const int32_t> text, int next) const {
  const int most = std::min(next, NgramMatch::kLongest);
  for (int length = 0; length < most; ++length) {
    const int32_t earlier = text[next - 1 - length];
    const int32_t own = text[text.size() - 1 - length];
    if (earlier != own && Replacement(earlier) != own) return length;
  }
  return most;
}

void NgramIndex::FollowCopy(std::span<const int32_t> known) {
  for (auto& [from, to] = *copy_; to < std::ssize(known); ++from, ++to) {
    if (known[from] == known[to]) {
      replacements_.erase(known[from]);
    } else if (Replacement(known[from]) != known[to]) {
      // It was a replacement only if the copy goes on right after it.
      if (to + 1 == std::ssize(known) || known[from + 1] != known[to + 1]) return;
      replacements_[known[from]] = known[to];
    }
  }
}

void NgramIndex::Update(std::span<const int32_t> known) {
  const auto size = static_cast<int>(known.size());
  for (const int end = std::min(size, indexed_ + kMostIndexedAtOnce); indexed_ < end; ++indexed_)
    ForEachNgram(known.first(indexed_), [this](uint32_t hash) { followers_[hash] = indexed_; });

  if (copy_) FollowCopy(known);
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
  if (best) best->token = best->resumes_copy ? Replacement(text[best->next]) : text[best->next];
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
