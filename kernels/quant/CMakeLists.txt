bitsift_library(quant SOURCES codec.cc quant_matrix.cc quantize.cc PUBLIC bitsift_base)
