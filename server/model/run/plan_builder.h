// Plans for callers that have a model to themselves and no scheduler: checks, scoring and tests.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <span>
#include <vector>

#include "server/model/run/step.h"

namespace bitsift::model {

// Builds one step's plan after another, and keeps each sequence's page tables between them. The
// caller numbers the sequences. They share no page, and new pages have the lowest ids.
class PlanBuilder {
 public:
  explicit PlanBuilder(const StepLimits& limits);

  // The longest run of `sequence` at `position` that the context and the pages have room for. A
  // sequence that is alone always has room for a token, up to the end of the context.
  int MostTokens(int sequence, int position) const;

  // Adds a run of at most MostTokens. A sequence has at most one run in a step, which continues its
  // last one, or starts the sequence afresh at position 0.
  void AddRun(int sequence, int position, std::span<const int32_t> tokens,
              Precision precision = Precision::kFull);

  // Adds a sample after the token at `offset` in the last run. `steering` and `filter` must live
  // until the plan has been submitted.
  void AddSample(int offset, const Steering* steering, int32_t forced_token = kNoToken,
                 TokenFilter filter = {});

  // The HistorySlot of a position that `sequence` has had in a run.
  int32_t SlotOf(int sequence, int position) const;

  // For an MTP head, with slots of its model. The first joins the last run's tokens with these
  // hidden states, and not all with that of slot 0. The second keeps that of the last sample.
  void JoinWith(std::span<const int32_t> slots);
  void KeepHiddenState(int32_t slot) { plan_.samples.back().hidden_slot = slot; }

  // Returns the plan, and starts that of the next step.
  StepPlan TakePlan();

  // Every page id that a plan has had is below this.
  int touched_pages() const { return pool_.touched; }

 private:
  struct Pool {
    int available() const { return size - touched + static_cast<int>(freed.size()); }
    int32_t Take();

    int size = 0;
    int touched = 0;
    std::vector<int32_t> freed;
  };

  // The pages of a sequence in one group, from the one at index `first`.
  struct Table {
    // Frees the pages that `run` does not read.
    void Trim(StateSpec spec, const StepPlan::Run& run, Pool& pool);
    // Takes the pages that `run` lacks, and appends all of its pages to `table`.
    void Grow(const StepPlan::Run& run, Pool& pool, std::vector<int32_t>& table);

    int first = 0;
    std::deque<int32_t> pages;
  };

  struct Tables {
    Table history;
    std::vector<Table> groups;       // that keep positions
    std::vector<int32_t> recurrent;  // the pages of any recurrent state, which runs change in place
  };

  std::vector<StateSpec> groups_;  // that keep positions
  int recurrent_pages_;
  size_t all_groups_;
  int context_;
  bool reads_hidden_states_;
  Pool pool_;
  Pool history_pool_;
  std::map<int, Tables> sequences_;
  StepPlan plan_;
};

}  // namespace bitsift::model
