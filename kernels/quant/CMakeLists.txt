bitsift_library(quant
  SOURCES codec.cc group_terms.cc quant_matrix.cc quantize.cc random_matrix.cc stochastic.cc
          term_bands.cc
  PUBLIC bitsift_base)
