find_package(CLI11 REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.cc)
list(REMOVE_ITEM sources main.cc)
bitsift_library(cli
  SOURCES ${sources}
  PUBLIC bitsift_base absl::synchronization absl::time
  PRIVATE bitsift_api bitsift_client_commands bitsift_devices bitsift_hub bitsift_quantize
          CLI11::CLI11)
# Nothing here is hot, and optimizing CLI11 and the JSON library doubles the time to compile them.
target_compile_options(bitsift_cli PRIVATE -Og)
set_source_files_properties(command_line.cc PROPERTIES
  COMPILE_DEFINITIONS BITSIFT_VERSION="${PROJECT_VERSION}")

add_executable(bitsift main.cc)
target_link_libraries(bitsift PRIVATE bitsift_cli)
set_target_properties(bitsift PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR})
