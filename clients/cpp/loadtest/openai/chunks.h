// The chunks of a streamed completion or chat completion, as OpenAI-compatible servers write them.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "base/json.h"
#include "clients/cpp/loadtest/openai/event_stream.h"
#include "clients/cpp/loadtest/timed_reply.h"

namespace bitsift {

// A chunk may hold several tokens, and only `usage` says how many. So each usage shares its new
// tokens among the chunks since the last one, by their lengths. That is exact if every chunk has a
// usage, or one token.
class ChunkReader {
 public:
  // Takes the next bytes of the body, which came at `time`. An error is DATA_LOSS, and is final.
  absl::Status Feed(std::string_view bytes, double time);

  TimedReply Finish() &&;

 private:
  absl::Status ReadEvent(const ServerEvent& event, double time);
  void ReadChoice(const Json& choice, double time);
  absl::Status ReadUsage(const Json& usage, double time);
  void ShareTokens(int64_t tokens);

  EventStreamParser parser_;
  TimedReply reply_;
  std::vector<int64_t> uncounted_bytes_;  // of each of the last pieces, which no usage has covered
  int64_t counted_tokens_ = 0;
  int64_t output_bytes_ = 0;
  bool has_choices_ = false;
  bool shows_reasoning_ = false;
};

// The message in an error's body, whichever server wrote it, or else the body. Short and printable.
std::string ErrorMessageIn(std::string_view body);

}  // namespace bitsift
