// Decides how many tokens each decoding sequence guesses, and from which source. No decision here
// can change a token: a guess is kept only if it equals what the model then samples.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "server/engine/draft/draft.h"
#include "server/engine/draft/draft_model.h"
#include "server/engine/draft/options.h"
#include "server/engine/draft/step_costs.h"

namespace bitsift::engine {

// The steps of a draft runner, for a caller that has no thread or clock.
struct DraftSteps {
  struct Outcome {
    std::span<const model::RunResult> results;
    absl::Duration took;
  };

  model::StepLimits limits;
  std::function<absl::StatusOr<Outcome>(const model::StepPlan&)> run;
};

// What a Speculator keeps for one sequence.
struct Speculating {
  explicit Speculating(bool uses_ngrams) : draft(uses_ngrams) {}

  Draft draft;
  std::optional<DraftModel::Follower> follower;
  int tokens_to_come = 0;  // in the reply, by a rough estimate
  // Under a recurrent state, the tokens that a wrong first guess makes the next step run again.
  int replayed_on_miss = 0;
};

class Speculator {
 public:
  // `limits` are the model's.
  Speculator(const model::StepLimits& limits, SpeculationOptions options,
             std::optional<DraftSteps> steps);

  // The arguments are those of Follower. The result must not outlive the speculator.
  std::unique_ptr<Speculating> Start(const Holding& holding, const model::Steering& steering);

  int longest_draft() const;

  // The most guesses that a step of this size can take on.
  int Budget(int sequences, int tokens) const;

  // A step that only decodes, before it has any guess.
  struct Step {
    int sequences = 0;
    int tokens = 0;
    std::span<Speculating* const> drafts;  // begun, of the sequences that may guess
  };

  // Fills the drafts, and cuts them to the lengths that promise the most tokens a second.
  void Propose(const Step& step);

  // Whether Propose would be likely to leave any guess. It runs no draft step.
  bool MayPay(const Step& step);

  // Takes the time of one of the model's steps, or hears of one that had prompts.
  void RecordStep(int sequences, int tokens, absl::Duration took);
  void RecordPromptStep() { costs_.Interrupt(); }

  int used_draft_pages() const { return model_ ? model_->used_pages() : 0; }

 private:
  struct Prospect {
    double chance = 0;
    double replayed = 0;  // the tokens that it is expected to add to the next step
  };

  // The guesses to verify are the likeliest ones.
  struct Choice {
    int guesses = 0;
    double least_chance = 1;
    double tokens_per_second = 0;
  };

  bool fixed() const { return options_.draft_tokens > 0; }
  void AddFreeGuesses(const Step& step, bool only_strong) const;
  static Prospect ProspectOf(const Speculating& one, int index, double chance);
  void ListProspects(const Step& step);
  int PaddedTokens(int sequences, int tokens) const;
  // Among `prospects_`, after `spent` seconds of drafting.
  Choice Choose(const Step& step, double spent);
  // Lists in `asked_` the sequences for which one more draft step pays.
  void ChooseAsked(const Step& step, double spent);
  bool measured() const { return costs_.measured() && model_costs_.measured(); }
  double DraftStepSeconds(int tokens) const;
  // Returns the seconds that the steps took.
  double AskModel(const Step& step);
  void Cut(const Step& step, const Choice& choice);

  const model::StepLimits limits_;
  const SpeculationOptions options_;
  StepCosts costs_;
  std::optional<DraftSteps> steps_;
  std::optional<DraftModel> model_;
  StepCosts model_costs_;
  int idle_steps_ = 0;  // since the draft runner last ran

  // Members only so that they keep their capacity.
  std::vector<Prospect> prospects_;
  std::vector<Speculating*> able_;
  std::vector<DraftModel::Follower*> asked_;
};

}  // namespace bitsift::engine
