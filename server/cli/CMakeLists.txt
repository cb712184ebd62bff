find_package(CLI11 REQUIRED)

bitsift_library(cli
  SOURCES bench.cc client_flags.cc command_line.cc eval.cc flag_variables.cc inspect.cc
          loading.cc model_factory.cc progress_display.cc quantize.cc quantize_flags.cc report.cc
          scoring.cc security.cc serve.cc serve_report.cc
  PUBLIC bitsift_base absl::synchronization absl::time
  PRIVATE bitsift_api bitsift_checkpoint bitsift_client_commands bitsift_devices bitsift_engine
          bitsift_http bitsift_model bitsift_quantizer bitsift_text CLI11::CLI11)
# Nothing here is hot, and optimizing CLI11 and the JSON library doubles the time to compile them.
target_compile_options(bitsift_cli PRIVATE -Og)
set_source_files_properties(command_line.cc PROPERTIES
  COMPILE_DEFINITIONS BITSIFT_VERSION="${PROJECT_VERSION}")

add_executable(bitsift main.cc)
target_link_libraries(bitsift PRIVATE bitsift_cli)
set_target_properties(bitsift PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR})
