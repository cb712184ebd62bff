// The device memory of the KV cache and of recurrent states. Each layer has a format of its own.
#pragma once

#include <span>
#include <vector>

#include "server/model/blocks/block_state.h"
#include "server/model/checks/kv_format.h"
#include "server/model/load/state_layout.h"
#include "server/model/run/step_inputs.h"

namespace bitsift::model {

class KvCache {
 public:
  // The layout must have been made for the types of these formats.
  static absl::StatusOr<KvCache> Create(Backend& backend, const StateLayout& layout, int64_t pages,
                                        std::span<const KvFormat> formats);

  StateView ViewOf(int layer, const StepInputs& inputs) const;

 private:
  struct LayerCache {
    int group = 0;
    StateView view;  // with no batch
  };

  Buffer pages_;
  Buffer smoothing_;
  std::vector<LayerCache> layers_;
};

}  // namespace bitsift::model
