target_sources(bitsift_kernel_cases PRIVATE state_problems.cc)
target_sources(bitsift_backend_suite PRIVATE gate_suite.cc state_suite.cc)
target_sources(gpu_test PRIVATE cuda_state_test.cc)
