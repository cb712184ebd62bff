find_package(OpenSSL 3 REQUIRED COMPONENTS Crypto)

bitsift_library(serving
  PUBLIC bitsift_devices bitsift_engine bitsift_hub bitsift_system
  PRIVATE bitsift_weight_cache OpenSSL::Crypto)
