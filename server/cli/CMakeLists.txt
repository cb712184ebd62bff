find_package(CLI11 REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.cc)
list(REMOVE_ITEM sources main.cc)
bitsift_library(cli
  SOURCES ${sources}
  PUBLIC bitsift_model bitsift_hub absl::synchronization absl::time
  PRIVATE bitsift_api bitsift_client_commands bitsift_devices bitsift_quantize
          CLI11::CLI11)
target_compile_definitions(bitsift_cli PRIVATE BITSIFT_VERSION="${PROJECT_VERSION}")

add_executable(bitsift main.cc)
target_link_libraries(bitsift PRIVATE bitsift_cli)
set_target_properties(bitsift PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR})
