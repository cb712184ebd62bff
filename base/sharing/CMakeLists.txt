bitsift_library(sharing PUBLIC bitsift_base absl::flat_hash_map)
