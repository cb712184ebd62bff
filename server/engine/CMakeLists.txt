bitsift_library(engine
  PUBLIC bitsift_model bitsift_sharing bitsift_text absl::flat_hash_map absl::synchronization
         absl::time)
