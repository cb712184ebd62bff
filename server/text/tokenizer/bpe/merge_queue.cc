#include "server/text/tokenizer/bpe/merge_queue.h"

#include <algorithm>

#include "base/check.h"

namespace bitsift::text {

void MergeQueue::Start(size_t symbols) {
  DCHECK(due_.empty() && sweep_.empty() && waiting_.empty());
  constexpr size_t kLongWord = 4096;
  sweep_rank_ = symbols < kLongWord ? UINT32_MAX : 0;
}

void MergeQueue::Push(Merge merge) {
  if (merge.rank <= sweep_rank_) {
    due_.push(merge);
    return;
  }
  std::vector<int32_t>& positions = waiting_[merge.rank];
  if (positions.empty()) waiting_ranks_.push(merge.rank);
  positions.push_back(merge.position);
}

std::optional<MergeQueue::Merge> MergeQueue::Pop() {
  if (due_.empty() && sweep_.empty()) {
    if (waiting_ranks_.empty()) return std::nullopt;
    sweep_rank_ = waiting_ranks_.top();
    waiting_ranks_.pop();
    sweep_ = std::move(waiting_.extract(sweep_rank_).mapped());
    // The list is a few ascending runs, one for each sweep that added to it, and often only one.
    if (!std::ranges::is_sorted(sweep_)) std::ranges::stable_sort(sweep_);
    std::ranges::reverse(sweep_);
  }
  if (!sweep_.empty()) {
    const Merge next{sweep_rank_, sweep_.back()};
    if (due_.empty() || next < due_.top()) {
      sweep_.pop_back();
      return next;
    }
  }
  const Merge next = due_.top();
  due_.pop();
  return next;
}

}  // namespace bitsift::text
