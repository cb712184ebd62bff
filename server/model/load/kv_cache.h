// The device memory of the KV cache, in which each block has a format of its own.
#pragma once

#include <span>
#include <vector>

#include "server/model/blocks/pass.h"
#include "server/model/checks/kv_format.h"
#include "server/model/load/state_layout.h"
#include "server/model/run/step_inputs.h"

namespace bitsift::model {

class KvCache {
 public:
  // The layout must have been made for the types of these formats.
  static absl::StatusOr<KvCache> Create(Backend& backend, const StateLayout& layout, int64_t pages,
                                        std::span<const KvFormat> formats);

  // `block` counts only the blocks that have state.
  StateView ViewOf(int block, const StepInputs& inputs) const;

 private:
  struct BlockCache {
    int group = 0;
    StateView view;  // with no batch
  };

  Buffer pages_;
  Buffer smoothing_;
  std::vector<BlockCache> blocks_;
};

}  // namespace bitsift::model
