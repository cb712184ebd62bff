bitsift_library(quant SOURCES codec.cc quant_matrix.cc PUBLIC bitsift_base)
