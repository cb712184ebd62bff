pkg_check_modules(PCRE2 REQUIRED IMPORTED_TARGET libpcre2-8)

bitsift_library(checkpoint
  PUBLIC bitsift_quant bitsift_system
  PRIVATE bitsift_sampling bitsift_utf8 absl::flat_hash_set PkgConfig::PCRE2)
