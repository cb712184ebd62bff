find_package(CURL 7.87 REQUIRED)
find_package(OpenSSL 3 REQUIRED COMPONENTS Crypto)
pkg_check_modules(PCRE2 REQUIRED IMPORTED_TARGET libpcre2-8)

bitsift_library(checkpoint
  SOURCES checkpoint.cc download.cc http.cc hub.cc hub_cache.cc hub_client.cc hub_name.cc
          hub_settings.cc mapped_file.cc model_files.cc native.cc safetensors.cc sha256.cc
          stored_weight.cc tensor_files.cc writing.cc
          importers/awq.cc importers/bitsandbytes.cc importers/compressed_tensors.cc
          importers/fp8.cc importers/gptq.cc importers/gptq_version.cc importers/importers.cc
          importers/layout.cc importers/modelopt.cc importers/module.cc importers/settings.cc
          importers/targets.cc
          hub_gguf.cc hub_safetensors.cc
          gguf/architectures.cc gguf/blocks.cc gguf/config.cc gguf/endings.cc
          gguf/file_names.cc gguf/gguf.cc gguf/header.cc gguf/merges.cc gguf/metadata.cc
          gguf/text.cc gguf/tokenizer_json.cc gguf/vocabulary.cc gguf/weights.cc gguf/word_rules.cc
  PUBLIC bitsift_quant absl::time
  PRIVATE bitsift_utf8 absl::flat_hash_set CURL::libcurl OpenSSL::Crypto PkgConfig::PCRE2)
