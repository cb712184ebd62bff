# The client library uses these too, and is installed without the rest.
bitsift_headers(errors check.h status.h)

bitsift_library(base
  SOURCES cgroup.cc files.cc json.cc json_fields.cc refusal.cc thread_pool.cc worker_pool.cc
  PUBLIC absl::cord absl::function_ref absl::status absl::statusor absl::str_format absl::strings
         absl::synchronization nlohmann_json::nlohmann_json Threads::Threads
         $<BUILD_INTERFACE:bitsift_errors>)

# Apart from the rest, which is installed with the kernels: their users need no utf8proc.
bitsift_library(utf8
  SOURCES utf8.cc
  PUBLIC bitsift_base
  PRIVATE PkgConfig::UTF8PROC)

add_subdirectory(system)
add_subdirectory(sharing)
