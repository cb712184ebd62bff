#pragma once

#include <string>

#include "kernels/gpu_options.h"
#include "server/model/model.h"

namespace bitsift {

// What every command that loads a model takes.
struct ModelFlags {
  std::string model;  // a folder, or a Hugging Face name
  std::string device = "auto";
  GpuOptions gpu;
  int threads = 0;  // 0: one for each core
  WeightOptions weights;
  KvType kv_type = KvType::kF16;
  int64_t expert_cache_mb = 0;
  bool full_head = false;
};

}  // namespace bitsift
