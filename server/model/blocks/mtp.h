// The operations by which a model hands its hidden states to its MTP head.
#pragma once

#include "server/model/blocks/pass.h"

namespace bitsift::model {

// Some rows of the array in which a model keeps hidden states, on the device.
struct HiddenRows {
  float* states = nullptr;         // [any][hidden size]
  const int32_t* slots = nullptr;  // the rows
};

ModuleSpec DescribeJoin(const JoinSpec& join, const ModuleBuilder& builder);

// Replaces each token's embedding, in the residual stream, by its join with the token's row.
void RecordJoin(const Projection& join, HiddenRows rows, Pass& pass);

// Writes the final norm of `count` tokens' residuals to their rows, unless a slot is kNoRow.
// `tokens` has their indexes, or is null for the first ones. The stream stays as it is.
void RecordHiddenStates(const Norm& final_norm, const int32_t* tokens, int count, HiddenRows rows,
                        Pass& pass);

}  // namespace bitsift::model
