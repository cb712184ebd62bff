pkg_check_modules(PCRE2 REQUIRED IMPORTED_TARGET libpcre2-8)

bitsift_library(text
  PUBLIC bitsift_base bitsift_sampling bitsift_utf8
  PRIVATE bitsift_sharing absl::flat_hash_map absl::flat_hash_set absl::node_hash_map nlohmann_json::nlohmann_json
          PkgConfig::PCRE2 PkgConfig::UTF8PROC)
