// Checkpoints of one family name and arrange some tensors in several ways. This finds out which.
#pragma once

#include <deque>
#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "server/checkpoint/common/contents.h"
#include "server/model/spec/model_spec.h"

namespace bitsift::model {

using TensorsByName = std::map<std::string, const checkpoint::StoredWeight*>;

// Whether a stored tensor is a buffer, or belongs to another part of the checkpoint than `model`,
// such as a vision tower or an MTP head.
bool IsUnused(const std::string& stored, const ModelSpec& model);

// Whether a stored tensor belongs to an MTP head, even to one that we cannot run.
bool IsOfMtpHead(const std::string& stored, const ModelSpec& model);

// The checkpoint's weights that are used, by the names that the model's modules give them.
absl::StatusOr<TensorsByName> NameWeights(const checkpoint::Checkpoint& checkpoint,
                                          const ModelSpec& model);

// Sets each block's form of storage to that of `weights`. A tensor that no form of a block can use
// as it is stored is replaced by ones that are derived from it, which go to `derived`.
absl::Status MatchStoredForms(ModelSpec& model, TensorsByName& weights,
                              std::deque<checkpoint::StoredWeight>& derived);

}  // namespace bitsift::model
