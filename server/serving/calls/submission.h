// The one way from any API to an engine.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/engine/engine.h"
#include "server/serving/calls/caller.h"

namespace bitsift {

// For one call, over all its inputs.
inline constexpr int kMaxChoices = 128;

// What one call asks of a model.
struct Submission {
  std::vector<Request::Input> inputs;
  int choices = 1;   // for each input
  Request settings;  // with no input and no tenant
  std::string cache_salt;

  size_t replies() const { return inputs.size() * choices; }

  // What to tell Dispatcher::Prepare, if the call had this many bytes. Even a small schema can take
  // long to compile.
  size_t Cost(size_t bytes) const;
};

// Gives a reply for each choice of each input in turn. Choice i has the seed plus i.
absl::StatusOr<std::vector<Reply>> Submit(Engine& engine, const Caller& caller,
                                          Submission submission);

}  // namespace bitsift
