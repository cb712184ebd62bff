target_sources(gpu_test PRIVATE cuda_test.cc)
