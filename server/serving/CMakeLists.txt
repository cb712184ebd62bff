find_package(OpenSSL 3 REQUIRED COMPONENTS Crypto)

bitsift_library(serving PUBLIC bitsift_engine bitsift_system PRIVATE OpenSSL::Crypto)
