find_package(benchmark REQUIRED)

if(BITSIFT_HAS_CUDA)
  set(baseline cuda/baseline.cc)
else()
  set(baseline no_baseline.cc)
endif()
bitsift_library(baseline SOURCES ${baseline} PUBLIC bitsift_cuda bitsift_kernel_cases)

add_executable(kernel_bench kernel_bench.cc)
target_link_libraries(kernel_bench PRIVATE benchmark::benchmark bitsift_baseline bitsift_devices)

add_test(NAME KernelBench.RunsOnTheCpu
         COMMAND kernel_bench --device=cpu --once
                 "--benchmark_filter=smollm2.*(int4g32_8x|prefill)|greedy")

add_executable(machine_limits machine_limits.cc)
target_link_libraries(machine_limits PRIVATE bitsift_backend)
add_test(NAME MachineLimits.PrintsBoth COMMAND machine_limits 2 1)
set_tests_properties(MachineLimits.PrintsBoth PROPERTIES PASS_REGULAR_EXPRESSION
                     "read_bytes_per_s\": [1-9][0-9]*, \"int8_operations_per_s\": [0-9]+}")

if(BITSIFT_HAS_CUDA)
  add_subdirectory(gpu_bench)
  add_test(NAME GpuCounts.StayWithinTheirLimits
           COMMAND ${BITSIFT_TEST_PYTHON} -m gpu_counts $<TARGET_FILE:kernel_bench>
           WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
  set_tests_properties(GpuCounts.StayWithinTheirLimits PROPERTIES LABELS counts SKIP_RETURN_CODE 77)
endif()
