// What lies outside the layers: the embedding before them, and the modules of the head after them.
#pragma once

#include <span>
#include <vector>

#include "server/model/blocks/pass.h"

namespace bitsift::model {

// Indexes into what DescribeEnds gives. A module that the model lacks is empty. The final norm is
// the mixer's, if there is one, and otherwise the head's. A tied head has no matrix of its own.
enum EndModule {
  kTokenTable,
  kPositionTable,
  kPerLayerTable,
  kPerLayerProjection,
  kJoin,
  kHeadMixer,
  kLmHead,
  kEndModules
};

std::vector<ModuleSpec> DescribeEnds(const ModelSpec& model);

// The module that holds the head's matrix.
inline EndModule HeadMatrixIn(const ModelSpec& model) {
  return model.head.tied ? kTokenTable : kLmHead;
}

// Points to device memory that it does not own.
struct EndWeights {
  // From the modules of DescribeEnds.
  static EndWeights Of(const ModelSpec& model, std::span<const Projection> modules);

  const Weights* embedding = nullptr;
  const Weights* positions = nullptr;
  const Weights* per_layer_table = nullptr;
  Projection per_layer_projection;
  Projection join;  // with the weights of its two norms as parameters
  Projection head_mixer;
  Projection head;
  // Each is null, or one row that was subtracted from all of its matrix's before rounding.
  const Weights* embedding_mean = nullptr;
  const Weights* head_mean = nullptr;
  const Weights* head_copy = nullptr;  // as RescoreOp::copy
};

// Fills the residual stream, and any per-layer inputs. The arrays have an element for each of the
// pass's tokens.
void RecordEmbedding(const EndWeights& weights, const int32_t* tokens, const int32_t* positions,
                     Pass& pass);

}  // namespace bitsift::model
