#include "server/serving/models/model_order.h"

#include <utility>

#include "server/serving/models/draft_loading.h"

namespace bitsift::serving {

model::ModelOrder ToModelOrder(const FetchedModel& fetched) {
  const LoadSettings& settings = fetched.settings;
  model::ModelOptions options = fetched.options;
  options.weights = settings.weights;
  options.kv_type = settings.kv_type;
  options.expert_cache_bytes = settings.expert_cache_mb << 20;
  options.full_head = settings.full_head;
  options.speculation = settings.speculation;
  if (fetched.draft)
    options.draft = {*fetched.draft, DraftWeights(*fetched.draft, settings.weights)};
  options.threads = ThreadCount(settings);
  return {fetched.path, std::move(options)};
}

}  // namespace bitsift::serving
