bitsift_library(reference
  SOURCES attention.cc elementwise.cc experts.cc linear.cc reference_backend.cc sample.cc
  PUBLIC bitsift_backend)
