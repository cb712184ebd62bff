find_package(benchmark REQUIRED)

if(BITSIFT_HAS_CUDA)
  set(baseline cuda/baseline.cc)
else()
  set(baseline no_baseline.cc)
endif()
add_executable(kernel_bench kernel_bench.cc ${baseline})
target_link_libraries(kernel_bench
  PRIVATE benchmark::benchmark bitsift_cuda bitsift_devices bitsift_kernel_cases)

add_test(NAME KernelBench.RunsOnTheCpu
         COMMAND kernel_bench --device=cpu --once
                 "--benchmark_filter=smollm2.*(int4g32_8x|prefill)|greedy")

if(BITSIFT_HAS_CUDA)
  add_test(NAME GpuCounts.StayWithinTheirLimits
           COMMAND ${BITSIFT_TEST_PYTHON} ${CMAKE_CURRENT_SOURCE_DIR}/gpu_counts.py
                   $<TARGET_FILE:kernel_bench>)
  set_tests_properties(GpuCounts.StayWithinTheirLimits PROPERTIES LABELS counts SKIP_RETURN_CODE 77)
endif()
