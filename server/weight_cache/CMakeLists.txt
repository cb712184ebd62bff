find_package(ZLIB REQUIRED)

bitsift_library(weight_cache
  PUBLIC bitsift_quant bitsift_system absl::time
  PRIVATE bitsift_checkpoint ZLIB::ZLIB)
