find_package(CURL 7.87 REQUIRED)
find_package(OpenSSL 3 REQUIRED COMPONENTS Crypto)

bitsift_library(checkpoint
  SOURCES checkpoint.cc download.cc http.cc hub.cc hub_cache.cc hub_client.cc hub_name.cc
          hub_settings.cc mapped_file.cc model_files.cc safetensors.cc stored_weight.cc
          tensor_files.cc
          importers/importers.cc
  PUBLIC bitsift_quant
  PRIVATE CURL::libcurl OpenSSL::Crypto)
