// The device memory of the KV cache, in which each layer has a format of its own.
#pragma once

#include <span>
#include <vector>

#include "server/model/blocks/layer_pass.h"
#include "server/model/checks/kv_format.h"

namespace bitsift {

class KvCache {
 public:
  // The plan must have been made for the types of these formats.
  static absl::StatusOr<KvCache> Create(Backend& backend, const MemoryPlan& plan,
                                        std::span<const KvFormat> formats);

  const LayerCache& layer(int index) const { return layers_[index]; }

 private:
  Buffer pages_;
  Buffer smoothing_;
  std::vector<LayerCache> layers_;
};

}  // namespace bitsift
