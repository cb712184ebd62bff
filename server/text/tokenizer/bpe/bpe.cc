#include "server/text/tokenizer/bpe/bpe.h"

#include <sys/mman.h>

#include <algorithm>
#include <memory>

#include "base/check.h"
#include "base/sharing/interruption.h"
#include "base/status.h"
#include "base/utf8.h"
#include "server/text/tokenizer/bpe/byte_tokens.h"

namespace bitsift::text {
namespace {

// The allocator gets memory for a huge word fresh from the kernel, each time. Faulting it in by
// pages of 4 KiB would cost a good part of the time of merging.
template <typename T>
void ReserveInHugePages(std::vector<T>& items, size_t count) {
  constexpr size_t kHugePage = size_t{2} << 20;
  if (count <= items.capacity() || count * sizeof(T) < 2 * kHugePage) return;
  items.reserve(std::max(count, 2 * items.capacity()));
  void* start = items.data();
  size_t bytes = items.capacity() * sizeof(T);
  if (std::align(kHugePage, kHugePage, start, bytes)) {
    madvise(start, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
  }
}

}  // namespace

absl::StatusOr<Bpe> Bpe::Create(BpeVocabulary vocabulary, const StringList& merges,
                                BpeOptions options, absl::flat_hash_set<int32_t> special_ids) {
  Bpe bpe;
  if (!options.unknown_token.empty()) {
    bpe.unknown_id_ = vocabulary.Find(options.unknown_token);
    if (!bpe.unknown_id_) {
      return Invalid("unk_token \"%.60s\" is not in the vocabulary", options.unknown_token);
    }
  }
  for (int byte = 0; byte < 256; ++byte) {
    if (options.byte_level) {
      bpe.byte_ids_[byte] = vocabulary.Find(ToByteLevel(std::string(1, static_cast<char>(byte))));
    } else if (options.byte_fallback) {
      bpe.byte_ids_[byte] = vocabulary.Find(ToFallbackToken(byte));
    }
  }
  bpe.vocabulary_ = std::move(vocabulary);
  bpe.options_ = std::move(options);
  bpe.special_ids_ = std::move(special_ids);
  RETURN_IF_ERROR(bpe.AddMerges(merges));
  return bpe;
}

absl::Status Bpe::AddMerges(const StringList& merges) {
  DCHECK(merges.size() % 2 == 0);
  merged_ids_.resize(merges.size() / 2);
  ranks_.reserve(merged_ids_.size());
  std::string joined;
  for (size_t rank = 0; rank < merged_ids_.size(); ++rank) {
    const std::string_view left = merges[2 * rank];
    const std::string_view right = merges[2 * rank + 1];
    joined.assign(left).append(right);
    const std::optional<int32_t> left_id = vocabulary_.Find(left);
    const std::optional<int32_t> right_id = vocabulary_.Find(right);
    const std::optional<int32_t> merged_id = vocabulary_.Find(joined);
    if (!left_id || !right_id || !merged_id) {
      return Invalid("merge %d (\"%.60s\" + \"%.60s\") needs a token that is not in the vocabulary",
                     rank, left, right);
    }
    merged_ids_[rank] = *merged_id;
    if (!special_ids_.contains(*merged_id)) ranks_[{*left_id, *right_id}] = rank;
  }
  return absl::OkStatus();
}

absl::flat_hash_set<int32_t> Bpe::FindReachable(const absl::flat_hash_set<int32_t>& ids) const {
  absl::flat_hash_set<int32_t> reachable;
  for (int byte = 0; byte < 256; ++byte) {
    // The byte-level spelling of a byte that UTF-8 never has, such as "\u00FC", is free for text.
    const bool is_in_utf8 = byte < 0xC0 || (byte >= 0xC2 && byte <= 0xF4);
    const std::optional<int32_t> id = byte_ids_[byte];
    if ((is_in_utf8 || !options_.byte_level) && id && ids.contains(*id)) reachable.insert(*id);
  }
  for (const int32_t id : merged_ids_) {
    if (ids.contains(id) && !special_ids_.contains(id)) reachable.insert(id);
  }
  if (!options_.byte_level || !options_.ignore_merges) return reachable;
  for (const int32_t id : ids) {
    const std::optional<std::string> word = FromByteLevel(vocabulary_.TokenOf(id));
    const bool is_word = word && !word->empty() && !FindInvalidUtf8(*word);
    if (is_word && !special_ids_.contains(id)) reachable.insert(id);
  }
  return reachable;
}

std::optional<int32_t> Bpe::FindOrdinary(std::string_view token) const {
  const std::optional<int32_t> id = vocabulary_.Find(token);
  return id && special_ids_.contains(*id) ? std::nullopt : id;
}

void Bpe::AppendUnmerged(std::string_view word, std::vector<int32_t>& ids) const {
  const auto byte_id = [this](char byte) { return byte_ids_[static_cast<uint8_t>(byte)]; };
  bool after_unknown = false;
  while (!word.empty()) {
    const std::string_view unit =
        word.substr(0, options_.byte_level ? 1 : CharacterLength(word[0]));
    word.remove_prefix(unit.size());
    const std::optional<int32_t> id = options_.byte_level ? byte_id(unit[0]) : FindOrdinary(unit);
    const bool unknown =
        !id && !std::ranges::all_of(unit, [&](char byte) { return byte_id(byte).has_value(); });
    if (id) {
      ids.push_back(*id);
    } else if (!unknown) {
      for (const char byte : unit) ids.push_back(*byte_id(byte));
    } else if (unknown_id_ && !(after_unknown && options_.fuse_unknown)) {
      ids.push_back(*unknown_id_);
    }
    after_unknown = unknown;
  }
}

void Bpe::OfferMerge(int32_t position, Workspace& workspace) const {
  Workspace::Symbol& symbol = workspace.symbols_[position];
  symbol.rank = kNoMerge;
  if (symbol.next < 0) return;
  const auto merge = ranks_.find(std::pair(symbol.id, workspace.symbols_[symbol.next].id));
  if (merge == ranks_.end()) return;
  symbol.rank = merge->second;
  workspace.queue_.Push({symbol.rank, position});
}

void Bpe::MergeAll(Workspace& workspace) const {
  std::vector<Workspace::Symbol>& symbols = workspace.symbols_;
  workspace.queue_.Start(symbols.size());
  for (int32_t position = 0; position < std::ssize(symbols); ++position) {
    OfferMerge(position, workspace);
  }
  // A word may have megabytes. Whoever is interrupted drops the result, and the workspace.
  constexpr int kMergesBetweenChecks = 1 << 14;
  int64_t merges = 0;
  while (const std::optional<MergeQueue::Merge> merge = workspace.queue_.Pop()) {
    if (++merges % kMergesBetweenChecks == 0 && Interrupted()) return;
    const int32_t upcoming = workspace.queue_.Upcoming();
    __builtin_prefetch(&symbols[std::max(upcoming - 2, 0)]);
    __builtin_prefetch(&symbols[std::min<size_t>(upcoming + 2, symbols.size() - 1)]);

    Workspace::Symbol& left = symbols[merge->position];
    if (left.rank != merge->rank) continue;  // Stale: one of the pair has since been merged.
    Workspace::Symbol& right = symbols[left.next];
    right.rank = kNoMerge;
    left.id = merged_ids_[merge->rank];
    left.next = right.next;
    if (left.next >= 0) symbols[left.next].previous = merge->position;
    if (left.previous >= 0) OfferMerge(left.previous, workspace);
    OfferMerge(merge->position, workspace);
  }
}

void Bpe::Encode(std::string_view word, Workspace& workspace, std::vector<int32_t>& ids) const {
  if (options_.ignore_merges) {
    if (const auto id = FindOrdinary(options_.byte_level ? ToByteLevel(word) : word)) {
      ids.push_back(*id);
      return;
    }
  }
  const size_t first = ids.size();
  ReserveInHugePages(ids, first + word.size());
  AppendUnmerged(word, ids);
  const auto count = static_cast<int32_t>(ids.size() - first);
  if (count < 2) return;

  std::vector<Workspace::Symbol>& symbols = workspace.symbols_;
  ReserveInHugePages(symbols, count);
  symbols.resize(count);
  for (int32_t i = 0; i < count; ++i) symbols[i] = {ids[first + i], i - 1, i + 1, kNoMerge};
  symbols.back().next = -1;
  MergeAll(workspace);
  ids.resize(first);
  for (int32_t i = 0; i >= 0; i = symbols[i].next) ids.push_back(symbols[i].id);
}

}  // namespace bitsift::text
