#pragma once

#include "server/model/spec/model_spec.h"

namespace bitsift::model {

// The MTP head of a model that has an MtpSpec, as a model of one layer. It declares an embedding
// and an LM head, whether or not the checkpoint gives it its own.
ModelSpec MtpHeadOf(const ModelSpec& model);

}  // namespace bitsift::model
