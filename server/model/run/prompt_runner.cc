#include "server/model/run/prompt_runner.h"

#include <algorithm>

#include "base/status.h"
#include "kernels/copies.h"
#include "server/model/run/plan_builder.h"

namespace bitsift::model {

PromptRunner::PromptRunner(Backend& backend, const ModelSpec& model, const ForwardLimits& limits,
                           KvType kv_type)
    : backend_(backend),
      kv_type_(kv_type),
      limits_{.tokens = limits.tokens,
              .sequences = 1,
              .context = limits.context,
              .groups = {StateSpec{}},
              .pages = PagesFor(limits.context),
              .history_pages = PagesFor(limits.context),
              .vocabulary = model.vocabulary,
              .reads_hidden_states = model.is_mtp_head()},
      forward_(model, limits),
      stager_(limits_.groups, nullptr),
      input_bytes_(MaxStepInputBytes(limits_)) {}

absl::Status PromptRunner::Allocate(int threads) {
  RETURN_IF_ERROR(forward_.Allocate(backend_, threads));
  const ModelSpec& model = forward_.pass().model();
  for (int layer = 0; layer < model.layer_count(); ++layer) {
    if (StateLayerOf(model, layer) != layer) shared_pages_[StateLayerOf(model, layer)];
  }
  int64_t page_bytes = 0;
  for (const BlockState& state : DescribeState(model)) {
    const int64_t bytes = state.PageBytes(backend_, kv_type_);
    page_bytes = std::max(page_bytes, bytes);
    if (const auto shared = shared_pages_.find(state.layer); shared != shared_pages_.end()) {
      ASSIGN_OR_RETURN(shared->second, backend_.Allocate(limits_.pages * bytes));
    }
  }
  ASSIGN_OR_RETURN(pages_, backend_.Allocate(limits_.pages * page_bytes));
  ASSIGN_OR_RETURN(staged_, backend_.AllocateStaging(input_bytes_));
  ASSIGN_OR_RETURN(uploaded_, backend_.Allocate(input_bytes_));
  return absl::OkStatus();
}

absl::Status PromptRunner::SetHiddenStates(std::span<const float> states) {
  ASSIGN_OR_RETURN(hidden_states_,
                   CopyToDevice(backend_, std::vector(states.begin(), states.end())));
  hidden_rows_ = static_cast<int>(states.size()) / forward_.pass().model().hidden_size;
  return absl::OkStatus();
}

StateView PromptRunner::StateOf(int layer) const {
  const auto shared = shared_pages_.find(layer);
  return {.batch = inputs_.BatchOf(0),
          .pages = (shared != shared_pages_.end() ? shared->second : pages_).get(),
          .type = kv_type_};
}

const StepInputs& PromptRunner::Begin(std::span<const int32_t> tokens, int input_bits) {
  const Steering plain;
  PlanBuilder builder(limits_);
  builder.AddRun(0, 0, tokens);
  for (int i = 0; i < std::ssize(tokens); ++i) builder.AddSample(i, &plain, /*forced_token=*/0);
  StepPlan plan = builder.TakePlan();
  for (int i = 0; i < std::ssize(plan.hidden_slots); ++i) plan.hidden_slots[i] = i % hidden_rows_;
  std::vector<int32_t> rows;
  inputs_ = stager_.Stage(plan, {}, rows, {staged_.get(), input_bytes_}, uploaded_.get());
  inputs_.hidden_states = As<float>(hidden_states_);
  backend_.Upload(uploaded_.get(), staged_.get(), inputs_.bytes);
  forward_.Begin(inputs_, input_bits);
  return inputs_;
}

}  // namespace bitsift::model
