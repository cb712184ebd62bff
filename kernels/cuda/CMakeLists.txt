bitsift_library(cuda SOURCES no_cuda.cc PUBLIC bitsift_backend)
