bitsift_library(quant SOURCES codec.cc quant_matrix.cc quantize.cc stochastic.cc PUBLIC bitsift_base)
