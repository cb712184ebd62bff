bitsift_test(cuda SOURCES cuda_test.cc LIBRARIES bitsift_backend_suite bitsift_cuda LABELS gpu)
