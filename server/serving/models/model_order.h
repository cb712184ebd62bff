#pragma once

#include "server/model/model.h"
#include "server/serving/models/loading.h"

namespace bitsift::serving {

// What the model library is asked for, by a load or by a forecast of one.
model::ModelOrder ToModelOrder(const FetchedModel& fetched);

}  // namespace bitsift::serving
