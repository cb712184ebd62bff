bitsift_library(model
  SOURCES config.cc decode_buckets.cc device_weights.cc family.cc hang_watch.cc head.cc
          head_rounding.cc kv_cache.cc kv_format.cc layer_pass.cc layout.cc memory_plan.cc model.cc
          precisions.cc probe.cc rope.cc scan_policy.cc self_check.cc step_inputs.cc tensors.cc
          transformer.cc weight_reads.cc weight_source.cc
  PUBLIC bitsift_backend
  PRIVATE bitsift_checkpoint bitsift_reference)
