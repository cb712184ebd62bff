// Orthogonal changes of coordinates, folded into the weights. They leave a model's function as it
// was, and spread each outlier over all channels. A row vector x becomes x * rotation.
#pragma once

#include "server/quantize/run/host_model.h"

namespace bitsift::quantizer {

// Of any size. It leaves a vector of ones as it is, so a layer norm's centring commutes with it.
// Stored folders name it by its size and seed, so it must never change.
Matrix RandomRotation(int64_t size, uint64_t seed);

// A norm after a block weighs the residual's own channels, and no matrix follows to absorb that.
bool CanRotateResidual(const model::ModelSpec& spec);

// A gate for each value weighs the values' own channels, and keys must stay as RoPE expects them.
// A gate for a whole head, and a norm with no weights, commute with a rotation.
bool CanRotateValues(const model::AttentionSpec& attention);

// Rotates the residual stream as one block reads and writes it. The weights of the block's norm
// move into the matrices that read the norm.
void RotateBlock(const Rotation& rotation, const model::LayerLayout& layout, size_t block,
                 HostModules& layer, ThreadPool& pool);

// Rotates the residual stream in the embedding and the head. A tied head gets a mixer, which takes
// the final norm's weights.
void RotateEnds(const Rotation& rotation, HostModules& ends, ThreadPool& pool);

// Gives a tied head its mixer, for an embedding and a stream that `rotation` has turned.
void AddMixer(const Rotation& rotation, HostModules& ends, ThreadPool& pool);

// Turns each head's values, and turns them back in attention's output matrix.
void RotateValues(const Rotation& rotation, const model::AttentionSpec& attention,
                  const model::BlockModules& block, HostModules& layer, ThreadPool& pool);

}  // namespace bitsift::quantizer
