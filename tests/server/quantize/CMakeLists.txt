bitsift_test(evaluate SOURCES evaluate_test.cc LIBRARIES bitsift_quantize)
