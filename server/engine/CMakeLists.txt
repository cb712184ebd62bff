bitsift_library(engine
  SOURCES benchmark.cc check_request.cc engine.cc model_registry.cc page_pool.cc reply.cc
          reply_channel.cc responder.cc scheduler.cc sequence.cc
  PUBLIC bitsift_backend bitsift_text absl::flat_hash_map absl::time)
