// What the messages of bitsift.v1 mean for a model, apart from how they travel.
#pragma once

#include "absl/status/statusor.h"
#include "bitsift/v1/inference.pb.h"
#include "server/engine/request/request.h"
#include "server/serving/models/model_registry.h"

namespace bitsift::api {

// These check only that there is an input. The engine checks the values, for every API alike.
absl::StatusOr<engine::Request> ToRequest(const v1::GenerateRequest& message);
absl::StatusOr<engine::Request> ToRequest(const v1::ScoreRequest& message);

v1::GenerateResponse ToGenerateResponse(engine::Output output);
v1::ScoreResponse ToScoreResponse(const engine::Output& output);

// The calls that need no engine.
absl::StatusOr<v1::TokenizeResponse> Answer(const serving::ServedModel& model,
                                            const v1::TokenizeRequest& request);
absl::StatusOr<v1::DetokenizeResponse> Answer(const serving::ServedModel& model,
                                              const v1::DetokenizeRequest& request);
v1::ListModelsResponse ListModels(const serving::ModelRegistry& models);

v1::Model ToMessage(const serving::ServedModel& model);

}  // namespace bitsift::api
