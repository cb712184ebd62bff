bitsift_library(base
  SOURCES files.cc json.cc
  PUBLIC absl::status absl::statusor absl::str_format absl::strings nlohmann_json::nlohmann_json
         Threads::Threads)
