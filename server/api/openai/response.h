// Replies, in OpenAI's shapes.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/json.h"
#include "server/api/openai/request.h"
#include "server/api/transport/http/http_server.h"
#include "server/serving/models/served_model.h"

namespace bitsift::openai {

// Choices are numbered through all the inputs in turn. It needs neither argument afterwards.
class ResponseWriter {
 public:
  ResponseWriter(const CompletionRequest& request, const ServedModel& model, const std::string& id);

  // Takes the usage of a choice's last part.
  void Count(int choice, const Usage& usage);
  const Usage& usage() const { return usage_; }

  // For a stream: the event of a choice's next part, if it says anything, and those that end it.
  std::string Event(int choice, const Output& part);
  std::string LastEvents() const;

  HttpAnswer Whole(std::span<const Output> choices);

 private:
  struct Progress {
    bool started = false;
    int tokens = 0;
    int64_t characters = 0;    // that the tokens so far have completed
    size_t missing_bytes = 0;  // of the next character, if they have begun it
  };

  OrderedJson Envelope() const;
  OrderedJson Choice(int choice, const Output& part);
  OrderedJson Message(const Output& part, bool first) const;
  OrderedJson ChatLogprobs(const ScoredTokens& tokens) const;
  void AddTextLogprobs(const ScoredTokens& tokens, Progress& progress, OrderedJson& lists) const;
  std::string Echo(int choice, std::span<const int32_t> prompt) const;
  std::string BytesAt(const ScoredTokens& tokens, size_t position, int32_t token) const;

  std::string id_;
  std::string model_;
  int64_t created_;
  bool chat_;
  bool stream_;
  bool streams_usage_;
  bool usage_in_each_event_;
  bool logprobs_;
  int choices_per_input_;
  std::optional<Tokenizer> tokenizer_;
  std::vector<std::string> echoed_texts_;  // if the prompts came as text
  std::vector<Progress> progress_;
  Usage usage_;
};

}  // namespace bitsift::openai
