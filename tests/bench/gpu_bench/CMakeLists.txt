find_path(BITSIFT_CUPTI_HEADERS cupti_activity.h
          HINTS ${CUDAToolkit_INCLUDE_DIRS} ${CUDAToolkit_LIBRARY_ROOT}/extras/CUPTI/include)

add_executable(gpu_bench
  ceiling_kernels.cu ceilings.cc launch_log.cc main.cc measure.cc models.cc operations.cc
  products.cc random_model.cc specs.cc)
if(BITSIFT_CUPTI_HEADERS)
  target_sources(gpu_bench PRIVATE kernel_trace.cc)
  target_include_directories(gpu_bench SYSTEM PRIVATE ${BITSIFT_CUPTI_HEADERS})
else()
  target_sources(gpu_bench PRIVATE no_kernel_trace.cc)
endif()
bitsift_unite(gpu_bench)
set_target_properties(gpu_bench PROPERTIES CUDA_STANDARD 20 CUDA_STANDARD_REQUIRED OFF)
target_compile_options(gpu_bench PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:-O1>")
target_link_libraries(gpu_bench
  PRIVATE bitsift_baseline bitsift_devices bitsift_eval ${CMAKE_DL_LIBS})
target_link_options(gpu_bench PRIVATE LINKER:--wrap=cudaLaunchKernelExC)
