#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "absl/status/statusor.h"
#include "server/engine/reply/composer.h"
#include "server/engine/reply/reply.h"
#include "server/engine/request/tokenized_request.h"
#include "server/engine/stats.h"
#include "server/text/model_text.h"

namespace bitsift::engine {

// Turns a request's tokens into its reply, and decides where the text ends. That happens between
// steps, so the number of tokens never depends on how fast anybody reads.
class Responder final : public SequenceListener {
 public:
  struct Options {
    const text::ModelText* text = nullptr;
    absl::Time arrival;
    size_t max_unread_bytes = 0;
    absl::Duration send_interval;
    Guides* guides = nullptr;
  };

  // `tokenized` is what CheckRequest made of `request`.
  static absl::StatusOr<Responder> Create(const Request& request, const TokenizedRequest& tokenized,
                                          const Options& options);

  // A responder for another choice of the same request. This one must not have heard a token.
  std::unique_ptr<Responder> Clone() const;

  Responder(Responder&&) = default;

  Reply MakeReply() const { return Reply(channel_); }

  absl::Status CheckWanted() const override;
  void OnAdmitted() override { admitted_ = true; }
  std::optional<model::TokenFilter> NextFilter() const override;
  std::unique_ptr<Lookahead> LookAhead() const override;
  void OnAlternatives(const model::Alternatives& alternatives) override;
  bool OnToken(const SampleResult& sample) override;
  void OnEnd(const absl::Status& status, const Usage& usage) override;

  bool guided() const override { return composer_ && composer_->constraints().active(); }
  bool finished() const { return unsent_.finished; }
  Account account() const { return account_; }

  // Adds to `stats` the tokens and latencies since the last call.
  void Count(absl::Time now, ReplyStats& stats);

  // Hands the unsent output to the reader, unless the last part went within the send interval.
  void Send(absl::Time now);

 private:
  Responder() = default;
  Responder(const Responder&) = default;  // shares the channel and any guide

  ScoredTokens& Scores() {
    return prompt_scores_due_ > 0 && unsent_.prompt ? *unsent_.prompt : unsent_;
  }

  std::shared_ptr<ReplyChannel> channel_ = std::make_shared<ReplyChannel>();
  Options options_;
  Account account_ = 0;
  std::optional<absl::Time> last_token_;
  int uncounted_tokens_ = 0;
  bool admitted_ = false;
  bool counted_admission_ = false;
  absl::Time next_send_ = absl::InfinitePast();
  bool scoring_ = false;
  bool logprobs_ = false;
  int alternatives_ = 0;
  int prompt_scores_due_ = 0;  // samples still to come that score the prompt, and are no reply
  std::optional<Composer> composer_;  // unless the request is only scored
  Output unsent_;
};

}  // namespace bitsift::engine
