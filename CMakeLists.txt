cmake_minimum_required(VERSION 3.25)
project(bitsift VERSION 0.1.0 LANGUAGES C CXX)

include(cmake/Options.cmake)
include(cmake/Dependencies.cmake)
include(cmake/Targets.cmake)
if(BITSIFT_PRECOMPILE)
  include(cmake/Precompile.cmake)
endif()

# Ninja starts units in this order. The longest come first, so that no core idles at the end.
add_subdirectory(proto)
add_subdirectory(server)
add_subdirectory(clients/cpp)
add_subdirectory(kernels)
add_subdirectory(base)

include(cmake/Install.cmake)
include(cmake/Package.cmake)

if(BITSIFT_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()

bitsift_list_targets()
