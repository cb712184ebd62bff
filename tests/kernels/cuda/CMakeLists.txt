target_sources(gpu_test PRIVATE cuda_test.cc)

if(BITSIFT_HAS_CUDA)
  target_sources(gpu_test PRIVATE experts_test.cc fusion_test.cc gemm_test.cc tuner_test.cc)
  # .ci/run runs it as sm_89, with PTXSIM_FP8_SUMS=1.
  add_executable(fp8_sums_test fp8_sums_test.cu)
  target_link_libraries(fp8_sums_test PRIVATE bitsift_cuda)
  target_compile_options(fp8_sums_test PRIVATE --expt-relaxed-constexpr)
  set_target_properties(fp8_sums_test PROPERTIES
    CUDA_ARCHITECTURES 89-virtual CUDA_STANDARD 20 CUDA_STANDARD_REQUIRED OFF)
endif()
