find_package(OpenSSL 3 REQUIRED COMPONENTS Crypto)

bitsift_library(system PUBLIC bitsift_base absl::time PRIVATE OpenSSL::Crypto)
