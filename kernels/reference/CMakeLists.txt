bitsift_library(reference SOURCES reference_backend.cc sample.cc PUBLIC bitsift_backend)
