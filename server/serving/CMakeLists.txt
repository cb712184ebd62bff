find_package(OpenSSL 3 REQUIRED COMPONENTS Crypto)

bitsift_library(serving
  PUBLIC bitsift_devices bitsift_engine bitsift_hub bitsift_system
  PRIVATE bitsift_weight_cache OpenSSL::Crypto)
target_compile_definitions(bitsift_serving PRIVATE
  BITSIFT_VERSION="${PROJECT_VERSION}" BITSIFT_HAS_CUDA="$<IF:$<BOOL:${BITSIFT_HAS_CUDA}>,true,false>")
