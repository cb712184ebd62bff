#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "inference/kserve.pb.h"
#include "server/serving/calls/call_log.h"
#include "server/serving/calls/submission.h"
#include "server/serving/models/model_registry.h"

namespace bitsift::kserve {

// One ModelInferRequest, from its tensors to its responses. Not thread-safe.
class Generation {
 public:
  // A call that cannot stream answers once, whatever is asked.
  Generation(CallRecord record, bool can_stream, std::string id = "")
      : record_(std::move(record)), can_stream_(can_stream), id_(std::move(id)) {}

  // These come in turn. The first gives Dispatcher::Prepare's cost of the second, and that a reply
  // for each choice.
  absl::StatusOr<size_t> Read(const inference::ModelInferRequest& message, absl::Time deadline,
                              CallLog& log);
  absl::StatusOr<std::vector<Reply>> Submit(const ModelRegistry& models);

  void Add(int choice, Output& part);

  // Ends one whose replies will not be read.
  void Refuse(const absl::Status& cause) {
    status_ = cause;
    unfinished_ = 0;
  }

  // Of the first choice that failed.
  const absl::Status& status() const { return status_; }
  bool finished() const { return unfinished_ == 0; }
  bool streams() const { return streams_; }
  const CallRecord& record() const { return record_; }

  // What has come since the last one. After a failure it only says whose it is.
  inference::ModelInferResponse TakeResponse();

 private:
  struct Choice {
    Output unsent;
    double cumulative_logprob = 0;
  };

  std::string OutputOf(const std::string& name, const Choice& choice) const;
  std::string LogprobsOf(const Output& output) const;

  CallRecord record_;
  bool can_stream_;
  std::string id_;
  std::string model_;
  Submission submission_;  // until it is submitted
  bool streams_ = false;
  std::string echoed_prompt_;
  std::vector<std::string> outputs_;
  std::optional<Tokenizer> tokenizer_;
  std::vector<Choice> choices_;
  int prompt_tokens_ = 0;
  int unfinished_ = 0;
  size_t held_logprobs_ = 0;
  absl::Status status_;
};

}  // namespace bitsift::kserve
