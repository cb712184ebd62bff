bitsift_library(quant
  SOURCES codec.cc quant_params.cc quant_matrix.cc quantize.cc random_matrix.cc stochastic.cc
          scale_layout.cc dither.cc
  PUBLIC bitsift_base)
