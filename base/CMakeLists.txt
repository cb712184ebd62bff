bitsift_library(base
  SOURCES cgroup.cc files.cc json.cc json_fields.cc thread_pool.cc
  PUBLIC absl::function_ref absl::status absl::statusor absl::str_format absl::strings nlohmann_json::nlohmann_json
         Threads::Threads)
