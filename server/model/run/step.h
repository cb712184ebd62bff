// What the engine needs of a model: to run steps over pages of state that the engine hands out.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/ops/ops.h"

namespace bitsift::model {

inline constexpr int kMaxAllowedTokens = 1 << 15;
inline constexpr int kMaxBiases = 1024;
inline constexpr int kMaxAlternatives = 20;
inline constexpr int kMaxPoolPages = 1 << 26;  // so that a token's slot fits 31 bits

constexpr int PagesFor(int tokens) {
  return tokens / kPageTokens + (tokens % kPageTokens > 0 ? 1 : 0);
}

// What a group of layers keeps of a sequence's past. One page holds kPageTokens positions of all
// the layers of one group.
struct StateSpec {
  // 0 keeps every position. Otherwise a sliding window, as in AttentionOp::window.
  int window = 0;
  // If not 0, the group keeps no positions, but a recurrent state of this many pages.
  int recurrent_pages = 0;

  // The index, in its sequence, of the first page that a token at `position` reads.
  constexpr int FirstPage(int position) const {
    return AttentionOp{.window = window}.FirstSeenFrom(position) / kPageTokens;
  }

  // The length of the page table of a run from `position` to `end`.
  constexpr int TablePages(int position, int end) const {
    return recurrent_pages > 0 ? 2 * recurrent_pages : PagesFor(end) - FirstPage(position);
  }

  // The pages to count on for a sequence of `context` positions. A window's leave room for a chunk
  // of a prompt beside the window itself; a longer chunk runs only if there are pages to spare. A
  // recurrent state's leave room for the snapshot that a sequence goes on from.
  int PagesToRun(int context) const;

  bool operator==(const StateSpec&) const = default;
};

// The fewest pages with which one sequence of `context` positions always runs to its end.
int64_t PagesForContext(std::span<const StateSpec> groups, int context);

// The pages of one recurrent state, and the number of groups that keep positions.
int RecurrentPages(std::span<const StateSpec> groups);
int PagedGroups(std::span<const StateSpec> groups);

// The longest context, up to `most`, for which `pages` are enough. 0 if there is none.
int ContextForPages(std::span<const StateSpec> groups, int64_t pages, int most);

// How many history pages go with a pool of `pages`, so that history is seldom what runs out first.
int64_t HistoryPagesFor(std::span<const StateSpec> groups, int64_t pages, int context,
                        int sequences);

// Where a position is in a sequence whose history table is `pages`.
constexpr int32_t HistorySlot(std::span<const int32_t> pages, int position) {
  return pages[position / kPageTokens] * kPageTokens + position % kPageTokens;
}

// Fixed when a model is loaded.
struct StepLimits {
  int tokens = 0;     // in a step; at least `sequences`
  int sequences = 0;  // in a step
  int context = 0;    // positions in a sequence
  // Several groups may have equal specs, and only the last can be recurrent. All of them draw page
  // ids from one pool.
  std::vector<StateSpec> groups;
  int pages = 0;  // in that pool; at least PagesForContext(groups, context)
  // The token ids that penalties read have a pool of their own, so that they outlive the pages that
  // a window frees. At least PagesFor(context).
  int history_pages = 0;
  int vocabulary = 0;  // token ids are below this
  // Whether Submit returns before the step is done, so that planning one ahead hides the host.
  bool asynchronous = false;
  Codec codec = Codec::kF32;  // of the layers. Only with kInt4Plus4 may a run be coarse.
  // If not 0, LongRoPE turns all the keys of a sequence by other angles once it is longer than
  // this.
  int short_context = 0;
  // The most guesses that a step may verify, and that one of its runs may. 0 without speculation.
  int drafts = 0;
  int longest_draft = 0;
  // For an MTP head. Its token at position p is its model's at p + 1, and is joined with that
  // model's hidden state at p. The model keeps a hidden state for each slot of its token history.
  bool reads_hidden_states = false;
};

// How a request's tokens are picked. It is made once, and each of the request's samples points to
// it.
struct Steering {
  SamplingSettings settings;
  int32_t prompt_tokens = 0;  // where the reply starts, for the penalties
  bool wants_logprob = false;
  bool wants_alternatives = false;  // only with `wants_logprob`
  // If not empty, the only tokens that may be drawn: ascending, and at most kMaxAllowedTokens.
  std::vector<int32_t> allowed_tokens;
  std::vector<LogitBias> biases;  // at most kMaxBiases, of distinct tokens
  int16_t draw_offset = 0;        // as in SampleRequest
};

// The tokens that a format allows at one sample, in place of Steering::allowed_tokens. At most one
// of the two forms is set.
struct TokenFilter {
  std::span<const int32_t> listed;  // as Steering::allowed_tokens
  std::span<const uint32_t> mask;   // as MaskOp takes it, in place of a long list
};

// One step's work, as flat arrays that keep their capacity from step to step.
struct StepPlan {
  // A sequence's part: `length` consecutive tokens, the first at `position`.
  struct Run {
    int32_t position = 0;
    int32_t length = 0;
    Precision precision = Precision::kFull;
    // Whether the run takes LongRoPE's short factors, as its cached keys did. Such a run ends
    // within StepLimits::short_context.
    bool short_rope = false;
    int32_t samples = 0;  // how many of the plan's are this run's
    int32_t drafts = 0;   // how many of its last tokens are guesses, each of which has a sample

    int32_t end() const { return position + length; }
  };

  // Besides those that follow its drafts, at most one sample of a run is drawn under biases,
  // allowed tokens or a filter.
  struct Sample {
    int32_t token = 0;  // the index in `tokens` of the token that the sample follows
    const Steering* steering = nullptr;
    int32_t forced_token = kNoToken;  // if set, it is the result, and nothing is drawn
    TokenFilter filter;
    // For an MTP head: the HistorySlot of its model that gets the head's own hidden state, from
    // which a later step guesses one token further. kNoRow for none.
    int32_t hidden_slot = kNoRow;
  };

  // Makes it a plan of no runs, for a model with so many groups.
  void Clear(size_t groups);

  std::vector<Run> runs;
  // The arrays below have each run's part in turn.
  std::vector<int32_t> tokens;  // One that the previous step samples is a PendingToken.
  std::vector<Sample> samples;  // at most StepLimits::tokens, and perhaps none
  // Only for an MTP head: for each token, the HistorySlot of the hidden state that goes with it.
  std::vector<int32_t> hidden_slots;
  // A run's history table lists the pages from position 0 up to that of the run's last token.
  std::vector<int32_t> history_pages;
  // For each group. A run's table starts at the group's FirstPage(run.position), and ends as the
  // history table does. Steps run in order, so a page that one step reads for the last time may be
  // written by the next, even while the first is in flight. A recurrent group's table is as
  // RecurrentState has it.
  std::vector<std::vector<int32_t>> pages;
  // For checks: every sample that can use the selective head does, whether or not that pays.
  bool always_scans = false;
  bool never_scans = false;
};

// The likeliest tokens at a sample, in no order. A smaller vocabulary leaves the rest impossible.
using Alternatives = std::array<TokenLogprob, kMaxAlternatives>;

struct RunResult {
  std::span<const SampleResult> samples;
  std::span<const Alternatives> alternatives;  // one for each sample, if any of them wants them
};

// Where a runner keeps the results of one step.
class StepResults {
 public:
  // Makes room for the results of `plan`, for the runner to fill in.
  void Reset(const StepPlan& plan);

  // For each of the plan's samples. There are no alternatives unless a sample wants them.
  std::span<SampleResult> samples() { return samples_; }
  std::span<Alternatives> alternatives() { return alternatives_; }

  // Those samples and alternatives, divided among the plan's runs.
  std::span<const RunResult> runs() const { return runs_; }

 private:
  std::vector<SampleResult> samples_;
  std::vector<Alternatives> alternatives_;
  std::vector<RunResult> runs_;
};

// One thread at a time may use it.
class StepRunner {
 public:
  static constexpr int kMaxStepsInFlight = 2;

  virtual ~StepRunner() = default;

  virtual const StepLimits& limits() const = 0;

  // Queues a step of at least one token. Steps run in order. Neither the plan nor what it points to
  // is needed afterwards.
  virtual void Submit(const StepPlan& plan) = 0;

  // Waits for the oldest step in flight, and returns a result for each of its runs, valid until the
  // next Submit or Collect. An error is the device's, and final.
  virtual absl::StatusOr<std::span<const RunResult>> Collect() = 0;

  // The bytes of packed weights that all steps so far have needed.
  virtual int64_t decoded_bytes() const { return 0; }

  // A draft model or an MTP head, or null. It has the same vocabulary and pages of its own, and the
  // steps of the two runners run in one order.
  virtual StepRunner* draft_runner() { return nullptr; }
};

}  // namespace bitsift::model
