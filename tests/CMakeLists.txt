find_package(GTest REQUIRED)
include(GoogleTest)

bitsift_library(testing SOURCES testing.cc PUBLIC bitsift_base GTest::gmock)
set_source_files_properties(testing.cc PROPERTIES
  COMPILE_DEFINITIONS BITSIFT_SOURCE_FIXTURES="${CMAKE_CURRENT_SOURCE_DIR}/fixtures")

add_subdirectory(base)
add_subdirectory(kernels)
add_subdirectory(server/checkpoint)
add_subdirectory(server/text)
add_subdirectory(server/model)
add_subdirectory(server/engine)
add_subdirectory(server/quantize)
add_subdirectory(server/api)
add_subdirectory(server/cli)
add_subdirectory(clients)
add_subdirectory(e2e)
add_subdirectory(bench)
