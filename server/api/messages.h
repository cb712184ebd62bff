// What the messages of bitsift.v1 mean for a model, apart from how they travel.
#pragma once

#include <cstddef>

#include "absl/status/statusor.h"
#include "bitsift/v1/inference.pb.h"
#include "server/engine/model_registry.h"
#include "server/engine/request.h"

namespace bitsift {

// Refuses a request to the engine, or with a chat, that is too large to hold an input that fits the
// longest context. Parsed, a message of many tiny fields takes over twenty times its size.
absl::Status CheckRequestSize(const ModelRegistry& models, size_t bytes);

// These check only that there is an input. The engine checks the values, for every API alike.
absl::StatusOr<Request> ToRequest(const v1::GenerateRequest& message);
absl::StatusOr<Request> ToRequest(const v1::ScoreRequest& message);

v1::GenerateResponse ToGenerateResponse(Output output);
v1::ScoreResponse ToScoreResponse(const Output& output);

// The calls that need no engine.
absl::StatusOr<v1::TokenizeResponse> Answer(const ServedModel& model,
                                            const v1::TokenizeRequest& request);
absl::StatusOr<v1::DetokenizeResponse> Answer(const ServedModel& model,
                                              const v1::DetokenizeRequest& request);
v1::ListModelsResponse ListModels(const ModelRegistry& models);

v1::Model ToMessage(const ServedModel& model);

}  // namespace bitsift
