bitsift_library(kernel_cases SOURCES cases.cc device_data.cc problems.cc PUBLIC bitsift_backend)
target_compile_options(bitsift_kernel_cases PRIVATE -O1)

# An object library, since nothing refers to the tests that it registers.
add_library(bitsift_backend_suite OBJECT backend_suite.cc)
target_link_libraries(bitsift_backend_suite
  PUBLIC bitsift_kernel_cases bitsift_reference bitsift_testing)
target_compile_options(bitsift_backend_suite PRIVATE -O0)

bitsift_test(gpu SOURCES gpu_test.cc LIBRARIES bitsift_backend_suite bitsift_cuda LABELS gpu)

add_subdirectory(cuda)
