bitsift_library(engine
  SOURCES benchmark.cc check_request.cc engine.cc guide.cc model_registry.cc page_pool.cc reply.cc
          reply_channel.cc reply_group.cc request.cc responder.cc scheduler.cc sequence.cc
          worker_pool.cc
  PUBLIC bitsift_backend bitsift_text absl::flat_hash_map absl::synchronization absl::time)
