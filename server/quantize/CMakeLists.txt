bitsift_library(quantize SOURCES evaluate.cc PUBLIC bitsift_backend)
