#pragma once

#include "server/model/model.h"
#include "server/serving/models/loading.h"

namespace bitsift::serving {

// The order that LoadModel gives the model library, for a forecast of that load.
model::ModelOrder ToModelOrder(const FetchedModel& fetched);

}  // namespace bitsift::serving
