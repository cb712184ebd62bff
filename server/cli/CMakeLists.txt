find_package(CLI11 REQUIRED)
# Its CMake target would link a shared library, which the headers make needless.
find_path(TOML_HEADERS toml++/toml.h REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.cc)
list(REMOVE_ITEM sources main.cc)
bitsift_library(cli
  SOURCES ${sources}
  PUBLIC bitsift_model bitsift_hub absl::synchronization absl::time
  PRIVATE bitsift_api bitsift_client bitsift_client_commands bitsift_devices bitsift_quantize
          bitsift_weight_cache CLI11::CLI11)
target_include_directories(bitsift_cli SYSTEM PRIVATE ${TOML_HEADERS})
target_compile_definitions(bitsift_cli PRIVATE BITSIFT_VERSION="${PROJECT_VERSION}")

add_executable(bitsift main.cc)
target_link_libraries(bitsift PRIVATE bitsift_cli bitsift_system)
set_target_properties(bitsift PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR})
