#include "server/model/run/step.h"

#include <algorithm>

#include "base/check.h"

namespace bitsift::model {

int StateSpec::PagesToRun(int context) const {
  // Long enough to keep a GPU busy, and half of what a window of 1,024 takes anyway.
  constexpr int kLongestReservedChunk = 512;
  if (recurrent_pages > 0) return 2 * recurrent_pages;
  if (window == 0 || window >= context) return PagesFor(context);
  const int chunk = std::min(window, kLongestReservedChunk);
  // The chunk may start inside a page, and the window is held from the start of that page.
  return std::min(PagesFor(context), PagesFor(window - 1) + PagesFor(chunk) + 1);
}

int64_t PagesForContext(std::span<const StateSpec> groups, int context) {
  int64_t pages = 0;
  for (const StateSpec& group : groups) pages += group.PagesToRun(context);
  return pages;
}

int RecurrentPages(std::span<const StateSpec> groups) {
  return groups.empty() ? 0 : groups.back().recurrent_pages;
}

int PagedGroups(std::span<const StateSpec> groups) {
  return static_cast<int>(groups.size()) - (RecurrentPages(groups) > 0 ? 1 : 0);
}

int ContextForPages(std::span<const StateSpec> groups, int64_t pages, int most) {
  int fits = 0;
  while (fits < most) {
    const int middle = most - (most - fits) / 2;
    if (PagesForContext(groups, middle) <= pages) {
      fits = middle;
    } else {
      most = middle - 1;
    }
  }
  return fits;
}

int64_t HistoryPagesFor(std::span<const StateSpec> groups, int64_t pages, int context,
                        int sequences) {
  const int64_t longest = PagesFor(context);
  // A history page is of use only beside a page of every group that keeps all positions.
  const int64_t paged_groups = std::ranges::count(groups, StateSpec{});
  if (paged_groups > 0) return std::max(longest, pages / paged_groups);

  // Otherwise a whole context's history goes with one window, or state, of each group. Under tiny
  // windows that would be vast, so the cache gets only as many such contexts as can run.
  int64_t window_pages = RecurrentPages(groups);
  for (const StateSpec& group : groups) window_pages += PagesFor(std::min(group.window, context));
  const int64_t filling_the_pool = pages * longest / std::max<int64_t>(window_pages, 1);
  const int64_t most = std::min<int64_t>(std::max(pages, 2 * longest * sequences), kMaxPoolPages);
  return std::max(longest, std::min(filling_the_pool, most));
}

void StepPlan::Clear(size_t groups) {
  runs.clear();
  tokens.clear();
  samples.clear();
  hidden_slots.clear();
  history_pages.clear();
  pages.resize(groups);
  for (std::vector<int32_t>& table : pages) table.clear();
  always_scans = never_scans = false;
}

void StepResults::Reset(const StepPlan& plan) {
  const auto wants_alternatives = [](const StepPlan::Sample& sample) {
    return sample.steering->wants_alternatives;
  };
  samples_.resize(plan.samples.size());
  alternatives_.resize(std::ranges::any_of(plan.samples, wants_alternatives) ? samples_.size() : 0);
  runs_.clear();
  size_t first = 0;
  for (const StepPlan::Run& run : plan.runs) {
    RunResult& result = runs_.emplace_back(RunResult{samples().subspan(first, run.samples)});
    if (!alternatives_.empty()) result.alternatives = alternatives().subspan(first, run.samples);
    first += run.samples;
  }
  DCHECK(first == samples_.size());
}

}  // namespace bitsift::model
