add_subdirectory(quant)

bitsift_library(backend SOURCES backend.cc host_backend.cc scratch.cc weights.cc PUBLIC bitsift_quant)
# Its plain loops that narrow floats are worth vectorising.
target_compile_options(bitsift_backend PRIVATE -O3)

add_subdirectory(reference)
add_subdirectory(cpu)
add_subdirectory(cuda)

bitsift_library(devices
  SOURCES devices.cc
  PUBLIC bitsift_backend
  PRIVATE bitsift_cpu bitsift_cuda bitsift_reference)

bitsift_headers(random random.h)
target_link_libraries(bitsift_quant PUBLIC $<BUILD_INTERFACE:bitsift_random>)
