#include "server/model/run/plan_builder.h"

#include <algorithm>
#include <utility>

#include "base/check.h"

namespace bitsift::model {

int32_t PlanBuilder::Pool::Take() {
  CHECK(available() > 0);
  if (freed.empty()) return touched++;
  const int32_t page = freed.back();
  freed.pop_back();
  return page;
}

void PlanBuilder::Table::Trim(StateSpec spec, const StepPlan::Run& run, Pool& pool) {
  for (; !pages.empty() && first + std::ssize(pages) > PagesFor(run.position); pages.pop_back()) {
    pool.freed.push_back(pages.back());
  }
  const int first_read = spec.FirstPage(run.position);
  for (; !pages.empty() && first < first_read; pages.pop_front(), ++first) {
    pool.freed.push_back(pages.front());
  }
  DCHECK(pages.empty() || first == first_read);
  first = first_read;
}

void PlanBuilder::Table::Grow(const StepPlan::Run& run, Pool& pool, std::vector<int32_t>& table) {
  while (first + std::ssize(pages) < PagesFor(run.end())) pages.push_back(pool.Take());
  table.insert(table.end(), pages.begin(), pages.end());
}

PlanBuilder::PlanBuilder(const StepLimits& limits)
    : groups_(limits.groups.begin(), limits.groups.begin() + PagedGroups(limits.groups)),
      recurrent_pages_(RecurrentPages(limits.groups)),
      all_groups_(limits.groups.size()),
      context_(limits.context),
      reads_hidden_states_(limits.reads_hidden_states),
      pool_{.size = limits.pages},
      history_pool_{.size = limits.history_pages} {
  plan_.Clear(all_groups_);
}

int PlanBuilder::MostTokens(int sequence, int position) const {
  int64_t pages = pool_.available() - recurrent_pages_;
  int64_t end_page = history_pool_.available();
  if (const auto found = sequences_.find(sequence); found != sequences_.end()) {
    end_page += std::ssize(found->second.history.pages);
    for (const Table& table : found->second.groups) pages += std::ssize(table.pages);
    pages += std::ssize(found->second.recurrent);
  }
  if (pages < 0) return 0;
  // Every group's table ends at the same page, and a window's lacks those before its first.
  for (const StateSpec& group : groups_) pages += group.FirstPage(position);
  if (!groups_.empty()) end_page = std::min(end_page, pages / std::ssize(groups_));
  const auto end = static_cast<int>(std::min<int64_t>(end_page * kPageTokens, context_));
  return std::max(end - position, 0);
}

void PlanBuilder::AddRun(int sequence, int position, std::span<const int32_t> tokens,
                         Precision precision) {
  const StepPlan::Run run = {position, static_cast<int32_t>(tokens.size()), precision};
  plan_.runs.push_back(run);
  plan_.tokens.insert(plan_.tokens.end(), tokens.begin(), tokens.end());
  if (reads_hidden_states_) plan_.hidden_slots.resize(plan_.tokens.size());

  Tables& tables = sequences_[sequence];
  tables.history.Trim({}, run, history_pool_);
  tables.history.Grow(run, history_pool_, plan_.history_pages);
  tables.groups.resize(groups_.size());
  for (size_t i = 0; i < groups_.size(); ++i) tables.groups[i].Trim(groups_[i], run, pool_);
  for (size_t i = 0; i < groups_.size(); ++i) tables.groups[i].Grow(run, pool_, plan_.pages[i]);
  if (recurrent_pages_ == 0) return;
  while (std::ssize(tables.recurrent) < recurrent_pages_) tables.recurrent.push_back(pool_.Take());
  std::vector<int32_t>& lists = plan_.pages.back();
  for (int list = 0; list < 2; ++list)
    lists.insert(lists.end(), tables.recurrent.begin(), tables.recurrent.end());
}

void PlanBuilder::AddSample(int offset, const Steering* steering, int32_t forced_token,
                            TokenFilter filter) {
  StepPlan::Run& run = plan_.runs.back();
  DCHECK(offset >= 0 && offset < run.length);
  const int32_t token = static_cast<int32_t>(plan_.tokens.size()) - run.length + offset;
  plan_.samples.push_back({token, steering, forced_token, filter});
  ++run.samples;
}

int32_t PlanBuilder::SlotOf(int sequence, int position) const {
  const int32_t page = sequences_.at(sequence).history.pages.at(position / kPageTokens);
  return HistorySlot({&page, 1}, position % kPageTokens);
}

void PlanBuilder::JoinWith(std::span<const int32_t> slots) {
  CHECK(reads_hidden_states_ && std::ssize(slots) == plan_.runs.back().length);
  std::ranges::copy(slots, plan_.hidden_slots.end() - std::ssize(slots));
}

StepPlan PlanBuilder::TakePlan() {
  StepPlan plan = std::exchange(plan_, {});
  plan_.Clear(all_groups_);
  return plan;
}

}  // namespace bitsift::model
